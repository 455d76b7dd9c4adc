package decide

import (
	"time"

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

// A refusal is what a log line says, as it stood when the request was refused.
// It has the rule and the host, not the path, which may hold secrets.
type refusal struct {
	Decision
	host, rule, cgroup string
	callee             string              // where it was refused, if that was on arrival
	chain              *callgraph.Snapshot // nil if the trace is not followed
	linesDropped       uint64              // of the function, since its last line
}

// logRefusal leaves the line to the backlog, so the request does not wait for it.
func (g *Guard) logRefusal(call request, d Decision) {
	f, cgroup := call.from.function, call.from.source.Cgroup
	if !f.refusalLog.Allow() {
		f.unlogged.Add(1)
		return
	}
	r := &refusal{
		Decision: d, host: callgraph.Host(call.url), cgroup: cgroup, callee: call.callee,
		chain: g.chains.Snapshot(d.Trace), linesDropped: f.unlogged.Swap(0),
	}
	if call.rule != nil { // a block needs none
		r.rule = call.rule.Matches
	}
	if !g.backlog.add(r) {
		f.unlogged.Add(r.linesDropped + 1)
	}
	if onRefusal := g.options.OnRefusal; onRefusal != nil && d.Budget != Blocked {
		onRefusal(cgroup, d)
	}
}

// Flush returns once the refusals so far are in the log. Call it before the
// process exits, when no more requests are being decided.
func (g *Guard) Flush() { g.backlog.flush() }

func (g *Guard) writeRefusal(r *refusal) {
	attrs := []any{"function", r.Function, "budget", r.Budget.String(), "limit", r.Limit}
	if !r.Trace.IsZero() {
		attrs = append(attrs, "trace_id", r.Trace.String())
	}
	attrs = append(attrs, r.chainAttrs()...)
	if r.Inherited {
		attrs = append(attrs, "inherited", true)
	}
	if r.MadeUp {
		attrs = append(attrs, "made_up", true)
	}
	if r.RetryAfter > 0 {
		attrs = append(attrs, "retry_after_ms", r.RetryAfterMillis())
	}
	attrs = append(attrs, "host", r.host, "rule", r.rule, "cgroup", r.cgroup)
	if r.callee != "" {
		attrs = append(attrs, "arrived_at", r.callee)
	}
	if r.linesDropped > 0 {
		attrs = append(attrs, "lines_dropped", r.linesDropped)
	}
	message := "request refused"
	if r.Outcome == WouldRefuse {
		message = "request would be refused"
	}
	g.options.Logger.Warn(message, attrs...)
}

func (r *refusal) chainAttrs() []any {
	if r.chain == nil {
		return nil
	}
	report := r.chain.Report()
	// A trace that made one call from each function did not spend the budget of
	// a whole function, and its chain would only point away from what did.
	if perTrace := r.Budget == Local || r.Budget == Lifetime; !perTrace && report.Shape == callgraph.Line {
		return nil
	}
	attrs := []any{"chain", report.Summary, "shape", report.Shape}
	if report.Inferred {
		attrs = append(attrs, "inferred", true)
	}
	return attrs
}

// CountLimit reports that the function ran into one of the limits in
// docs/limits.md. name becomes a label, so it must be a constant.
func (c *Caller) CountLimit(name string) {
	c.guard.countLimit(c.binding.Load().function, c.cgroup, name)
}

func (g *Guard) countLimit(f *function, cgroup, name string) {
	if hits, due := f.hitLimit(name, time.Now()); due {
		g.options.Logger.Warn("function hit a limit: see docs/limits.md",
			"function", f.name, "limit", name, "hits", hits, "cgroup", cgroup)
	}
}
