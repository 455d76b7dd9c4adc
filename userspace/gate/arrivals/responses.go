package arrivals

import (
	"egress-guard/loader"
	"egress-guard/userspace/wire/http1"
	"egress-guard/userspace/wire/packet"
)

// maxOpen is how many unanswered requests are followed.
const maxOpen = 1024

// responses knows whose turn it is on an HTTP/1 connection.
//
// Responses are followed from a connection's start. The position is in doubt on an
// older connection, and after bytes that were neither copied nor part of a body. The
// following then begins anew at a request that finds the function quiet, unless the
// client has been seen to pipeline. But a function may be quiet in mid-response, so the
// position is sure only once a well-framed response has begun right there, and ended.
type responses struct {
	sure      bool
	followed  bool
	pipelines bool
	next      uint32 // the first byte that the scanner has not had
	written   uint32 // how far the function had written at the last request
	asked     int
	ended     int // the turn after the last whose response was seen to end
	open      []http1.Asked
	scanner   http1.Response
}

// expect notes a request that ends in s, and returns its turn.
func (r *responses) expect(asked http1.Asked, s *loader.InboundSegment) (turn int) {
	r.catchUp(s)
	idle := s.Ack == s.Written && (r.asked == 0 || s.Written != r.written)
	switch {
	case s.Opens: // a SYN acknowledges nothing
		r.lose()
	case r.followed:
		r.pipelines = r.pipelines || len(r.open) > 0
	case idle && !r.pipelines:
		r.followed, r.next = true, s.Written
	default:
		r.pipelines = true
		r.lose()
	}
	if len(r.open) == maxOpen {
		r.lose()
	}
	if r.followed {
		r.open = append(r.open, asked)
	}
	r.written = s.Written
	r.asked++
	return r.asked - 1
}

// isDue reports whether all responses before a turn have ended, and no other has begun.
func (r *responses) isDue(turn int) bool {
	return r.sure && r.asked-len(r.open) == turn && !r.scanner.Started()
}

// catchUp moves past all that the function had sent when a client's segment came.
func (r *responses) catchUp(s *loader.InboundSegment) {
	r.skipTo(s.Sent)
	if !packet.After(s.Ack, s.Written) { // the socket counts a segment as sent only after it has left
		r.skipTo(s.Ack)
	}
}

// add takes a segment that the function has sent.
func (r *responses) add(s *loader.InboundSegment) {
	r.skipTo(s.Seq)
	data := s.Payload[min(int(r.next-s.Seq), len(s.Payload)):]
	for r.followed && len(data) > 0 {
		if len(r.open) == 0 {
			r.lose()
			return
		}
		n, progress, err := r.scanner.Scan(data, r.open[0])
		r.next, data = r.next+uint32(n), data[n:]
		r.note(progress)
		if err != nil {
			r.lose()
		}
	}
	r.skipTo(s.Seq + s.Length)
}

// skipTo moves past bytes that were not copied, which only a body can spare.
func (r *responses) skipTo(seq uint32) {
	if !r.followed || !packet.After(seq, r.next) {
		return
	}
	if n := int64(seq - r.next); n > r.scanner.Body.Opaque() {
		r.lose()
	} else {
		r.next = seq
		r.note(r.scanner.Skip(n))
	}
}

func (r *responses) note(progress http1.Progress) {
	switch progress {
	case http1.Ended:
		r.sure, r.open = true, append(r.open[:0], r.open[1:]...)
		r.ended = r.asked - len(r.open)
	case http1.Switched:
		r.lose()
	case http1.More:
	}
}

func (r *responses) lose() {
	r.sure, r.followed, r.open, r.scanner = false, false, r.open[:0], http1.Response{}
}
