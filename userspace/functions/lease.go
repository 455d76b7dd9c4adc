package functions

import (
	"context"
	"sync/atomic"

	"egress-guard/policy"
	"egress-guard/userspace/decide"
)

// Identity says whose a cgroup is. It is zero if the cgroup is no function's.
type Identity struct {
	Caller    *decide.Caller
	Policy    *policy.Policy // when the identity was read; Caller follows reloads
	Function  string
	Dir       string
	Container bool
}

// Lookup reads a cgroup's identity from the current snapshot. It takes no lock
// and allocates nothing. known is false if the cgroup is too new, is gone, or
// waits for its pod; Acquire can wait for the answer.
//
// The Caller charges nothing once the cgroup has gone, unless a lease is held.
func (r *Roster) Lookup(cgroup uint64) (identity Identity, known bool) {
	e := r.current.Load().entries[cgroup]
	if e == nil || e.kernel.Waiting {
		return Identity{}, false
	}
	return e.identity(), true
}

func (e *entry) identity() Identity {
	if e.kernel.Policy == nil {
		return Identity{}
	}
	return Identity{
		Caller: e.caller.Caller, Policy: e.kernel.Policy, Function: e.kernel.Function,
		Dir: e.Dir, Container: e.inContainer,
	}
}

// A Lease keeps a connection's Caller bound after its cgroup has gone. A process
// may write a request, and vanish with its cgroup before the request is read.
type Lease struct {
	Identity

	shared *sharedCaller
}

// Acquire returns nil if the cgroup is no function's, or if ctx ends while it
// waits for its pod.
//
// A cgroup that the snapshot does not know as a function's waits for one
// reconcile, whatever ctx says. To give up on it would let a function's first
// call go unguarded, or cost it a retransmission.
func (r *Roster) Acquire(ctx context.Context, cgroup uint64) (*Lease, error) {
	var err error
	switch e := r.current.Load().entries[cgroup]; {
	case e == nil:
		err = r.ask(request{discover: cgroup})
	case e.kernel.Policy == nil && !e.kernel.Waiting:
		// The kernel is told before the snapshot is published, so a reconcile
		// that is under way may have selected the cgroup already.
		err = r.ask(request{})
	}
	if lease := r.awaitPod(ctx, cgroup).lease(); lease != nil {
		return lease, nil
	}
	return nil, err
}

// TryAcquire is Acquire for a cgroup that the snapshot knows. It never waits.
func (r *Roster) TryAcquire(cgroup uint64) *Lease { return r.current.Load().entries[cgroup].lease() }

func (e *entry) lease() *Lease {
	if e == nil || e.kernel.Waiting || e.kernel.Policy == nil || !e.caller.hold() {
		return nil
	}
	return &Lease{Identity: e.identity(), shared: e.caller}
}

// awaitPod returns the cgroup's entry once it is not waiting, or nil.
func (r *Roster) awaitPod(ctx context.Context, cgroup uint64) *entry {
	for {
		s := r.current.Load()
		if e := s.entries[cgroup]; e == nil || !e.kernel.Waiting {
			return e
		}
		select {
		case <-s.superseded:
		case <-ctx.Done():
			return nil
		case <-r.stop:
			return nil
		}
	}
}

// Another returns a second lease, which outlasts this one.
func (l *Lease) Another() *Lease {
	l.shared.hold()
	return new(*l)
}

// Release ends the lease.
func (l *Lease) Release() { l.shared.drop() }

// A sharedCaller is held by its cgroup, while that exists, and by each lease.
// The last to drop it unbinds it.
type sharedCaller struct {
	*decide.Caller

	holders atomic.Int64
}

// share returns the caller with one holder, its cgroup.
func share(caller *decide.Caller) *sharedCaller {
	c := &sharedCaller{Caller: caller}
	c.holders.Store(1)
	return c
}

// hold reports false if the caller has been unbound for good.
func (c *sharedCaller) hold() bool {
	for {
		holders := c.holders.Load()
		if holders == 0 {
			return false
		}
		if c.holders.CompareAndSwap(holders, holders+1) {
			return true
		}
	}
}

func (c *sharedCaller) drop() {
	if c.holders.Add(-1) == 0 {
		c.Bind(policy.Selection{})
	}
}
