package decide

import (
	"time"

	"egress-guard/policy"
	"egress-guard/userspace/decide/callgraph"
)

const (
	// A function's refusals are logged once per budget and window, but a flood
	// of spent traces has as many windows; so they are also bounded in rate.
	refusalLogBurst = 100
	refusalLogRate  = 10 // a second

	// limitLogInterval is the least time between two lines about one limit.
	limitLogInterval = time.Minute

	// limitMaxTraces is the limit that a trace hits when the table has no room.
	limitMaxTraces = "max_traces"
)

// logRefusal names the rule and the host, not the path, which may hold secrets.
func (c *Caller) logRefusal(f *function, rule *policy.Rule, url []byte, d Decision) {
	if !f.refusalLog.Allow() {
		f.unlogged.Add(1)
		return
	}
	attrs := []any{"function", d.Function, "budget", d.Budget.String(), "limit", d.Limit}
	if !d.Trace.IsZero() {
		attrs = append(attrs, "trace_id", d.Trace.String())
	}
	// A trace that made one call from each function did not spend the budget of
	// a whole function, and its chain would only point away from what did.
	perTrace := d.Budget == Local || d.Budget == Lifetime
	if report, ok := c.guard.chains.Report(d.Trace); ok && (perTrace || report.Shape != callgraph.Line) {
		attrs = append(attrs, "chain", report.Summary, "shape", report.Shape)
		if report.Inferred {
			attrs = append(attrs, "inferred", true)
		}
	}
	if d.MadeUp {
		attrs = append(attrs, "made_up", true)
	}
	if d.RetryAfter > 0 {
		attrs = append(attrs, "retry_after_ms", d.RetryAfterMillis())
	}
	attrs = append(attrs, "host", callgraph.Host(url), "rule", rule.Matches, "cgroup", c.cgroup)
	if n := f.unlogged.Swap(0); n > 0 {
		attrs = append(attrs, "lines_dropped", n)
	}
	message := "request refused"
	if d.Outcome == WouldRefuse {
		message = "request would be refused"
	}
	options := &c.guard.options
	options.Logger.Warn(message, attrs...)
	if options.OnRefusal != nil {
		options.OnRefusal(c.cgroup, d)
	}
}

// CountLimit reports that the function ran into one of the limits in
// docs/limits.md. name becomes a label, so it must be a constant.
func (c *Caller) CountLimit(name string) {
	f := c.binding.Load().function
	if hits, due := f.hitLimit(name, time.Now()); due {
		c.guard.options.Logger.Warn("function hit a limit: see docs/limits.md",
			"function", f.name, "limit", name, "hits", hits, "cgroup", c.cgroup)
	}
}
