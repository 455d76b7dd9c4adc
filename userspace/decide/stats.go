package decide

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"egress-guard/userspace/decide/callgraph"
)

// FunctionStats is what a function has done since a caller was first bound to it.
type FunctionStats struct {
	Function    string
	Allowed     uint64
	Refused     uint64
	WouldRefuse uint64
	Unmatched   uint64
	// MadeUp counts the requests whose trace never reached the function.
	MadeUp uint64
	// Connections are counted by protocol, and Limits by the limit that was hit.
	Connections map[string]uint64
	Limits      map[string]uint64
	// Budgets has the budgets that some request was held against.
	Budgets []BudgetStats
	// Unread has the hosts that it sends to on unread connections.
	Unread []UnreadStats
	// Paths has what it has lately called with global or total half spent or more.
	Paths []callgraph.Path
	// Values has the values of "per" that have been refused most, or are busiest.
	Values   []ValueStats
	Untraced UntracedStats
}

// BudgetStats is a function's use of one kind of budget, over all its rules.
type BudgetStats struct {
	Budget string
	// Peak is the most requests that one window has seen, those over budget
	// included: the lowest limit that would have refused none.
	Peak int64
	// Latest is the same count for the window of the last request, and Limit
	// the limit of that request's rule: -1 if unlimited.
	Latest int64
	Limit  int64
	// Refusals counts the requests that it refused, or would have.
	Refusals uint64
}

// Stats returns the statistics of each function, in order of name.
func (g *Guard) Stats() []FunctionStats {
	functions, unread, untraced := g.list(), g.sightings.unreadStats(), g.sightings.untracedStats()
	stats := make([]FunctionStats, len(functions))
	for i, f := range functions {
		stats[i] = f.stats()
		stats[i].Untraced = untraced[f.name]
		stats[i].Unread = unread[f.name]
	}
	slices.SortFunc(stats, func(a, b FunctionStats) int { return cmp.Compare(a.Function, b.Function) })
	return stats
}

func (g *Guard) list() []*function {
	g.mu.RLock()
	defer g.mu.RUnlock()
	return slices.Collect(maps.Values(g.functions))
}

func (f *function) stats() FunctionStats {
	s := FunctionStats{
		Function:    f.name,
		Allowed:     f.requests[Allowed].Load(),
		Refused:     f.requests[Refused].Load(),
		WouldRefuse: f.requests[WouldRefuse].Load(),
		Unmatched:   f.requests[Unmatched].Load(),
		MadeUp:      f.madeUp.Load(),
		Connections: make(map[string]uint64),
		Limits:      f.limitCounts(),
		Values:      f.values.stats(time.Now()),
		Paths:       f.paths.Busiest(time.Now()),
	}
	for p := range f.connections {
		if n := f.connections[p].Load(); n > 0 {
			s.Connections[Protocol(p).String()] = n
		}
	}
	for b := range f.budgets {
		s.Budgets = f.budgets[b].appendStats(s.Budgets, Budget(b))
	}
	return s
}

func (f *function) limitCounts() map[string]uint64 {
	f.mu.Lock()
	defer f.mu.Unlock()
	counts := make(map[string]uint64, len(f.limits))
	for name, hits := range f.limits {
		counts[name] = hits.count
	}
	return counts
}
