// Package direct follows one connection whose two ends talk to each other. It is
// a state machine over TCP segments: it does no I/O, and knows no time.
//
// The kernel passes the function's bytes up to [Conn.Limit], and hands over each
// segment that goes further. The machine reads whole request heads out of those,
// has each decided once, moves Next past it and its body, and releases the
// segments. A segment that it cannot use is dropped, which is always safe: nobody
// has acknowledged it, so TCP sends it again.
//
// It also reads copies of the server's segments, only to know where the responses
// end. That is needed for a takeover, which is how it deals with all that is not
// an ordinary request within budget. It changes no byte. The only ones that it
// makes are plain refusals, with which it puts a takeover off: see answers.go.
//
// Between two messages, and in the middle of a body, all its state fits in
// [Notes]. So the caller keeps a Conn only while it is [Conn.Busy].
package direct

import (
	"egress-guard/userspace/decide"
	"egress-guard/userspace/wire/header"
	"egress-guard/userspace/wire/http1"
	"egress-guard/userspace/wire/packet"
	"egress-guard/userspace/wire/trace"
)

// maxRun is the furthest that the kernel is told to look ahead, as sequence
// numbers can be compared only within half their range.
const maxRun = 1 << 30

// Host is what a connection acts through.
type Host interface {
	// Decide charges a call. If it reports false, the answer comes later through
	// [Conn.Decided].
	Decide(Call) (decide.Decision, bool)
	// Inspects reports whether TLS to this server name, which may be empty, is read.
	Inspects(serverName string) bool
	// OffersTLS is told of each ClientHello, before any decision on it.
	OffersTLS(serverName string, mayBeHTTP bool)
	// Blocked reports whether the function may send nothing that is not decided.
	Blocked() bool
	// Count counts the connection under a protocol.
	Count(decide.Protocol)
	// Release sends a segment on, once the kernel has been told the new Next.
	Release(packet.Segment)
	// Keep asks for room for this many bytes of segments in all.
	Keep(bytes int) bool
	// Freeze keeps the server's bytes from seq on from the function. It reports
	// false, and does nothing, if any of those has been let through.
	Freeze(seq uint32) bool
	// Thaw undoes Freeze, which the kernel also does by itself for a greeting.
	Thaw()
	// Answer sends the function an answer, and from then on has the kernel hand over all
	// that either end sends. It reports false, and does nothing, if it cannot.
	Answer(Answer) bool
}

// Call is a request, or a TLS connection that is not read.
type Call struct {
	TLS    bool
	Host   []byte // empty if the call names none
	Target []byte
	Trace  trace.ID // from traceparent
	Fields header.Fields
}

// View is what the function's socket knew when a segment was copied.
type View struct {
	Acked      uint32 // the server has acknowledged the function's bytes before this
	Received   uint32 // the function has the server's bytes before this
	ServerDone bool   // and the server's FIN
}

// Phase is what a connection is waiting for, or how the following has ended.
type Phase uint8

// The phases. Those from Frozen on are final.
const (
	Following Phase = iota // the next segment
	Deciding               // a call of Decided
	Gathering              // the rest of a head, or a call of GiveUp
	Settling               // both ends' acknowledgements, so that it can be taken over
	Frozen                 // it is to be taken over: see Takeover
	Free                   // all may pass, for good
	Lost                   // all may pass, but a later request can be adopted
	Doomed                 // it is to be reset: it cannot be taken over, or is blocked and not HTTP
)

// Conn is one connection. Make one with [Start], [Adopt] or [Conn.Load].
type Conn struct {
	// Next is the function's first byte that has been neither allowed nor answered.
	Next  uint32
	Phase Phase

	body      http1.Body // the request's, at Next
	responses responses
	flags     flags

	// Places are those of the calls that wait for their response's head. They are not in
	// the notes: the caller keeps them for the next Conn, or else returns them.
	Places decide.Places

	// The rest is not in the notes.
	view     View
	held     backlog
	pending  pending
	decided  *decide.Decision // of the call at Next, if it cannot be released
	answers  *answers         // nil until the first
	withheld []packet.Segment // the server's, for the proxy
	header   packet.Segment   // of a held segment, from Deciding or Settling on
	clock    uint32           // the function's latest timestamp, while Settling or after an answer
}

// Start follows a connection from its handshake, given each end's first byte.
func Start(function, server uint32) Conn {
	return Conn{Next: function, responses: responses{heard: server}, view: View{Acked: function, Received: server}}
}

// Adopt follows a connection from what may be the start of a request.
func Adopt(function, server uint32) Conn {
	c := Start(function, server)
	c.flags, c.responses.trust = adopted, blind
	return c
}

// Busy reports whether the connection has state that its notes would lose.
func (c *Conn) Busy() bool {
	return c.Phase != Following || c.answers != nil || len(c.withheld) > 0 || c.responses.busy()
}

