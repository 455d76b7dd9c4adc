package gate

import (
	"bytes"
	"net"
	"strconv"
	"time"

	"egress-guard/loader"
	"egress-guard/policy"
	"egress-guard/userspace/decide"
	"egress-guard/userspace/functions"
	"egress-guard/userspace/gate/direct"
	"egress-guard/userspace/linux/inject"
	"egress-guard/userspace/wire/packet"
)

// gatherTime is how long the rest of a head may take. A segment that TCP was able
// to send follows within microseconds.
const gatherTime = 5 * time.Millisecond

// connection is a state machine, and its [direct.Host]. All of it belongs to the gate's lock.
type connection struct {
	direct.Conn
	gate    *Gate
	slot    loader.Slot
	caller  *decide.Caller
	sockets *inject.Sockets
	latest  loader.Record // the last record; its Segment must not be used

	kept       bool // it has been put in Gate.busy
	forgotten  bool
	takingOver bool
	gathering  *time.Timer
	standIn    standIn // zero until the gate has answered

	reserved int
	lender   *decide.Caller // the caller whose allowance the reserved bytes came from
}

// load rebuilds a connection from the state in its slot.
func (g *Gate) load(index uint32, view direct.View) *connection {
	if g.spare == nil {
		g.spare = &connection{gate: g}
	}
	c := g.spare
	c.slot = g.Datapath.Slot(index)
	switch origin, at := c.slot.Origin(), c.slot.Load(); origin {
	case loader.FromNotes:
		c.Load(at.Next, at.Notes, view)
		c.Places = g.unparkPlaces(index)
	case loader.FromHandshake:
		c.Conn = direct.Start(at.Next, at.Wanted)
	default: // if the notes are torn, Next is as good a guess as any
		c.Conn = direct.Adopt(at.Next, at.Wanted)
		g.returnPlaces(index)
	}
	return c
}

// stale reports whether the kernel has given the connection up, or adopted it
// anew, since its position was saved.
func (c *connection) stale() bool {
	mode := c.slot.Mode()
	return c.forgotten || !mode.Holds() && mode != loader.Relayed || c.slot.Origin() != loader.FromNotes
}

// commit tells the kernel what the last event has changed, and starts what the
// connection waits for.
func (g *Gate) commit(c *connection) {
	needs := c.Needs()
	c.slot.Save(loader.Position{Next: c.Limit(), Wanted: needs.Wanted, Notes: c.Notes()}, loader.Wishes{
		Copies: needs.Copies, Brief: needs.Brief, Prompt: needs.Prompt, Acks: needs.Acks, Greeting: needs.Greeting, Midway: needs.Midway,
		Answered: needs.Answered,
	})

	switch c.Phase {
	case direct.Free:
		g.end(c, loader.Free)
	case direct.Lost:
		g.end(c, loader.Lost)
	case direct.Doomed:
		g.end(c, loader.Doomed)
	default:
		if !c.Busy() {
			g.parkPlaces(c)
			g.forget(c)
			return
		}
		g.keep(c)
	}
}

func (g *Gate) keep(c *connection) {
	if !c.kept {
		c.kept, g.busy[c.latest.Slot], g.spare = true, c, nil
	}
	if c.Phase != direct.Gathering && c.gathering != nil {
		c.gathering.Stop()
		c.gathering = nil
	}
	switch {
	case c.Phase == direct.Gathering && c.gathering == nil:
		c.gathering = time.AfterFunc(gatherTime, func() { g.giveUp(c) })
	case c.Phase == direct.Frozen && !c.takingOver:
		c.takingOver = true
		takeover, latest := c.Takeover(), c.latest
		var lease *functions.Lease
		if c.standIn.lease != nil {
			lease = c.standIn.lease.Another()
		}
		g.errands.Go(func() { g.takeOver(c, lease, takeover, &latest) })
	}
}

// giveUp ends the wait for the rest of a head, unless that is in the ring by now.
func (g *Gate) giveUp(c *connection) {
	g.catchUp()
	g.runEvent(c, func() {
		c.gathering = nil
		if g.reads {
			c.GiveUp(c)
		}
	})
}

