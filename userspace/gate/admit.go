package gate

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"egress-guard/loader"
	"egress-guard/userspace/functions"
	"egress-guard/userspace/gate/namespaces"
)

const (
	// podPatience is how long a packet waits for its pod to be known. TCP sends a
	// SYN again after a second, and that one starts anew.
	podPatience = 900 * time.Millisecond
	// maxWaiting bounds a cgroup's first packets that are being admitted. TCP
	// repeats the others.
	maxWaiting = 4096
	// maxDiverted bounds the bytes that wait in one detour.
	maxDiverted = 1 << 20
)

// admit deals with a packet that the kernel has held because its cgroup, its namespace or
// its interface is new. It prepares those, and then sends the packet on.
func (g *Gate) admit(held *loader.Record) {
	if g.waiting[held.Cgroup] >= maxWaiting {
		return
	}
	g.waiting[held.Cgroup]++
	r := *held
	r.Segment = r.Segment.Clone()
	g.errands.Go(func() {
		ready := g.prepareWay(&r)

		g.mu.Lock()
		defer g.mu.Unlock()
		g.waiting[r.Cgroup]--
		if g.waiting[r.Cgroup] == 0 {
			delete(g.waiting, r.Cgroup)
		}
		if sockets := g.namespaces.Sockets(r.Netns); ready && sockets != nil && r.Kind != loader.Uncovered {
			r.Segment.DeclineMultipath() // a takeover could not follow two paths
			g.batch.Route(sockets, &r.Segment)
			g.batch.Flush()
		}
	})
}

// prepareWay reports whether the packet is a function's, and its requests will be
// held. If not, the kernel judges its retransmission anew.
func (g *Gate) prepareWay(r *loader.Record) bool {
	lease := g.identify(r.Cgroup)
	if lease == nil {
		return false
	}
	defer lease.Release()
	// Only the kernel can tell whether a local call goes to another container.
	way := r.Segment.Way.Interface
	_, goesTo := r.Segment.Ends()
	local := way == loader.LoopbackIndex && goesTo == r.Asked() // and not to a mesh's proxy, or a Service
	if r.Kind == loader.Unclassified && (!lease.Policy.Guards(r.Asked()) || lease.Container && local) {
		return false
	}

	n, err := g.namespaces.Acquire(r.Netns, lease.Function, lease.Dir)
	covered := false
	if err == nil {
		covered, err = g.namespaces.Cover(n, lease.Function, way, !r.Segment.IsIPv4())
		g.namespaces.Release(n)
	}
	if errors.Is(err, namespaces.ErrNotFound) {
		// Most likely the sender has just died. If it tries again, it must not hang.
		if !g.missed.again(r.Socket) {
			return false
		}
		g.namespaces.GiveUp(r.Netns, lease.Function, err)
	}
	if err != nil {
		g.warn(lease.Function, "cannot guard a network namespace", err)
	}
	return covered
}

// identify returns the lease of a cgroup's function, or nil if it has none.
func (g *Gate) identify(cgroup uint64) *functions.Lease {
	ctx, cancel := context.WithTimeout(context.Background(), podPatience)
	defer cancel()
	lease, err := g.Roster.Acquire(ctx, cgroup)
	if err != nil {
		g.warn("", "cannot find the cgroup of a connection", err)
	}
	return lease
}

// missedSockets remembers the last few sockets whose namespace was not found.
type missedSockets [64]atomic.Uint64

// again notes a socket, and reports whether it had been noted before.
func (m *missedSockets) again(socket uint64) bool {
	return m[socket%uint64(len(m))].Swap(socket) == socket
}

// A source is where a connection comes from.
type source struct{ cgroup, netns uint64 }

func sourceOf(r *loader.Record) source { return source{r.Cgroup, r.Netns} }

// A detour keeps, in order, the records from a source that this agent does not know yet.
// That happens if another agent admitted their connections, or if the cgroup has gone since.
type detour struct {
	records []loader.Record
	bytes   int
}

func (g *Gate) divert(r *loader.Record) {
	from := sourceOf(r)
	d := g.detours[from]
	if d == nil {
		d = &detour{}
		g.detours[from] = d
		g.errands.Go(func() { g.rejoin(from) })
	}
	d.bytes += r.Segment.Size()
	if d.bytes <= maxDiverted {
		d.records = append(d.records, *r)
		d.records[len(d.records)-1].Segment = r.Segment.Clone()
	}
}

// rejoin finds out about a source, and then deals with its records.
func (g *Gate) rejoin(from source) {
	var id functions.Identity
	if lease := g.identify(from.cgroup); lease != nil {
		defer lease.Release()
		id = lease.Identity
		if n, err := g.namespaces.Acquire(from.netns, id.Function, id.Dir); err == nil {
			defer g.namespaces.Release(n)
		}
	}

	g.mu.Lock()
	defer g.mu.Unlock()
	sockets := g.namespaces.Sockets(from.netns)
	for _, r := range g.detours[from].records {
		if sockets != nil {
			g.dispatch(&r, id.Caller, sockets)
		} else if slot := g.Datapath.Slot(r.Slot); slot.Socket() == r.Socket {
			slot.EndHolding(loader.Lost) // nothing can be sent on there, so it must not be held
		}
	}
	delete(g.detours, from)
	g.batch.Flush()
}