// Sent takes a segment of the function's that the kernel has held.
func (c *Conn) Sent(h Host, s packet.Segment, view View) {
	c.observe(h, view)
	switch {
	case c.Phase == Doomed:
		return
	case c.Phase == Free, c.Phase == Lost:
		h.Release(s)
		return
	case c.answers != nil:
		c.sentAfterAnswer(h, s)
		c.proceed(h)
		return
	case c.Phase == Settling:
		c.clock, _ = s.Timestamp()
	}
	// The start of the segment may have been allowed earlier, and then lost on its way. That
	// part is sent on at once.
	if packet.After(c.Next, s.Seq) || s.End() == c.Next {
		h.Release(s.Before(c.Next))
	}
	if c.held.add(s, c.Next) && c.Phase == Gathering {
		c.Phase = Following
	}
	c.proceed(h)
}

// Acked takes the header of a segment of the function's that has passed.
func (c *Conn) Acked(h Host, s packet.Segment, view View) {
	c.observe(h, view)
	if c.Phase == Settling {
		c.clock, _ = s.Timestamp()
	}
	c.proceed(h)
}

// Heard takes a copy of a segment of the server's that has passed.
func (c *Conn) Heard(h Host, s packet.Segment, view View) {
	c.noteAck(s.Ack())
	c.responses.add(s)
	c.observe(h, view)
	c.proceed(h)
}

// Withheld takes a segment of the server's that a freeze has kept from the function.
func (c *Conn) Withheld(h Host, s packet.Segment, view View) {
	c.noteAck(s.Ack())
	c.observe(h, view)
	if c.answers != nil && c.Phase == Following {
		c.beginSettling()
	}
	if c.Phase < Settling && c.flags&established != 0 && c.answers == nil {
		c.withheld = nil
		h.Thaw() // no takeover is coming, and the server will send it again
	} else if s.Intact() && len(c.withheld) < maxWithheld {
		c.withheld = append(c.withheld, s.Clone())
	}
	c.proceed(h)
}

// Decided takes the answer that Host.Decide did not have at once.
func (c *Conn) Decided(h Host, d decide.Decision) {
	if c.Phase == Deciding {
		c.Phase = Following
		c.read(h, c.obey(h, d))
		c.proceed(h)
	} else {
		d.Place.Return()
	}
}

// GiveUp ends the wait for the rest of a head. Its sender may be waiting for an
// acknowledgement, which only a takeover can give. It also ends the wait for a
// further request to answer.
func (c *Conn) GiveUp(h Host) {
	if c.Phase == Gathering || c.Phase == Following && c.answers != nil {
		c.leaveToProxy()
		c.proceed(h)
	}
}

func (c *Conn) noteAck(ack uint32) {
	if packet.After(ack, c.view.Acked) && !packet.After(ack, c.Next) {
		c.view.Acked = ack
	}
}

// observe brings the responses up to what the function has received.
func (c *Conn) observe(h Host, view View) {
	c.noteAck(view.Acked)
	if packet.After(view.Received, c.view.Received) || c.responses.trust == blind && c.Phase == Following {
		c.view.Received = view.Received
	}
	c.view.ServerDone = c.view.ServerDone || view.ServerDone
	if c.Phase >= Frozen {
		return
	}
	switch c.responses.follow(c.view.Received) {
	case switched:
		c.leave(h, Free)
	case greeting:
		if c.flags&established == 0 {
			c.flags |= greeted
			c.countOpaque(h)
		}
	case answered:
		c.flags &^= adopted
	case nothing:
	}
}

// proceed reads as far as the held bytes allow. Every event ends with it.
func (c *Conn) proceed(h Host) {
	if c.Phase == Following {
		c.read(h, 0)
	}
	if c.Phase == Settling {
		c.settle(h)
	}
	if c.Phase == Free || c.Phase == Lost {
		c.held.releaseAll(h)
	}
	c.keepOrShed(h)
	if c.Phase > Frozen {
		c.Places.ReturnAll()
	}
	c.Places.KeepNewest(c.responses.awaited() + bit(c.decided != nil && c.decided.Forward()))
}

// keepOrShed copies the segments that have to wait, or drops them if there is no room.
func (c *Conn) keepOrShed(h Host) {
	size := c.held.size() + c.responses.size()
	for i := range c.withheld {
		size += c.withheld[i].Size()
	}
	if size > 0 && !h.Keep(size) {
		if c.Phase == Gathering {
			c.leaveToProxy() // the proxy tells the function
		}
		c.held, c.withheld = backlog{}, nil
		c.responses.shed()
		if c.Phase == Settling {
			c.settle(h)
		}
	}
	c.held.detach()
	c.responses.detach()
}

// leave ends the following of a connection that no longer speaks HTTP.
func (c *Conn) leave(h Host, phase Phase) {
	if c.answers != nil {
		c.beginSettling()
		return
	}
	if c.flags&adopted == 0 {
		c.countOpaque(h)
	}
	c.Phase = phase
	if h.Blocked() {
		c.Phase = Doomed
	}
}

func (c *Conn) countOpaque(h Host) {
	if c.flags&opaque == 0 {
		c.flags |= opaque
		h.Count(decide.Opaque)
	}
}
