package gate

import (
	"cmp"

	"egress-guard/loader"
	"egress-guard/userspace/decide"
	"egress-guard/userspace/gate/direct"
	"egress-guard/userspace/linux/inject"
)

// handle takes each record of the ring, under the lock.
func (g *Gate) handle(r *loader.Record) {
	g.pulse.Step()
	switch r.Kind {
	case loader.SYN, loader.Unclassified, loader.Uncovered:
		g.admit(r)
	case loader.Limit:
		if id, _ := g.Roster.Lookup(r.Cgroup); id.Caller != nil {
			id.Caller.CountLimit(limitConnections)
		}
	case loader.Closed:
		g.free(r.Slot, r.Socket)
	default:
		if from := sourceOf(r); from != g.sender.source {
			g.sender = g.findSender(from)
		}
		if g.sender.sockets == nil {
			g.divert(r)
		} else {
			g.dispatch(r, g.sender.caller, g.sender.sockets)
		}
	}
	// Only between records: the kernel must know of a release before it is sent.
	if g.batch.Full() {
		g.batch.Flush()
	}
}

// A sender is what has been looked up for a source. Records come in runs from one, so the
// gate keeps the last until the end of the round.
type sender struct {
	source
	caller  *decide.Caller
	sockets *inject.Sockets // nil if its records must take a detour
}

func (g *Gate) findSender(from source) sender {
	id, known := g.Roster.Lookup(from.cgroup)
	if !known || g.detours[from] != nil {
		return sender{source: from}
	}
	return sender{from, id.Caller, g.namespaces.Sockets(from.netns)}
}

// dispatch gives a segment to its connection. caller is nil if that is no function's.
func (g *Gate) dispatch(r *loader.Record, caller *decide.Caller, sockets *inject.Sockets) {
	slot := g.Datapath.Slot(r.Slot)
	if slot.Socket() != r.Socket {
		return // the connection has ended since
	}
	c := g.busy[r.Slot]
	if c != nil && c.stale() {
		g.forget(c)
		c = nil
	}

	// A segment may have been held just before its connection left that mode.
	switch mode := slot.Mode(); {
	case mode == loader.Answered && c == nil:
		slot.EndHolding(loader.Doomed) // the agent that answered has died
		if r.Kind == loader.Held {
			reset := r.Segment.Reset(slot.Load().Next)
			g.batch.Transmit(sockets, &reset)
		}
		return
	case mode.Holds():
	case r.Kind == loader.Held && (mode == loader.Free || mode == loader.Lost || mode == loader.Relayed && c != nil):
		g.batch.Transmit(sockets, &r.Segment)
		return
	case r.Kind == loader.Withheld && mode == loader.Relayed && c != nil && r.Segment.Intact():
		g.toUpstream(sockets, r.Segment)
		return
	default:
		return
	}

	view := direct.View{Acked: r.TCP.Acked, Received: r.TCP.Received, ServerDone: r.TCP.ServerDone}
	if c == nil {
		c = g.load(r.Slot, view)
	}
	if c.standIn.lease != nil {
		caller = c.standIn.lease.Caller
	}
	c.caller = cmp.Or(caller, g.nobody)
	c.sockets, c.latest = sockets, *r
	switch r.Kind {
	case loader.Held:
		c.Sent(c, r.Segment, view)
	case loader.Ack:
		c.Acked(c, r.Segment, view)
	case loader.Copy:
		c.Heard(c, r.Segment, view)
	default:
		c.Withheld(c, r.Segment, view)
	}
	g.commit(c)
}

// free frees a slot whose socket has ended.
func (g *Gate) free(index uint32, socket uint64) {
	slot := g.Datapath.Slot(index)
	if slot.Socket() != socket {
		return
	}
	if c := g.busy[index]; c != nil {
		g.forget(c)
	}
	g.returnPlaces(index)
	slot.Release()
}
