package http1

import "bytes"

// MeasureHead returns the length of the response head at the start of data, or
// [ErrIncomplete]. The head is final unless it is an interim one, or switches
// protocols.
func MeasureHead(data []byte, asked Asked) (n int, final bool, _ error) {
	var r Response
	for line := range bytes.Lines(data) {
		begun := r.status != 0
		_, progress, err := r.Scan(line, asked)
		if err != nil {
			return 0, false, err
		}
		n += len(line)
		if begun && !r.InHead() {
			return n, progress == Ended || r.Started(), nil
		}
	}
	return 0, false, ErrIncomplete
}

// AppendClosing appends a whole response head to dst, with "Connection: close"
// in place of its Connection and Keep-Alive fields.
func AppendClosing(dst, head []byte) []byte {
	begun, dropping := false, false
	for line := range bytes.Lines(head) {
		switch {
		case !begun:
			begun = !isEmptyLine(line)
		case isEmptyLine(line):
			dst, dropping = append(dst, "Connection: close\r\n"...), false
		case !isSpace(line[0]): // a folded line shares the fate of its field
			name, _, _ := bytes.Cut(line, []byte{':'})
			dropping = equalFold(trim(name), "connection") || equalFold(trim(name), "keep-alive")
		}
		if !dropping {
			dst = append(dst, line...)
		}
	}
	return dst
}
