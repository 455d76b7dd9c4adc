package proxy

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"egress-guard/userspace/decide"
	"egress-guard/userspace/linux/memory"
)

// About what an idle connection takes of the node's memory, in stacks, sockets and state.
const (
	// RelayCost is that of any connection. Whoever calls Serve occupies it.
	RelayCost = 24 << 10
	tlsCost   = 24 << 10
	http2Cost = 16 << 10
)

const (
	// shedInterval gives connections that have been reset the time to let go of their memory.
	shedInterval = 10 * time.Millisecond
)

// allowance is a function's memory as one connection uses it.
type allowance struct {
	*decide.Caller
	held atomic.Int64
}

func (a *allowance) Reserve(bytes int) bool { return a.note(a.Caller.Reserve(bytes), bytes) }
func (a *allowance) Occupy(bytes int) bool  { return a.note(a.Caller.Occupy(bytes), bytes) }

func (a *allowance) Release(bytes int) {
	a.Caller.Release(bytes)
	a.held.Add(-int64(bytes))
}

func (a *allowance) Vacate(bytes int) {
	a.Caller.Vacate(bytes)
	a.held.Add(-int64(bytes))
}

func (a *allowance) Occupied(bytes int) {
	a.Caller.Occupied(bytes)
	a.held.Add(int64(bytes))
}

func (a *allowance) note(taken bool, bytes int) bool {
	if taken {
		a.held.Add(int64(bytes))
	}
	return taken
}

// KeepWithin resets connections whenever the pool that their callers draw on is
// crowded, until ctx ends.
func (p *Proxy) KeepWithin(ctx context.Context, pool *memory.Pool) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-pool.Crowded():
		}
		if excess, biggest := pool.Excess(); excess > 0 {
			p.shed(excess, biggest)
			time.Sleep(shedInterval)
		}
	}
}

// A holder is a function, with what it and each of its connections hold.
type holder struct {
	bytes int
	conns []heldBy
}

type heldBy struct {
	*conn
	bytes int
}

// shed resets connections until it has freed this many bytes. Each time it takes the biggest
// connection of the function that holds the most. It spares a function that holds at most
// half of biggest.
func (p *Proxy) shed(bytes, biggest int) {
	holders, freeing := p.holders()
	for bytes -= freeing; bytes > 0 && len(holders) > 0; {
		h := slices.MaxFunc(holders, func(a, b *holder) int { return cmp.Compare(a.bytes, b.bytes) })
		if h.bytes <= biggest/2 {
			return
		}
		if len(h.conns) == 0 {
			h.bytes = 0
			continue
		}
		victim := h.conns[0]
		h.conns, h.bytes, bytes = h.conns[1:], h.bytes-victim.bytes, bytes-victim.bytes
		victim.shed = true
		victim.caller.CountLimit(decide.LimitNodeMemory)
		go victim.Abort() // which waits for a request that is being decided
	}
}

// holders returns the functions that have connections, and the bytes of the connections
// that have been shed and have yet to end.
func (p *Proxy) holders() (_ []*holder, freeing int) {
	p.mu.Lock()
	conns := slices.Collect(maps.Keys(p.conns))
	p.mu.Unlock()

	byName := map[string]*holder{}
	for _, c := range conns {
		name, bytes := c.caller.Function(), RelayCost+int(c.allowance.held.Load())
		h := byName[name]
		if h == nil {
			h = &holder{bytes: c.caller.Holds()}
			byName[name] = h
		}
		if c.shed {
			h.bytes, freeing = h.bytes-bytes, freeing+bytes
		} else {
			h.conns = append(h.conns, heldBy{c, bytes})
		}
	}
	for _, h := range byName {
		slices.SortFunc(h.conns, func(a, b heldBy) int { return cmp.Compare(b.bytes, a.bytes) })
	}
	return slices.Collect(maps.Values(byName)), freeing
}
