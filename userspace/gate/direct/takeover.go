package direct

import (
	"egress-guard/userspace/proxy"
	"egress-guard/userspace/wire/packet"
)

// maxWithheld bounds the server's segments that are kept for the proxy. The server
// sends the others again.
const maxWithheld = 32

// leaveToProxy deals with bytes that cannot simply be released. They are the proxy's
// to read, unless it is only a guess that the connection speaks HTTP at all.
func (c *Conn) leaveToProxy() {
	if c.flags&adopted != 0 {
		c.Phase = Lost
	} else {
		c.beginSettling()
	}
}

func (c *Conn) beginSettling() {
	c.Phase = Settling
	c.keepHeader()
}

// keepHeader keeps what a takeover needs of the newest held segment, if there is one.
// After an answer it has that already.
func (c *Conn) keepHeader() {
	if len(c.held.segments) == 0 || c.answers != nil {
		return
	}
	last := &c.held.segments[len(c.held.segments)-1]
	c.header = last.Header()
	c.clock, _ = last.Timestamp()
}

// settle freezes the connection at a moment when nothing is in flight that the
// proxy's sockets could not repeat: the server has all that was released, and the
// function has all that was let through, with no gap.
func (c *Conn) settle(h Host) {
	switch r := &c.responses; {
	case c.answers != nil: // it has been frozen since the first
	case c.view.ServerDone:
		c.Phase = Doomed // no reply can follow a FIN
		return
	case c.view.Acked != c.Next, r.trust != blind && r.heard != c.view.Received, !h.Freeze(c.view.Received):
		return
	}
	if c.Phase = Frozen; c.answer(h) {
		c.Phase = Following
	}
}

// Position is the first byte of the function's, and of the server's, that has not arrived.
type Position struct{ Function, Server uint32 }

// Takeover is where a frozen connection stands.
type Takeover struct {
	// Position is the function's, and AtServer the server's. They differ by the requests
	// that were answered, and their answers.
	Position
	AtServer Position
	// Unreceived is the rest of the last answer, which belongs at Server.
	Unreceived []byte
	// Header is that of a held segment, and Clock the function's latest timestamp.
	Header packet.Segment
	Clock  uint32
	Resume proxy.Resume
}

// Takeover describes a connection that is Frozen.
func (c *Conn) Takeover() Takeover {
	r := &c.responses
	// Before the first request, only bytes that the server has sent unasked make it blind.
	spokeFirst := c.flags&greeted != 0 || c.flags&established == 0 && r.trust == blind
	resume := proxy.Resume{
		Established: c.flags&established != 0,
		Greeted:     spokeFirst,
		Opaque:      c.flags&opaque != 0,
		Unsure:      r.trust != sure && c.flags&established != 0,
		Body:        c.body,
		Decided:     c.decided,
	}
	if r.trust == sure {
		resume.Response = r.scanner
		for n := range r.open {
			resume.Open = append(resume.Open, r.asked(n))
		}
	}
	at := Position{c.Next, c.view.Received}
	t := Takeover{Position: at, AtServer: at, Header: c.header, Clock: c.clock, Resume: resume}
	if c.answers != nil {
		t.AtServer, t.Unreceived = c.answers.atServer, c.answers.unreceived(at.Server)
	}
	return t
}

// Backlog returns the segments of each end that have come since the last call, and
// that belong to the proxy's sockets. Those of the function that are not handed on
// stay unacknowledged, like the server's, and so come again.
func (c *Conn) Backlog() (function, server []packet.Segment) {
	function, server = c.held.segments, c.withheld
	c.held, c.withheld = backlog{}, nil
	return function, server
}
