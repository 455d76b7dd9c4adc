package direct

import "egress-guard/userspace/wire/http1"

// Notes are a connection's state in the form that is kept in its slot. They pass
// from one release to the next, so their layout may only be added to.
type Notes = [4]uint64

// flags are what is known of a connection as a whole.
type flags uint8

const (
	established flags = 1 << iota // a request has been seen, and the connection counted
	greeted                       // the server spoke before that
	opaque                        // it has been counted as opaque
	adopted                       // that it speaks HTTP is a guess, until a response proves it
)

// The last word of the notes has these parts, from its low end.
const (
	requestStateAt = 8 * iota
	responseStateAt
	openAt
	trustAt
	flagsAt
	upgradingAt
	pipelinesAt
)

func bit(set bool) uint64 {
	if set {
		return 1
	}
	return 0
}

// Notes returns what another Conn needs to go on from Next. Of a response's head
// that has come in part they say only that the position is not known.
func (c *Conn) Notes() Notes {
	r := &c.responses
	if r.scanner.InHead() {
		r = &responses{trust: blind, pipelines: r.pipelines}
	}
	requestLeft, requestState := c.body.Save()
	responseLeft, responseState := r.scanner.Body.Save()
	return Notes{
		uint64(requestLeft),
		uint64(responseLeft),
		uint64(r.heard) | uint64(r.heads)<<32,
		uint64(requestState)<<requestStateAt | uint64(responseState)<<responseStateAt | uint64(r.open)<<openAt |
			uint64(r.trust)<<trustAt | uint64(c.flags)<<flagsAt | bit(r.upgrading)<<upgradingAt | bit(r.pipelines)<<pipelinesAt,
	}
}

// Load makes c go on from notes, at the moment that view describes. It works in place,
// because it runs for nearly every segment and a Conn is large.
func (c *Conn) Load(next uint32, notes Notes, view View) {
	part := func(at int) uint8 { return uint8(notes[3] >> at) }
	*c = Conn{}
	c.Next, c.flags, c.view = next, flags(part(flagsAt)), view
	c.body = http1.LoadBody(int64(notes[0]), part(requestStateAt))

	r := &c.responses
	r.heard, r.heads = uint32(notes[2]), uint32(notes[2]>>32)
	r.scanner = http1.ResumeResponse(http1.LoadBody(int64(notes[1]), part(responseStateAt)))
	r.open, r.trust = part(openAt), trust(part(trustAt))
	r.upgrading, r.pipelines = part(upgradingAt) != 0, part(pipelinesAt) != 0
}

// Limit returns the function's first byte that must not reach the server.
func (c *Conn) Limit() uint32 {
	if c.answers != nil {
		return c.answers.atServer.Function
	}
	return c.Next
}

// Needs is what a connection needs of the kernel.
type Needs struct {
	// Copies of the server's segments that reach Wanted.
	Copies bool
	Wanted uint32
	// Brief says that one response is due, so that only the head is needed if the
	// body has a length.
	Brief bool
	// Prompt says that a copy may end the following, or be counted.
	Prompt bool
	// Acks says that every segment matters, for what it acknowledges.
	Acks bool
	// Greeting says that nothing has been said yet, so that the server may greet.
	Greeting bool
	// Midway says that the bytes at Next do not begin a request.
	Midway bool
	// Answered says that the function has gone past Limit, where the server still stands.
	Answered bool
}

// Needs returns what the kernel must know before any segment is released.
func (c *Conn) Needs() Needs {
	r := &c.responses
	silent := c.flags&(established|greeted|adopted) == 0
	return Needs{
		Copies:   r.trust != blind,
		Wanted:   r.wanted(),
		Brief:    r.open == 1 && !r.upgrading && !r.scanner.Started(),
		Prompt:   silent || r.upgrading,
		Acks:     c.Phase == Settling,
		Greeting: silent,
		Midway:   !c.body.Done() || r.upgrading || r.endless(),
		Answered: c.answers != nil,
	}
}
