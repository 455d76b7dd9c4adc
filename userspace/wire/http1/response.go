package http1

import "bytes"

// Asked is what a request means for the framing of its response.
type Asked uint8

// The kinds of request.
const (
	AskedPlain       Asked = iota
	AskedHead              // the response has no body
	AskedUpgrade           // 101 ends HTTP/1
	AskedHeadUpgrade       // both of the above
	AskedConnect           // 2xx ends HTTP/1
)

// Head reports whether the response has no body, whatever its fields say.
func (a Asked) Head() bool { return a == AskedHead || a == AskedHeadUpgrade }

// MaySwitch reports whether the response may end HTTP/1.
func (a Asked) MaySwitch() bool {
	return a == AskedUpgrade || a == AskedHeadUpgrade || a == AskedConnect
}

// Asked returns the kind of r.
func (r *Request) Asked() Asked {
	switch {
	case string(r.Method) == "CONNECT":
		return AskedConnect
	case string(r.Method) == "HEAD" && r.Upgrade:
		return AskedHeadUpgrade
	case string(r.Method) == "HEAD":
		return AskedHead
	case r.Upgrade:
		return AskedUpgrade
	}
	return AskedPlain
}

// Progress says how far [Response.Scan] has come.
type Progress uint8

// The results of [Response.Scan].
const (
	More     Progress = iota // the response goes on
	Ended                    // the next byte begins another response
	Switched                 // the next byte belongs to another protocol
)

// Response follows the responses of one connection, interim ones included.
// The caller need keep no byte, so a head may be of any size. The zero value
// is ready to use.
type Response struct {
	Body Body // done, unless Scan is in the middle of a body

	framing framing
	status  uint16 // 0 before the end of the status line
	kept    uint8
	cut     bool     // the line is longer than partial
	partial [64]byte // the start of a line that is split over calls
}

// ResumeResponse returns a scanner that is in the middle of body, or a new one
// if body is done.
func ResumeResponse(body Body) Response { return Response{Body: body} }

// Started reports whether Scan is in the middle of a response.
func (r *Response) Started() bool { return r.InHead() || !r.Body.Done() }

// InHead reports whether Scan is in the middle of a head.
func (r *Response) InHead() bool { return r.Body.Done() && (r.status != 0 || r.kept != 0) }

// Skip moves past n bytes of the body that Scan has not seen, at most
// [Body.Opaque]. If they end the response, it returns [Ended], and r is as new.
func (r *Response) Skip(n int64) Progress {
	r.Body.Skip(n)
	if n == 0 || !r.Body.Done() {
		return More
	}
	*r = Response{}
	return Ended
}

// Scan returns how many bytes at the start of data belong to the response to
// a request of the given kind. After an error, r is as new.
func (r *Response) Scan(data []byte, asked Asked) (int, Progress, error) {
	n, progress, err := r.scan(data, asked)
	if progress != More || err != nil {
		*r = Response{}
	}
	return n, progress, err
}

func (r *Response) scan(data []byte, asked Asked) (n int, _ Progress, _ error) {
	for r.Body.Done() {
		i := bytes.IndexByte(data[n:], '\n')
		if i < 0 {
			r.keep(data[n:])
			if r.status == 0 && !couldBeStatusLine(r.partial[:r.kept]) {
				return n, More, ErrNotHTTP
			}
			return len(data), More, nil
		}
		line := data[n : n+i]
		n += i + 1
		if r.kept > 0 {
			r.keep(line)
			line = r.partial[:r.kept]
		}
		line = bytes.TrimSuffix(line, []byte{'\r'})

		var err error
		switch {
		case len(line) > 0 && r.status == 0:
			err = r.statusLine(line)
		case len(line) > 0:
			err = r.fieldLine(line)
		case r.status != 0:
			if progress := r.endHead(asked); progress != More {
				return n, progress, nil
			}
		}
		if err != nil {
			return n, More, err
		}
		r.kept, r.cut = 0, false
	}
	m, err := r.Body.Scan(data[n:])
	if r.Body.Done() {
		return n + m, Ended, nil
	}
	return n + m, More, err
}

func (r *Response) keep(b []byte) {
	n := copy(r.partial[r.kept:], b)
	r.kept += uint8(n)
	r.cut = r.cut || n < len(b)
}

func couldBeStatusLine(start []byte) bool {
	n := min(len(start), len("http/"))
	return equalFold(start[:n], "http/"[:n]) || string(start) == "\r"
}

func (r *Response) statusLine(line []byte) error {
	_, code, _ := bytes.Cut(line, []byte{' '})
	code = trim(code)
	if !hasHTTPPrefix(line) || len(code) < 3 || code[0] == '0' {
		return ErrNotHTTP
	}
	for _, c := range code[:3] {
		if !isDigit(c) {
			return ErrNotHTTP
		}
		r.status = r.status*10 + uint16(c-'0')
	}
	return nil
}

func (r *Response) fieldLine(line []byte) error {
	var f field
	switch {
	case len(line) > len("content-length") && line[len("content-length")] == ':':
		f, line = fieldNamed(line[:len("content-length")]), line[len("content-length:"):]
	case len(line) > len("transfer-encoding") && line[len("transfer-encoding")] == ':':
		f, line = fieldNamed(line[:len("transfer-encoding")]), line[len("transfer-encoding:"):]
	}
	switch {
	case f != lengthField && f != codingField:
		return nil
	case r.cut:
		return errLongFraming
	case f == lengthField:
		return r.framing.addLength(trim(line))
	}
	r.framing.addCodings(line)
	return nil
}

// endHead applies RFC 9112, section 6.3.
func (r *Response) endHead(asked Asked) Progress {
	switch f := r.framing; {
	case r.status == 101, asked == AskedConnect && r.status/100 == 2:
		return Switched
	case r.status/100 == 1:
		*r = Response{}
	case asked.Head(), r.status == 204, r.status == 304:
		return Ended
	case f.chunked:
		r.Body = Body{state: chunkStart}
	case f.hasCoding, !f.hasLength:
		r.Body = EndlessBody()
	case f.length == 0:
		return Ended
	default:
		r.Body = sizedBody(f.length)
	}
	return More
}
