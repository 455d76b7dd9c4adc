package view

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"time"

	"egress-guard/userspace/admin"
)

// A Sample is what the agent said at one moment.
type Sample struct {
	Time   time.Time
	Status *admin.Status
	Traces []admin.Trace
}

// A Top is one frame of the top command. Its JSON is what --json prints.
type Top struct {
	Time      time.Time     `json:"time"`
	Functions []TopFunction `json:"functions"`
	Traces    []admin.Trace `json:"traces"`

	status *admin.Status
}

// A TopFunction is one row of a Top. Its refusals include the observed ones.
type TopFunction struct {
	Function          string  `json:"function"`
	State             string  `json:"state"`
	RequestsPerSecond float64 `json:"requestsPerSecond"`
	RefusalsPerSecond float64 `json:"refusalsPerSecond"`
	Requests          uint64  `json:"requests"`
	Refusals          uint64  `json:"refusals"`
	// Fullest is the budget that its latest window came closest to spending.
	Fullest *admin.Budget `json:"fullestBudget,omitempty"`
}

// NewTop compares two samples. The functions being refused come first, and then
// the busiest.
func NewTop(before, now Sample) Top {
	earlier := map[string]TopFunction{}
	// A new agent counts from zero.
	if before.Status.Started.Equal(now.Status.Started) {
		for _, f := range before.Status.Functions {
			earlier[f.Name] = topFunction(f)
		}
	}
	rate := func(from, to uint64) float64 {
		if to < from { // The function went, and came back.
			from = 0
		}
		return float64(to-from) / now.Time.Sub(before.Time).Seconds()
	}

	top := Top{Time: now.Time, Functions: []TopFunction{}, Traces: now.Traces, status: now.Status}
	for _, f := range now.Status.Functions {
		row := topFunction(f)
		row.RequestsPerSecond = rate(earlier[f.Name].Requests, row.Requests)
		row.RefusalsPerSecond = rate(earlier[f.Name].Refusals, row.Refusals)
		top.Functions = append(top.Functions, row)
	}
	slices.SortStableFunc(top.Functions, func(a, b TopFunction) int {
		return cmp.Or(
			cmp.Compare(b.RefusalsPerSecond, a.RefusalsPerSecond), cmp.Compare(b.RequestsPerSecond, a.RequestsPerSecond),
			cmp.Compare(b.Refusals, a.Refusals), cmp.Compare(b.Requests, a.Requests))
	})
	return top
}

func topFunction(f admin.Function) TopFunction {
	row := TopFunction{Function: f.Name, State: state(f), Refusals: f.Stats.Refused + f.Stats.WouldRefuse}
	row.Requests = row.Refusals + f.Stats.Allowed + f.Stats.Unmatched
	for _, b := range f.Stats.Budgets {
		if b.Limit >= 0 && (row.Fullest == nil || used(&b) > used(row.Fullest)) {
			row.Fullest = &b
		}
	}
	return row
}

func used(b *admin.Budget) float64 { return float64(b.Latest) / float64(max(b.Limit, 1)) }

// Write shows the frame in at most height lines, or whole if height is 0.
func (t Top) Write(w io.Writer, height int) error {
	const otherLines = 6 // the headline, two headers, two gaps and "n more"
	functions, traces := t.Functions, t.Traces
	if height > 0 {
		room := max(height-otherLines, 2)
		traces = traces[:min(len(traces), max(room/2, room-len(functions)))]
		functions = functions[:min(len(functions), room-max(len(traces), 1))]
	}

	var p page
	p.row(headline(t.status, t.Time))
	p.row()
	p.row("FUNCTION", "STATE", "REQ/S", "REFUSED/S", "REQUESTS", "REFUSED", "BUDGET USED")
	for _, f := range functions {
		budget := "-"
		if b := f.Fullest; b != nil {
			budget = fmt.Sprintf("%d/%d %s", b.Latest, b.Limit, b.Budget)
		}
		p.row(f.Function, f.State, fmt.Sprintf("%.1f", f.RequestsPerSecond), fmt.Sprintf("%.1f", f.RefusalsPerSecond), f.Requests, f.Refusals, budget)
	}
	if more := len(t.Functions) - len(functions); more > 0 {
		p.line("and %d more", more)
	}

	p.row()
	if len(traces) == 0 {
		p.row("No recent trace has come near its budget.")
	} else {
		p.row("TRACE", "USED", "CHAIN")
	}
	for _, r := range traces {
		p.row(r.Trace, fmt.Sprintf("%d/%s", r.Requests, limitText(r.Limit)), r.Summary)
	}
	return p.writeTo(w)
}
