package http1

import "bytes"

// LongHead follows a request head that is larger than [MaxHead] to its end,
// keeping none of it. The zero value stands at the head's first byte.
type LongHead struct {
	fields   Response // reads lines of any length, and the framing among them
	begun    bool     // the request line has ended
	unframed bool
}

// Scan returns how many bytes at the start of data belong to the head. If the
// head ends with them, it also returns the body, which is endless if the head
// does not say where it ends.
func (h *LongHead) Scan(data []byte) (n int, body Body, ended bool) {
	for piece := range bytes.Lines(data) {
		n += len(piece)
		h.fields.keep(piece)
		if piece[len(piece)-1] != '\n' {
			break
		}
		line := h.fields.partial[:h.fields.kept]
		switch {
		case !h.begun:
			h.begun = len(trim(line)) > 0
		case isEmptyLine(line) && h.unframed:
			return n, EndlessBody(), true
		case isEmptyLine(line):
			return n, h.fields.framing.requestBody(), true
		case h.fields.fieldLine(line) != nil:
			h.unframed = true
		}
		h.fields.kept, h.fields.cut = 0, false
	}
	return n, Body{}, false
}
