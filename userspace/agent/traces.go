package agent

import (
	"time"

	"egress-guard/userspace/admin"
	"egress-guard/userspace/decide/callgraph"
	"egress-guard/userspace/wire/trace"
)

// Trace implements [admin.Traces].
func (a *agent) Trace(id trace.ID) (admin.Trace, bool) {
	report, found := a.guard.Chains().Report(id)
	return describeTrace(report), found
}

// Hottest implements [admin.Traces].
func (a *agent) Hottest(n int, since time.Time) []admin.Trace {
	traces := []admin.Trace{}
	for _, report := range a.guard.Chains().Hottest(n, since) {
		traces = append(traces, describeTrace(report))
	}
	return traces
}

func describeTrace(r callgraph.Report) admin.Trace {
	described := admin.Trace{
		Trace: r.Trace, Summary: r.Summary, Shape: admin.Shape(r.Shape), Paths: r.Paths, Inferred: r.Inferred,
		Requests: r.Requests, Unlisted: r.Unlisted, Limit: r.Limit,
		Stop: (*admin.Stop)(r.Stop), LastCall: r.LastCall, ResetsAt: r.ResetsAt,
	}
	for _, step := range r.Steps {
		described.Steps = append(described.Steps, admin.Step(step))
	}
	return described
}
