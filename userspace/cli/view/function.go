package view

import (
	"fmt"
	"io"
	"slices"
	"strings"

	"egress-guard/userspace/admin"
)

// Function shows what one function calls, and the traces in which it takes part.
func Function(w io.Writer, calls FunctionCalls) error {
	var p page
	p.row("Function:", calls.Function)
	for _, b := range calls.Budgets {
		if b.Limit >= 0 && (b.Budget == "global" || b.Budget == "total") {
			p.row("Budget:", fmt.Sprintf("%s, %d of %d in its latest window", b.Budget, b.Latest, b.Limit))
		}
	}
	p.row()
	if len(calls.Paths) == 0 {
		p.row("It has not lately used half of a global or total budget, so no paths are kept.")
	} else {
		p.row("CALLS", "OVER BUDGET", "URL")
	}
	for _, path := range calls.Paths {
		p.row(path.Requests, path.OverBudget, path.URL)
	}
	if len(calls.Unread) > 0 {
		p.row()
		p.row("UNREAD HOST", "SENT")
	}
	for _, host := range calls.Unread {
		p.row(host.Host, sizeText(float64(host.SentBytes)))
	}
	if len(calls.Traces) > 0 {
		p.row()
		p.traces(calls.Traces)
	}
	return p.writeTo(w)
}

// FunctionCalls is what 'trace FUNCTION' shows. Its JSON is what --json prints.
type FunctionCalls struct {
	Function string             `json:"function"`
	Budgets  []admin.Budget     `json:"budgets,omitempty"`
	Paths    []admin.Path       `json:"paths,omitempty"`
	Unread   []admin.UnreadHost `json:"unreadHosts,omitempty"`
	Traces   []admin.Trace      `json:"traces,omitempty"`
}

// NewFunctionCalls joins a function's status to those of the traces that it is in.
func NewFunctionCalls(f admin.Function, traces []admin.Trace) FunctionCalls {
	calls := FunctionCalls{Function: f.Name, Budgets: f.Stats.Budgets, Paths: f.Stats.Paths, Unread: f.Stats.Unread}
	names := []string{f.Name}
	for _, v := range f.Stats.Values {
		names = append(names, v.Function)
	}
	for _, r := range traces {
		if slices.ContainsFunc(r.Steps, func(s admin.Step) bool { return slices.Contains(names, s.Function) || s.Callee == f.Name }) {
			calls.Traces = append(calls.Traces, r)
		}
	}
	return calls
}

func (p *page) traces(traces []admin.Trace) {
	p.row("TRACE", "USED", "CHAIN")
	for _, r := range traces {
		chain := r.Summary
		if len(r.Paths) > 0 {
			chain += ": " + cycleText(r.Paths)
		}
		p.row(r.Trace, fmt.Sprintf("%d/%s", r.Requests, limitText(r.Limit)), chain)
	}
}

// cycleText shows paths that lead back to the first.
func cycleText(paths []string) string { return strings.Join(paths, " → ") + " → " + paths[0] }

func sizeText(bytes float64) string {
	if bytes < 1024 {
		return fmt.Sprintf("%.0f B", bytes)
	}
	units := []string{"KiB", "MiB", "GiB", "TiB"}
	for bytes /= 1024; bytes >= 1024 && len(units) > 1; bytes /= 1024 {
		units = units[1:]
	}
	return fmt.Sprintf("%.1f %s", bytes, units[0])
}