// runEvent runs an event that does not come from the ring, unless it is too late for that.
func (g *Gate) runEvent(c *connection, event func()) (ran bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if c.forgotten || c.stale() || !c.slot.Mode().Holds() {
		return false
	}
	event()
	g.commit(c)
	g.batch.Flush()
	return true
}

func (g *Gate) end(c *connection, mode loader.Mode) {
	c.slot.EndHolding(mode)
	g.forget(c)
}

// forget drops what the gate keeps of a connection, so that only its slot remains.
func (g *Gate) forget(c *connection) {
	c.Places.ReturnAll()
	if c.reserved > 0 {
		c.lender.Release(c.reserved)
		c.reserved = 0
	}
	g.endStandingIn(c)
	if c.kept && !c.forgotten {
		c.forgotten = true
		delete(g.busy, c.latest.Slot)
		if c.gathering != nil {
			c.gathering.Stop()
		}
	}
}

// Decide implements [direct.Host].
func (c *connection) Decide(call direct.Call) (decide.Decision, bool) {
	g, scheme, host := c.gate, "http", call.Host
	if call.TLS {
		scheme, host = "https", []byte(c.tlsAuthority(string(host)))
	} else if len(host) == 0 {
		host = []byte(c.latest.Asked().String())
	}
	g.url = policy.AppendURL(g.url[:0], scheme, host, call.Target)
	call.Trace = c.caller.TraceOf(call.Trace, call.Fields)
	from := slotted{c.slot, c.latest.Socket}
	if call.TLS && !c.caller.UnreadMayWait() || !call.TLS && !c.caller.MayWait(call.Trace) {
		if match, done := c.caller.MatchAtOnce(g.url); done {
			return ask(match, g.url, call, from), true
		}
	}

	caller, url := c.caller, bytes.Clone(g.url)
	kept := direct.Call{TLS: call.TLS, Trace: call.Trace}
	if caller.ReadsFields(call.Trace) {
		kept.Fields = call.Fields.Clone()
	}
	g.errands.Go(func() {
		decision := ask(caller.Match(url), url, kept, from)
		if !g.runEvent(c, func() { c.Decided(c, decision) }) {
			decision.Place.Return()
		}
	})
	return decide.Decision{}, false
}

// slotted is a socket and its slot. The slot may since have been given to another socket.
type slotted struct {
	slot   loader.Slot
	socket uint64
}

func (s slotted) isOpen() bool { return s.slot.Socket() == s.socket && !s.slot.Ended() }

func ask(match decide.Match, url []byte, call direct.Call, from slotted) decide.Decision {
	if call.TLS {
		return match.DecideUnread(url, from.isOpen)
	}
	return match.DecideRequest(url, call.Trace, call.Fields)
}

// serverName returns name, or the server's address if the function gave no name.
func (c *connection) serverName(name string) string {
	if name == "" {
		return c.latest.Asked().Addr().String()
	}
	return name
}

func (c *connection) tlsAuthority(name string) string {
	return net.JoinHostPort(c.serverName(name), strconv.Itoa(int(c.latest.Asked().Port())))
}

// OffersTLS implements [direct.Host].
func (c *connection) OffersTLS(name string, mayBeHTTP bool) {
	c.caller.OffersTLS(c.tlsAuthority(name), mayBeHTTP)
}

// Inspects implements [direct.Host].
func (c *connection) Inspects(name string) bool { return c.caller.Inspects(c.serverName(name)) }

// Count implements [direct.Host].
func (c *connection) Count(p decide.Protocol) { c.caller.CountConnection(p) }

// Release implements [direct.Host].
func (c *connection) Release(s packet.Segment) { c.gate.batch.Transmit(c.sockets, &s) }

// Keep implements [direct.Host].
func (c *connection) Keep(bytes int) bool {
	if c.reserved == 0 {
		c.lender = c.caller
	}
	if more := bytes - c.reserved; more > 0 && !c.lender.Reserve(more) {
		return false
	} else if more < 0 {
		c.lender.Release(-more)
	}
	c.reserved = bytes
	return true
}

// Freeze implements [direct.Host].
func (c *connection) Freeze(seq uint32) bool { return c.slot.Freeze(seq) }

// Thaw implements [direct.Host].
func (c *connection) Thaw() { c.slot.Thaw() }
