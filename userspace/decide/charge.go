package decide

import (
	"time"

	"egress-guard/policy"
	"egress-guard/userspace/decide/callgraph"
	"egress-guard/userspace/limiter"
	"egress-guard/userspace/wire/header"
)

// A request is a call that has matched a rule, as it leaves or as it arrives.
type request struct {
	from   *binding
	rule   *policy.Rule
	url    []byte
	fields header.Fields
	value  *value // of the rule's "per", or nil
	prompt callgraph.Prompt
	// callee is the function that it has arrived at, if that is where it is charged.
	callee string
	// isOpen is set for an unread connection: see [Caller.DecideUnread].
	isOpen func() bool
	// unstoppable says that it goes on whatever is decided.
	unstoppable bool
}

// charge completes d with the limiter's verdict, and counts, records and logs it.
func (g *Guard) charge(d *Decision, charge *limiter.Charge, r request) {
	if g.refuseBlocked(d, r) {
		return
	}
	v, place := g.judge(charge, &r)
	d.Outcome, d.Overflow, d.Place = Allowed, v.Overflow, place
	d.TraceRequests, d.TraceReset = v.Demand[limiter.Local], v.Reset
	if !v.Allowed {
		d.Outcome = Refused
		if r.from.Policy.Observe || r.unstoppable {
			d.Outcome = WouldRefuse
		}
		d.Budget, d.Limit, d.RetryAfter = v.Spent, charge.Limit(v.Spent), v.RetryAfter
	}
	f := r.from.function
	f.count(d, charge, &v)
	if r.value != nil {
		r.value.count(d, charge, &v)
	}
	if d.Trace.IsZero() && isSampled(v.Demand[Global]) {
		g.sightings.explainUntraced(r.from.party, r.fields)
	}
	if v.Spent == Concurrent || halfSpent(charge, &v, Global) || halfSpent(charge, &v, Total) {
		f.paths.Add(r.url, !v.Allowed, time.Now())
	}
	if v.Overflow {
		g.countLimit(f, r.from.source.Cgroup, limitMaxTraces)
	}
	if !d.Trace.IsZero() {
		g.recordCall(r, d, &v)
	}
	if v.First {
		g.logRefusal(r, *d)
	}
}

func halfSpent(charge *limiter.Charge, v *limiter.Verdict, b Budget) bool {
	return v.Spent == b || v.Demand[b] > 0 && charge.Exceeds(b, 2*v.Demand[b])
}
