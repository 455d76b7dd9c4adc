package limiter

import (
	"math"

	"egress-guard/policy"
)

// Room returns how many more requests c's trace has room for under Local and Lifetime,
// and charges nothing. It is less than 0 for a trace that has been refused. untouched
// says that the trace has no count, so that none has more room. What other nodes have
// spent is known as of this node's last charge.
func (t *Table) Room(c Charge) (room int64, untouched bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	var local, lifetime int64
	now := t.now()
	if at := t.traces.find(c.Trace, c.Counter.ForTraces()); at != 0 {
		if trace := t.traces.entries.at(at); trace.expires > now {
			lifetime = int64(trace.lifetime.Used)
			if trace.local.End > now {
				local = int64(trace.local.Count.Demand)
			}
		}
	}
	if c.Counter.Observe {
		enforced := t.spentByEnforced(&c, now)
		local, lifetime = local+enforced[Local].used, lifetime+enforced[Lifetime].used
	}
	return min(left(c.Limits.Local, local), left(c.Limits.Lifetime, lifetime)), local == 0 && lifetime == 0
}

// Admits reports whether the table alone would admit c now. It charges nothing.
func (t *Table) Admits(c Charge) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	at, now := t.locate(&c)
	books := ledger{charge: &c, shared: &Shared{}, now: now, account: t.account(&c)}
	if at.slot != 0 {
		books.trace = t.traces.entries.at(at.slot)
	} else if !c.Trace.IsZero() && !at.overflows(&c) {
		books.trace = new(entry)
	}
	if c.Counter.Observe {
		books.enforced = t.spentByEnforced(&c, now)
	}
	spent, _ := books.judge()
	return spent == 0
}

func left(limit, used int64) int64 {
	if limit == policy.Unlimited {
		limit = math.MaxInt64
	}
	return limit - used
}
