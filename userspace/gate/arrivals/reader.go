package arrivals

import (
	"encoding/binary"
	"errors"

	"egress-guard/userspace/wire/header"
	"egress-guard/userspace/wire/http1"
	"egress-guard/userspace/wire/trace"
)

const (
	tlsHandshake  = 0x16
	tlsHeaderSize = 5
	// maxSkip keeps an absurd Content-Length from overflowing a position.
	maxSkip = 1 << 40
)

// A request is what has been read of a head. Its slices are valid only during the call.
type request struct {
	trace        trace.ID // from traceparent
	fields       header.Fields
	host, target []byte
	asked        http1.Asked
	reads        bool // its method is GET or HEAD
	// offset is where the request can be stopped, within the bytes that are being read. That
	// is the start of its head or, if it is spoilable, its :scheme field: see [ledger.obey].
	offset           int
	http2, spoilable bool
	stream           int // in HTTP/2
}

func onlyReads(method string) bool { return method == "GET" || method == "HEAD" }

// findings receives what a connection turns out to carry.
type findings interface {
	request(r request)
	unreadable(why reason)
}

// A reader finds the requests in a connection's bytes, which it is given in
// order. The zero value stands before a request.
type reader struct {
	// why is empty while we follow the connection, and else says what stopped us.
	why reason

	parser  http1.RequestParser
	head    []byte // the start of a head that is split over segments
	body    http1.Body
	offered bool // the last request offered to switch protocols

	frames *frames // in place of all those, after HTTP/2's preface
}

// buffered returns the memory that a head which has not ended may take.
func (r *reader) buffered() int {
	if r.frames != nil {
		return min(r.frames.fields.size, 2*http1.MaxHead) + r.frames.fields.keptSize
	}
	return cap(r.head)
}

func (r *reader) following() bool { return r.why == "" }

func (r *reader) betweenRequests() bool {
	return r.following() && r.frames == nil && r.head == nil && r.body.Done()
}

// finished reports whether HTTP cannot come back on this connection.
func (r *reader) finished() bool {
	return r.why == reasonTLS || r.why == reasonUpgraded
}

// resume follows the connection again if a segment begins with a request.
// Clients write each head at once, so that is how the next one will come.
func (r *reader) resume(payload []byte) bool {
	if r.following() || r.finished() {
		return false
	}
	var parser http1.RequestParser
	var request http1.Request
	err := parser.Parse(payload, &request)
	if err == nil && !request.Simple || errors.Is(err, http1.ErrIncomplete) && parser.Certain(payload) {
		*r = reader{}
	}
	return r.following()
}

// read returns how many bytes are dealt with. That is more than it was given
// when a body goes on, and fewer when it has stopped following.
func (r *reader) read(data []byte, out findings) int64 {
	if r.frames != nil {
		return r.readFrames(data, 0, out)
	}
	for done := 0; ; {
		n, err := r.body.Scan(data[done:])
		done += n
		if err != nil {
			*r = reader{why: reasonNotHTTP}
			return int64(done)
		}
		if done == len(data) {
			rest := min(r.body.Opaque(), maxSkip)
			r.body.Skip(rest)
			return int64(done) + rest
		}

		seen := len(r.head)
		n, err = r.readHead(data[done:], done, out)
		if errors.Is(err, http1.ErrHTTP2) {
			*r = reader{frames: newFrames(seen)}
			return r.readFrames(data, done, out)
		}
		if err != nil {
			return int64(done + r.stop(data[done:]))
		}
		done += n
	}
}

func (r *reader) readFrames(data []byte, from int, out findings) int64 {
	r.frames.skip += int64(from)
	n, err := r.frames.read(data, out)
	if err != nil {
		*r = reader{why: reasonNotHTTP}
	}
	return n
}

func (r *reader) readHead(data []byte, offset int, out findings) (int, error) {
	head, before := data, len(r.head)
	if before > 0 {
		r.head = append(r.head, data[:min(len(data), http1.MaxHead-before)]...)
		head = r.head
	}
	var parsed http1.Request
	switch err := r.parser.Parse(head, &parsed); {
	case err == nil:
		out.request(request{
			trace: parsed.Trace, fields: parsed.Fields, host: parsed.Host, target: parsed.Target, asked: parsed.Asked(),
			reads: onlyReads(string(parsed.Method)), offset: offset,
		})
		*r = reader{body: parsed.Body, offered: parsed.Upgrade}
		return parsed.Len - before, nil
	case !errors.Is(err, http1.ErrIncomplete):
		return 0, err
	case r.parser.Blank():
		r.parser = http1.RequestParser{} // an empty line between requests
	case before == 0:
		r.head = append(r.head, data...)
	}
	return len(data), nil
}

// stop records why data is no request, and returns how much of it is harmless.
func (r *reader) stop(data []byte) (harmless int) {
	why := reasonNotHTTP
	switch {
	case r.head == nil && data[0] == tlsHandshake:
		why = reasonTLS
		// A ClientHello carries no request. If the port does not speak TLS,
		// nothing follows it, and a stray probe costs the function nothing.
		if len(data) >= tlsHeaderSize {
			harmless = tlsHeaderSize + int(binary.BigEndian.Uint16(data[3:]))
		}
	case r.offered:
		why = reasonUpgraded
	}
	*r = reader{why: why}
	return harmless
}
