package limiter

import (
	"sync"
	"time"
)

// DefaultMaxTraces leaves room for a million and a half traces of one function.
const DefaultMaxTraces = 2_000_000

// shareFactor bounds a function's share of the table: it may hold this many
// times the room that is still free. One function alone can thus take three
// quarters, and the next, whenever it appears, three quarters of the rest;
// as their traces expire, all that keep filling converge on equal shares.
const shareFactor = 3

// maxCapacity keeps slots within 32 bits.
const maxCapacity = 1 << 30

// A Table is the Limiter of one node. It holds a bounded number of traces and
// never evicts a live one: a new trace that finds no room is charged as
// untraced. Expired entries never affect a decision, swept or not.
type Table struct {
	capacity int
	patience time.Duration // see SetPatience

	mu        sync.Mutex
	epoch     time.Time // of the table's clock
	traces    traces
	accounts  map[accountKey]*account
	onClose   func(ClosedWindow)
	successor *successor // during and after HandOver
}

type accountKey struct {
	Function string
	Counter  Counter
}

// An account holds the counts of one function under one counter.
type account struct {
	Global, Total window
}

// NewTable returns a table with room for maxTraces traces. It takes memory only
// as it fills.
func NewTable(maxTraces int) *Table {
	return &Table{
		capacity: min(maxTraces, maxCapacity),
		patience: handOverTimeout,
		epoch:    time.Now(),
		traces:   newTraces(),
		accounts: make(map[accountKey]*account),
	}
}

// Len returns the number of traces held, expired ones included until swept.
func (t *Table) Len() int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return int(t.traces.len)
}

// Cap returns the most traces that the table holds.
func (t *Table) Cap() int { return t.capacity }

// OnClose has f told of each window of a limited budget, when it is next
// charged or swept after its end. f is called with the table locked.
func (t *Table) OnClose(f func(ClosedWindow)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.onClose = f
}

// Charge implements Limiter. It allocates only for a new function or counter.
func (t *Table) Charge(c Charge) Verdict {
	return t.settle(&c, &Shared{})
}

// Settle records a charge that a shared store has decided, so that the table
// knows what this node has spent, and in which windows. It still refuses what
// this node alone has no budget for, as after the store has lost its counts.
func (t *Table) Settle(c Charge, s Shared) Verdict {
	return t.settle(&c, &s)
}

func (t *Table) settle(c *Charge, s *Shared) Verdict {
	t.mu.Lock()
	defer t.mu.Unlock()
	at, now := t.locate(c)
	// locate may let go of the lock, and a hand-over may begin meanwhile. So
	// only now is it known whether there is a successor.
	if next := t.successor; next != nil {
		if next.caughtUp {
			return t.askSuccessor(next, *c, *s)
		}
		next.journal = append(next.journal, request{*c, *s, now})
	}
	return t.decide(c, s, at, now)
}

// A Presence is the state of a trace in a table.
type Presence uint8

// The states of a trace. An untraced charge is Absent.
const (
	Absent  Presence = iota
	NoRoom           // absent, and it would be charged as untraced
	Present          // remembered for a TTL after its last request
	Waiting          // remembered for longer: see Counter.Hold
)

// Probe returns the state of c's trace, without charging it.
func (t *Table) Probe(c Charge) Presence {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch at, _ := t.locate(&c); {
	case at.overflows(&c):
		return NoRoom
	case at.slot == 0:
		return Absent
	case t.traces.entries.at(at.slot).local.Marks&waiting != 0:
		return Waiting
	default:
		return Present
	}
}

func (t *Table) now() instant { return time.Since(t.epoch) }

// A location is where a charge's trace is, or whether it can be put anywhere.
type location struct {
	slot slot
	full bool
}

// overflows reports whether c is charged as untraced for want of room. A budget
// of 0 admits none, and needs no room to say so.
func (at location) overflows(c *Charge) bool {
	return at.full && c.Limits.Local != 0 && c.Limits.Lifetime != 0
}

// locate finds the location of c's trace, and the time at which that holds. When
// much has to be reclaimed first, it lets other charges in meanwhile.
func (t *Table) locate(c *Charge) (location, instant) {
	for {
		now := t.now()
		if at, ok := t.tryLocate(c, now); ok {
			return at, now
		}
		t.yield()
	}
}

// tryLocate reclaims expired entries for as long as they are in the way, and
// reports false if a batch of them was not enough.
func (t *Table) tryLocate(c *Charge, now instant) (location, bool) {
	if c.Trace.IsZero() {
		return location{}, true
	}
	if s := t.traces.find(c.Trace, c.Counter.ForTraces()); s != 0 {
		if t.traces.entries.at(s).expires > now {
			return location{slot: s}, true
		}
		t.forget(s)
	}
	for range batch {
		if t.hasRoom(c.Function) {
			return location{}, true
		}
		s := t.traces.expired(now)
		if s == 0 {
			return location{full: true}, true
		}
		t.forget(s)
	}
	return location{}, false
}

// crowded reports whether the table is so full, with this many traces, that one function
// could have used up its share.
func (t *Table) crowded(traces int) bool {
	return traces >= shareFactor*(t.capacity-traces-1)
}

func (t *Table) hasRoom(function string) bool {
	if !t.crowded(int(t.traces.len)) {
		return true // whoever owns them
	}
	free := t.capacity - int(t.traces.len) - 1 // after one more
	own := t.traces.owners.count(function)
	return own < shareFactor*free || own == 0 && free >= 0
}

func (t *Table) forget(s slot) {
	e := t.traces.entries.at(s)
	t.closeWindow(&e.local, Local, t.traces.users.keys[e.user])
	t.traces.remove(s)
}

// closeWindow reports a window that has ended, and resets it.
func (t *Table) closeWindow(w *window, b Budget, function string) {
	if w.Limit > 0 && t.onClose != nil {
		t.onClose(ClosedWindow{function, b, int64(w.Count.Demand), int64(w.Limit)})
	}
	*w = window{Marks: w.Marks &^ refused}
}
