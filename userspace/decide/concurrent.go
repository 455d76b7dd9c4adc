package decide

import (
	"sync"
	"sync/atomic"
	"time"

	"egress-guard/policy"
	"egress-guard/userspace/limiter"
)

// concurrentRetry is the Retry-After of a refusal by the concurrent budget. That budget has
// no window, so nobody knows when a place will be free.
const concurrentRetry = time.Second

// waitingRoom counts the calls that wait for their response's head. It is this
// agent's alone, because only the agent that let a call out sees that call end.
type waitingRoom struct {
	full atomic.Int64 // how many lines have no place left

	mu    sync.Mutex
	lines map[lineKey]*line // only those in which a call waits
}

// lineKey says which calls wait in one line.
type lineKey struct {
	function, value, counter string
	observe                  bool
}

func lineOf(charge *limiter.Charge) lineKey {
	return lineKey{charge.Function, charge.Counter.Value, charge.Counter.Name, charge.Counter.Observe}
}

type line struct {
	room    *waitingRoom
	key     lineKey
	waiting int64
	limit   int64 // of the last call to join
}

// spareLines keeps a function that makes one call at a time from allocating.
var spareLines = sync.Pool{New: func() any { return new(line) }}

// join returns a place, and how many calls wait if this one does. The place is the
// zero Place if those are too many, unless the charge is only observed.
func (r *waitingRoom) join(charge *limiter.Charge) (_ Place, demand int64) {
	key := lineOf(charge)
	r.mu.Lock()
	defer r.mu.Unlock()
	l := r.lines[key]
	demand = 1
	if l != nil {
		demand += l.waiting
	}
	if demand > charge.Limits.Concurrent && !key.observe {
		return Place{}, demand
	}
	if l == nil {
		l = spareLines.Get().(*line)
		*l = line{room: r, key: key}
		r.lines[key] = l
	}
	l.set(demand, charge.Limits.Concurrent)
	return Place{l}, demand
}

func (l *line) set(waiting, limit int64) {
	wasFull := l.isFull()
	l.waiting, l.limit = waiting, limit
	switch isFull := l.isFull(); {
	case isFull && !wasFull:
		l.room.full.Add(1)
	case wasFull && !isFull:
		l.room.full.Add(-1)
	}
}

func (l *line) isFull() bool { return l.waiting > 0 && l.waiting >= l.limit }

// A Place is one call's share of a concurrent budget. The zero Place is none.
type Place struct{ line *line }

// Return gives the place back. It must be called exactly once, however the call ends.
func (p Place) Return() {
	l := p.line
	if l == nil {
		return
	}
	r := l.room
	r.mu.Lock()
	defer r.mu.Unlock()
	l.set(l.waiting-1, l.limit)
	if l.waiting == 0 {
		delete(r.lines, l.key)
		spareLines.Put(l)
	}
}

// MayLackPlace reports whether the caller's next call could find no place. Whoever
// may be late in returning places should catch up before that call is decided.
func (c *Caller) MayLackPlace() bool {
	return c.binding.Load().limitsWaiting && c.guard.waiting.full.Load() > 0
}

// judge asks the concurrent budget and then the limiter. A call that finds no place
// is not charged, so a loop that has unwound leaves no window spent by its refusals.
func (g *Guard) judge(charge *limiter.Charge, r *request) (v limiter.Verdict, place Place) {
	limit := charge.Limits.Concurrent
	if limit == policy.Unlimited || r.callee != "" { // an arrival is charged to its trace alone
		return g.options.Limiter.Charge(*charge), Place{}
	}
	f, observed := r.from.function, charge.Counter.Observe
	var demand int64
	if r.isOpen != nil {
		demand = g.waitingUnread(charge, r)
	} else {
		place, demand = g.waiting.join(charge)
	}
	f.budgets[Concurrent].note(demand, limit)
	if r.value != nil {
		r.value.concurrent.note(demand, limit)
	}
	if demand <= limit || observed {
		v = g.options.Limiter.Charge(*charge)
	}
	if demand > limit && v.Spent == 0 {
		v.Allowed, v.Spent, v.RetryAfter = false, Concurrent, concurrentRetry
		v.First = f.firstCrowding(charge.Counter.TTL)
	}
	if !v.Allowed && !observed {
		place.Return()
		return v, Place{}
	}
	return v, place
}

// firstCrowding reports whether the concurrent budget has gone for ttl without a logged
// refusal of this function, so that this one is to be logged.
func (f *function) firstCrowding(ttl time.Duration) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	now := time.Now()
	if now.Sub(f.crowded) < ttl {
		return false
	}
	f.crowded = now
	return true
}
