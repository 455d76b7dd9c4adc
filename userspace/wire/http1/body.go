package http1

import "math"

// Body follows a message body to its end, keeping none of it. The zero value
// is a body that is done.
type Body struct {
	left  int64 // of the body or chunk; in a chunk's size line, the size so far
	state bodyState
}

type bodyState uint8

// These numbers pass from one release to the next in pinned kernel memory, by
// way of [Body.Save]. Never change or reuse one, or what left means with it.
const (
	bodyDone bodyState = iota
	sized
	untilClose
	chunkStart
	chunkSize
	chunkPadding
	chunkExtension
	chunkSizeLF
	chunkData
	chunkDataCR
	chunkDataLF
	trailerStart
	trailerLine
	trailerLF
	finalLF
)

func sizedBody(length int64) Body {
	if length == 0 {
		return Body{}
	}
	return Body{left: length, state: sized}
}

// EndlessBody returns a body that only the end of the connection ends.
func EndlessBody() Body { return Body{state: untilClose} }

// Chunked reports whether the body is in chunks, so that Scan may find it faulty.
func (b *Body) Chunked() bool { return b.state >= chunkStart }

// Done reports whether the whole body has been scanned.
func (b *Body) Done() bool { return b.state == bodyDone }

// Endless reports whether only the end of the connection ends the body.
func (b *Body) Endless() bool { return b.state == untilClose }

// Save returns b as two numbers, which [LoadBody] takes in this release and in later ones.
func (b Body) Save() (left int64, state uint8) { return b.left, uint8(b.state) }

// LoadBody returns the body that [Body.Save] described. Numbers that this
// release cannot have saved give an endless body, so that no end is guessed.
func LoadBody(left int64, state uint8) Body {
	b := Body{left: left, state: bodyState(state)}
	if b.state > finalLF || left < 0 || left == 0 && (b.state == sized || b.state == chunkData) {
		return EndlessBody()
	}
	return b
}

// Opaque returns how many of the next bytes Scan need not see. A caller that
// passes them on unseen reports that with [Body.Skip].
func (b *Body) Opaque() int64 {
	switch b.state {
	case sized, chunkData:
		return b.left
	case untilClose:
		return math.MaxInt64
	default:
		return 0
	}
}

// Skip moves past n bytes, at most [Body.Opaque].
func (b *Body) Skip(n int64) {
	if n == 0 || b.state == untilClose {
		return
	}
	b.left -= n
	if b.left > 0 {
		return
	}
	if b.state == sized {
		b.state = bodyDone
	} else {
		b.state = chunkDataCR
	}
}

// Scan returns how many bytes at the start of data belong to the body: all of
// them, unless the body ends there or the next byte is in error.
func (b *Body) Scan(data []byte) (int, error) {
	n := 0
	for n < len(data) && !b.Done() {
		if run := min(b.Opaque(), int64(len(data)-n)); run > 0 {
			b.Skip(run) //nolint:forbidigo // not testing.B
			n += int(run)
			continue
		}
		if err := b.step(data[n]); err != nil {
			return n, err
		}
		n++
	}
	return n, nil
}

// step takes one byte of chunked framing. Only CRLF ends a line here: servers
// disagree about a bare LF, and so about where the body ends.
func (b *Body) step(c byte) error {
	switch b.state {
	case chunkStart, chunkSize:
		if digit, ok := hexDigit(c); ok && b.left <= math.MaxInt64>>4 {
			b.left, b.state = b.left<<4|digit, chunkSize
			return nil
		}
		if b.state == chunkStart {
			return errChunkSize
		}
		fallthrough
	case chunkPadding:
		switch c {
		case ' ', '\t':
			b.state = chunkPadding
		case ';':
			b.state = chunkExtension
		default:
			return b.expect(c, '\r', chunkSizeLF, errChunkSize)
		}
	case chunkExtension:
		if c == '\r' || c == '\n' {
			return b.expect(c, '\r', chunkSizeLF, errChunkLineEnd)
		}
	case chunkSizeLF:
		if b.left == 0 {
			return b.expect(c, '\n', trailerStart, errChunkLineEnd)
		}
		return b.expect(c, '\n', chunkData, errChunkLineEnd)
	case chunkDataCR:
		return b.expect(c, '\r', chunkDataLF, errChunkLineEnd)
	case chunkDataLF:
		return b.expect(c, '\n', chunkStart, errChunkLineEnd)
	case trailerStart:
		if isSpace(c) {
			return b.expect(c, '\r', finalLF, errTrailer)
		}
		b.state = trailerLine
	case trailerLine:
		if c == '\r' || c == '\n' {
			return b.expect(c, '\r', trailerLF, errTrailer)
		}
	case trailerLF:
		return b.expect(c, '\n', trailerStart, errTrailer)
	default:
		return b.expect(c, '\n', bodyDone, errTrailer)
	}
	return nil
}

func (b *Body) expect(got, want byte, next bodyState, otherwise error) error {
	if got != want {
		return otherwise
	}
	b.state = next
	return nil
}

func hexDigit(c byte) (int64, bool) {
	if isDigit(c) {
		return int64(c - '0'), true
	}
	c |= 'a' - 'A'
	return int64(c-'a') + 10, 'a' <= c && c <= 'f'
}
