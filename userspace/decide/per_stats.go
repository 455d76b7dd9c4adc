package decide

import (
	"cmp"
	"slices"
	"time"

	"egress-guard/userspace/limiter"
)

// listedValues is how many of a function's values its statistics have.
const listedValues = 32

// ValueStats is what one value of "per" has done since it last got its place.
type ValueStats struct {
	Function                      string // key/value
	Allowed, Refused, WouldRefuse uint64
	// Budgets has global, total and concurrent, if some request was held against them.
	Budgets []BudgetStats
}

func (v *value) count(d *Decision, c *limiter.Charge, verdict *limiter.Verdict) {
	v.requests[d.Outcome].Add(1)
	v.global.count(Global, c, verdict)
	v.total.count(Total, c, verdict)
	if verdict.Spent == Concurrent {
		v.concurrent.refusals.Add(1)
	}
}

func (l *level) count(b Budget, c *limiter.Charge, verdict *limiter.Verdict) {
	if verdict.Spent == b {
		l.refusals.Add(1)
	}
	if demand := verdict.Demand[b]; demand > 0 {
		l.note(demand, c.Limit(b))
	}
}

func (l *level) appendStats(stats []BudgetStats, b Budget) []BudgetStats {
	if l.peak.Load() == 0 {
		return stats
	}
	return append(stats, BudgetStats{b.String(), l.peak.Load(), l.latest.Load(), l.limit.Load(), l.refusals.Load()})
}

// stats returns the values that have been refused most, and then the busiest.
func (vs *values) stats(now time.Time) []ValueStats {
	var all []ValueStats
	for _, v := range vs.live(now) {
		all = append(all, ValueStats{
			Function: v.name, Allowed: v.requests[Allowed].Load(), Refused: v.requests[Refused].Load(), WouldRefuse: v.requests[WouldRefuse].Load(),
			Budgets: v.concurrent.appendStats(v.total.appendStats(v.global.appendStats(nil, Global), Total), Concurrent),
		})
	}
	slices.SortFunc(all, func(a, b ValueStats) int {
		return cmp.Or(cmp.Compare(b.Refused+b.WouldRefuse, a.Refused+a.WouldRefuse), cmp.Compare(b.Allowed, a.Allowed), cmp.Compare(a.Function, b.Function))
	})
	return all[:min(len(all), listedValues)]
}

func (vs *values) live(now time.Time) []*value {
	vs.mu.Lock()
	defer vs.mu.Unlock()
	vs.forgetExpired(now)
	live := make([]*value, 0, len(vs.byText))
	for _, element := range vs.byText {
		live = append(live, element.Value.(*value))
	}
	return live
}
