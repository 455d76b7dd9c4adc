package gate

import (
	"time"

	"egress-guard/loader"
	"egress-guard/userspace/functions"
	"egress-guard/userspace/gate/direct"
	"egress-guard/userspace/gate/namespaces"
	"egress-guard/userspace/wire/packet"
)

// standInCost is the memory of a connection that the gate answers, with its last answer.
const standInCost = 2 << 10

// A standIn is what the gate holds while it answers in a server's place. Such a connection
// can never be let go, so it keeps what its takeover will need, even if its policy goes.
type standIn struct {
	lease     *functions.Lease
	namespace *namespaces.Namespace
	counted   bool // standInCost is in the function's memory
	swept     bool // there has been a sweep since the last answer
}

// Answer implements [direct.Host].
func (c *connection) Answer(a direct.Answer) bool {
	g, tcp := c.gate, &c.latest.TCP
	fits := len(a.Text) <= int(min(uint32(tcp.MSS), tcp.ReceiveWindow))
	if g.unanswering > 0 || !fits || c.standIn.lease == nil && !c.beginStandingIn(a.To) {
		return false
	}

	way := packet.Way{Interface: a.To.Way.Interface, Priority: loader.AnswerPriority}
	function, server := a.To.Ends() // NAT undoes its work, as on the server's own packets
	_, stamped := a.To.Timestamp()
	s := packet.Forge(a.To.AppendLinkBack(g.frame[:0]), packet.Fields{
		Src: server, Dst: function, Seq: a.Seq, Ack: a.Ack, Flags: packet.ACK | packet.PSH,
		Window: uint16(tcp.SendWindow >> tcp.SendScale), Stamped: stamped, Clock: tcp.ServerClock, Echo: a.Clock,
	}, a.Text)
	s.Way, c.standIn.swept = way, false
	g.batch.Transmit(c.sockets, &s)
	return true
}

// beginStandingIn never waits. So it fails in a namespace that has had no takeover yet,
// which lacks the program that receives an answer.
func (c *connection) beginStandingIn(request *packet.Segment) bool {
	// On lo, connection tracking must first be told to ignore the windows, and that may wait:
	// see relaxTracking. It is no help to let it see the answer, for it would then take the
	// server's reset for invalid.
	if request.Way.Interface == loader.LoopbackIndex {
		return false
	}
	g := c.gate
	lease := g.Roster.TryAcquire(c.latest.Cgroup)
	if lease == nil {
		return false
	}
	c.standIn = standIn{lease: lease, namespace: g.namespaces.HoldIfRelaying(c.latest.Netns)}
	c.standIn.counted = c.standIn.namespace != nil && lease.Caller.Occupy(standInCost)
	if !c.standIn.counted || !c.slot.EndHolding(loader.Answered) {
		g.endStandingIn(c)
		return false
	}
	return true
}

func (g *Gate) endStandingIn(c *connection) {
	s := &c.standIn
	if s.lease == nil {
		return
	}
	if s.counted {
		s.lease.Caller.Vacate(standInCost)
	}
	if s.namespace != nil {
		g.namespaces.Release(s.namespace)
	}
	s.lease.Release()
	*s = standIn{}
}

// StopAnswering has the proxy take over each connection that the gate answers, since
// no other agent could go on with it. The ring is read meanwhile.
func (g *Gate) StopAnswering() {
	g.mu.Lock()
	g.unanswering++
	g.mu.Unlock()
	for g.giveUpAnswering(func(*standIn) bool { return true }) {
		time.Sleep(time.Millisecond)
	}
}

// ResumeAnswering undoes one StopAnswering.
func (g *Gate) ResumeAnswering() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.unanswering--
}

// sweepStandIns has the proxy take over the connections that have had no answer since the
// last sweep. A relay watches an idle server better: connection tracking may hide its reset
// from the gate, because the function has acknowledged more than the server has sent.
func (g *Gate) sweepStandIns() {
	g.giveUpAnswering(func(s *standIn) (idle bool) {
		idle, s.swept = s.swept, true
		return idle
	})
}

// giveUpAnswering reports whether any of the chosen connections has yet to be taken over.
func (g *Gate) giveUpAnswering(chosen func(*standIn) bool) (left bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, c := range g.busy {
		if c.slot.Mode() != loader.Answered || !chosen(&c.standIn) {
			continue
		}
		left = true
		if !c.takingOver {
			c.GiveUp(c)
			g.commit(c)
		}
	}
	return left
}
