package decide

import (
	"egress-guard/policy"
	"egress-guard/userspace/decide/callgraph"
	"egress-guard/userspace/limiter"
)

// Chains returns the record of the traces that were refused or nearly spent.
func (g *Guard) Chains() *callgraph.Recorder { return g.chains }

// recordCall must come before the refusal's log line, which shows the chain.
func (g *Guard) recordCall(r request, d *Decision, v *limiter.Verdict) {
	limits := r.rule.Budget
	call := callgraph.Call{
		Trace: d.Trace, Source: r.from.source, URL: r.url, Callee: r.callee, Prompt: r.prompt,
		Requests: v.Demand[Lifetime], Limit: limits.Local, Reset: v.Reset,
		// Any trace id in the log can be looked up.
		Notable: v.First,
	}
	if r.value != nil {
		call.Name = r.value.name
	}
	switch {
	case !v.Allowed:
		call.Spent, call.Limit, call.RetryAfter = d.Budget.String(), d.Limit, d.RetryAfter
		call.Observed = d.Outcome == WouldRefuse
	case limits.Local == policy.Unlimited || limits.Lifetime != policy.Unlimited && limits.Lifetime < limits.Local:
		call.Limit = limits.Lifetime
	}
	g.chains.Record(&call)
}
