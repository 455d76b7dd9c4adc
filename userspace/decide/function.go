package decide

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"egress-guard/userspace/decide/callgraph"
	"egress-guard/userspace/limiter"
	"egress-guard/userspace/linux/memory"
	"egress-guard/userspace/linux/turns"
)

// A function holds what is known of one function beside its counts.
type function struct {
	name    string
	callers int // guarded by Guard.mu

	requests    [outcomes]atomic.Uint64
	connections [protocols]atomic.Uint64
	madeUp      atomic.Uint64
	blocked     atomic.Uint64 // requests that met a block
	budgets     [Concurrent + 1]usage
	reserved    atomic.Int64
	account     memory.Account
	line        turns.Line
	matching    matching
	heirs       heirs
	unread      unreadConnections
	// paths has the calls that found global or total at least half spent.
	paths  callgraph.Paths
	values values
	// splits says that one of its rules has had a "per".
	splits atomic.Bool

	refusalLog *rate.Limiter
	unlogged   atomic.Uint64

	mu      sync.Mutex
	limits  map[string]limitHits
	crowded time.Time // when a refusal by the concurrent budget was last logged
}

type limitHits struct {
	count  uint64
	logged time.Time
}

func newFunction(name string) *function {
	return &function{name: name, refusalLog: rate.NewLimiter(refusalLogRate, refusalLogBurst), matching: matching{inTurns: make(chan struct{}, 1)}}
}

func (f *function) count(d *Decision, c *limiter.Charge, v *limiter.Verdict) {
	f.requests[d.Outcome].Add(1)
	if d.MadeUp {
		f.madeUp.Add(1)
	}
	if !v.Allowed {
		f.budgets[v.Spent].refusals.Add(1)
	}
	for b, demand := range v.Demand {
		if demand > 0 {
			f.budgets[b].note(demand, c.Limit(Budget(b)))
		}
	}
}

// hitLimit counts a hit, and reports whether it is time to log the limit again.
func (f *function) hitLimit(name string, now time.Time) (count uint64, due bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	hits := f.limits[name]
	hits.count++
	due = now.Sub(hits.logged) >= limitLogInterval
	if due {
		hits.logged = now
	}
	if f.limits == nil {
		f.limits = make(map[string]limitHits)
	}
	f.limits[name] = hits
	return hits.count, due
}

// usageBounds are the histogram's buckets, as demand over limit.
var usageBounds = [...]float64{0.1, 0.25, 0.5, 0.75, 0.9, 1, 2, 5, 10}

// A level is how far one kind of budget has been used, over all rules.
type level struct {
	peak, latest, limit atomic.Int64
	refusals            atomic.Uint64
}

// usage is a function's level of a budget, and how full its ended windows were.
type usage struct {
	level

	mu      sync.Mutex
	windows histogram
}

type histogram struct {
	buckets [len(usageBounds) + 1]uint64
	sum     float64
}

// note records the demand that a request found in its window.
func (l *level) note(demand, limit int64) {
	// Loads first: these seldom change, and a store costs far more.
	if l.limit.Load() != limit {
		l.limit.Store(limit)
	}
	if l.latest.Load() != demand {
		l.latest.Store(demand)
	}
	for peak := l.peak.Load(); demand > peak && !l.peak.CompareAndSwap(peak, demand); {
		peak = l.peak.Load()
	}
}

// observe records a window that has closed.
func (u *usage) observe(demand, limit int64) {
	ratio := float64(demand) / float64(limit)
	bucket, _ := slices.BinarySearch(usageBounds[:], ratio)
	u.mu.Lock()
	defer u.mu.Unlock()
	u.windows.buckets[bucket]++
	u.windows.sum += ratio
}
