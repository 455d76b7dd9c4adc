package store

import (
	"maps"
	"sync"
	"time"

	"egress-guard/userspace/limiter"
	"egress-guard/userspace/wire/trace"
)

// maxSpent bounds spentBudgets. One that is dropped costs only a round trip.
const maxSpent = 16384

// spentBudgets remembers the server's refusals, so that a loop does not hammer
// it. It keeps the count, since another rule may have a higher limit.
type spentBudgets struct {
	mu      sync.RWMutex
	budgets map[spentKey]spentBudget
	cleared time.Time
}

type spentKey struct {
	budget   limiter.Budget
	counter  limiter.Counter
	function string
	trace    trace.ID
}

type spentBudget struct {
	used                 int64
	repeatUntil, resetBy time.Time // as in answer
}

func keyOf(c *limiter.Charge, b limiter.Budget) spentKey {
	if b == limiter.Local || b == limiter.Lifetime {
		return spentKey{budget: b, counter: c.Counter.ForTraces(), trace: c.Trace}
	}
	return spentKey{budget: b, counter: c.Counter.ForFunctions(), function: c.Function}
}

// lookup returns the refusal that c is known to meet, or the zero Shared.
func (s *spentBudgets) lookup(c *limiter.Charge, now time.Time) (known limiter.Shared) {
	budgets := []limiter.Budget{limiter.Lifetime, limiter.Local, limiter.Total}
	if c.Trace.IsZero() {
		budgets = []limiter.Budget{limiter.Global, limiter.Total}
	}
	s.mu.RLock()
	defer s.mu.RUnlock()
	for _, b := range budgets {
		spent, ok := s.budgets[keyOf(c, b)]
		if !ok || !now.Before(spent.repeatUntil) || !c.Exceeds(b, spent.used) {
			continue
		}
		if b == limiter.Lifetime {
			return limiter.Shared{Spent: b}
		}
		if wait := spent.resetBy.Sub(now); wait > known.RetryAfter {
			known.Spent, known.RetryAfter = b, min(wait, c.Counter.TTL)
		}
	}
	return known
}

func (s *spentBudgets) remember(c *limiter.Charge, a answer) {
	if a.Spent == 0 {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if a.asked.Before(s.cleared) {
		return // a reset may have freed the budget since
	}
	if s.budgets == nil {
		s.budgets = make(map[spentKey]spentBudget)
	}
	if len(s.budgets) >= maxSpent {
		for key := range s.budgets { // in random order
			delete(s.budgets, key)
			break
		}
	}
	s.budgets[keyOf(c, a.Spent)] = spentBudget{a.Used[a.Spent], a.repeatUntil, a.resetBy}
}

func (s *spentBudgets) prune(now time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	maps.DeleteFunc(s.budgets, func(_ spentKey, spent spentBudget) bool { return !now.Before(spent.repeatUntil) })
	if len(s.budgets) == 0 {
		s.budgets = nil // a map never shrinks
	}
}

// clear forgets all refusals, and those that are still on their way.
func (s *spentBudgets) clear() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.budgets, s.cleared = nil, time.Now()
}
