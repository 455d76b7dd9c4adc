package direct

import (
	"egress-guard/userspace/decide"
	"egress-guard/userspace/proxy"
	"egress-guard/userspace/wire/http1"
	"egress-guard/userspace/wire/packet"
)

// An Answer is a refusal that the function gets as one segment, as if from the server.
type Answer struct {
	To       *packet.Segment // the header of a segment of the function's
	Seq, Ack uint32
	Clock    uint32 // the function's latest timestamp
	Text     []byte
}

// answers is the state of a frozen connection whose takeover is put off. For as long as
// the function sends one refused request at a time, the machine answers it.
//
// From the first answer on, the two ends disagree about the sequence numbers, so nothing
// may pass between them again. Everything else that either end does brings the takeover:
// an allowed request, a close, a probe, or a sign that an answer was lost. So the machine
// needs no timer, and repeats nothing.
type answers struct {
	atServer Position
	last     []byte
	end      uint32          // of last, in the stream that the function receives
	decision decide.Decision // spares each refusal an allocation
}

// unreceived returns what the function lacks of the last answer.
func (a *answers) unreceived(received uint32) []byte {
	return a.last[len(a.last)-min(int(a.end-received), len(a.last)):]
}

// answer refuses the request at Next of a connection that is frozen. It reports false,
// and does nothing, if that is for the proxy to do.
func (c *Conn) answer(h Host) bool {
	r := &c.responses
	itsTurn := r.trust == sure && r.open == 0 && r.heard == c.view.Received && len(c.withheld) == 0
	if c.decided == nil || c.decided.Forward() || !itsTurn || c.held.closes() {
		return false
	}
	var req http1.Request
	data := c.held.from(c.Next)
	if !isOneRequest(data, &req) {
		return false
	}
	a := c.answers
	if a == nil {
		a = &answers{atServer: Position{c.Next, r.heard}}
	}
	text, keepsOpen := proxy.AppendRefusal(a.last[:0], c.decided, &req)
	next := c.Next + uint32(len(data))
	if !keepsOpen || !h.Answer(Answer{To: &c.header, Seq: r.heard, Ack: next, Clock: c.clock, Text: text}) {
		return false
	}
	if first := c.held.segments[0]; c.answers == nil {
		h.Release(first.Before(first.Seq)) // it acknowledges the last response, or the server would repeat that
	}
	r.heard += uint32(len(text))
	a.last, a.end = text, r.heard
	c.answers, c.Next, c.decided, c.held = a, next, nil, backlog{}
	h.Keep(0)
	return true
}

// isOneRequest reports whether data is a request with its whole body, and no more.
func isOneRequest(data []byte, req *http1.Request) bool {
	var parser http1.RequestParser
	if parser.Parse(data, req) != nil {
		return false
	}
	body := req.Body
	n, err := body.Scan(data[req.Len:])
	return err == nil && body.Done() && req.Len+n == len(data)
}

// sentAfterAnswer takes any segment of a function that has had an answer.
func (c *Conn) sentAfterAnswer(h Host, s packet.Segment) {
	if s.Resets() {
		c.Abort(h)
		return
	}
	c.clock, _ = s.Timestamp()
	if c.held.add(s, c.Next) {
		if c.Phase == Gathering {
			c.Phase = Following
		}
		return
	}
	if s.Seq == c.Next && s.End() == c.Next && !s.FIN && c.view.Received == c.answers.end {
		return // it only acknowledges the last answer
	}
	c.held.addStale(s, c.Next)
	if c.Phase == Following {
		c.beginSettling()
	}
}

// Abort gives up a connection. If the function has had an answer, it resets the
// server, which would not believe the function's own reset.
func (c *Conn) Abort(h Host) {
	c.Phase = Doomed
	if c.answers != nil {
		h.Release(c.header.Reset(c.answers.atServer.Function))
	}
}
