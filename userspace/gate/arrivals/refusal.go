package arrivals

import (
	"egress-guard/loader"
	"egress-guard/userspace/decide"
	"egress-guard/userspace/proxy"
	"egress-guard/userspace/wire/packet"
)

// A refusal ends a connection at a request that is over budget.
//
// First the function answers the earlier requests, and the client acknowledges that.
// Then the function's socket is reset, and the agent speaks in its place: it sends
// the 429 and a FIN until they are acknowledged, and acknowledges and drops all that
// the client sends. A gateway that met a reset while it uploads would answer 502.
type refusal struct {
	cut    int64
	turn   int
	reply  []byte         // nil if the client gets a reset instead
	latest packet.Segment // the header of the client's last segment

	speaking bool   // the function's socket has been reset
	received uint32 // the end of what the client has sent
}

func newRefusal(c *call, d decide.Decision) *refusal {
	r := &refusal{cut: c.cut, turn: c.turn}
	if !c.http2 {
		r.reply = proxy.LastRefusal(d, c.Fields, c.noBody)
	}
	return r
}

// refuseIfDue takes the function's place, unless an earlier response is under way.
func (l *ledger) refuseIfDue(f *flow) {
	r := f.refusal
	if r.speaking {
		return
	}
	if !f.responses.sure {
		r.reply = nil // it might land inside a response
	}
	due := f.responses.isDue(r.turn) && r.latest.Ack() == f.responses.next
	if r.reply != nil && !due && l.setOrder(f, loader.Order{Treatment: loader.Refusing}) {
		return
	}
	if !l.setOrder(f, loader.Order{Treatment: loader.Refused}) || !due {
		r.reply = nil
	}
	r.speaking, r.received = true, f.sequence(f.highest)
	l.host.toFunction(f.netns, r.latest.Reset(f.sequence(r.cut)))
	l.answer(f)
}

// observeRefused takes a segment of a connection that has a refusal.
func (l *ledger) observeRefused(f *flow, s *loader.InboundSegment) {
	r := f.refusal
	if s.Resets {
		l.drop(f.key)
	}
	if !s.Held {
		return
	}
	r.latest = s.Packet.Header()
	if !r.speaking {
		l.host.toFunction(f.netns, s.Packet.Before(f.sequence(r.cut)))
		f.responses.catchUp(s)
		l.refuseIfDue(f)
		return
	}

	if s.Connected { // the first reset has missed
		l.host.toFunction(f.netns, r.latest.Reset(s.Expected))
	}
	end := s.Seq + s.Length
	if s.Closes {
		end++
	}
	if packet.After(end, r.received) {
		r.received = end
	}
	heard := s.Ack == f.responses.next+uint32(len(r.reply))+1
	if end != s.Seq || r.reply == nil {
		l.answer(f)
	}
	if heard && f.closed {
		l.drop(f.key)
	}
}

// answer acknowledges all that the client has sent, with what it lacks of the reply.
func (l *ledger) answer(f *flow) {
	r := f.refusal
	seq, flags := r.latest.Ack(), packet.ACK
	var rest []byte
	if had := seq - f.responses.next; r.reply == nil {
		flags |= packet.RST
	} else if had <= uint32(len(r.reply)) {
		rest, flags = r.reply[had:], flags|packet.PSH|packet.FIN
	}
	l.host.toClient(f.netns, r.latest.Answer(seq, r.received, flags, rest))
}
