package view

import (
	"cmp"
	"fmt"
	"io"
	"time"

	"egress-guard/userspace/admin"
)

// Trace shows the calls of one trace, where it was stopped, and when it resets.
func Trace(w io.Writer, r *admin.Trace, now time.Time) error {
	var p page
	p.row("Trace:", r.Trace)
	p.row("Chain:", r.Summary)
	if len(r.Paths) > 0 {
		p.row("Paths:", cycleText(r.Paths))
	}
	p.row("Shape:", shapeText(r))
	p.row("Requests:", fmt.Sprintf("%d, the last %s ago", r.Requests, span(now.Sub(r.LastCall))))

	resets := r.ResetsAt
	if stop := r.Stop; stop == nil {
		p.row("Stopped:", "not yet; the budget is "+limitText(r.Limit))
	} else {
		label := "Stopped:"
		if stop.Observed {
			label = "Would stop:"
		}
		p.row(label, fmt.Sprintf("at %s → %s, by the %s budget of %d, %s ago",
			stop.Function, stop.URL, stop.Budget, stop.Limit, span(now.Sub(stop.Time))))
		if stop.Budget == "global" || stop.Budget == "total" {
			p.row("Note:", "the function's other calls count against that budget too; see 'egress-guard trace "+stop.Function+"'")
		}
		resets = stop.RetryAt
	}
	switch {
	case r.Stop != nil && resets.IsZero():
		p.row("Resets:", "only once the trace has been silent for the rule's ttl")
	case resets.After(now):
		p.row("Resets:", "in "+span(resets.Sub(now)+time.Second/2-1))
	case !resets.IsZero():
		p.row("Resets:", "that window ended "+span(now.Sub(resets))+" ago")
	}

	p.row()
	p.row("FUNCTION", "CALLS", "OVER BUDGET", "ANSWERED BY", "URL")
	for _, s := range r.Steps {
		p.row(s.Function, s.Requests, s.OverBudget, cmp.Or(s.Callee, "-"), s.URL)
	}
	if r.Unlisted > 0 {
		p.line("Not listed: %s, made on another node, too long ago, or to too many hosts.", Count(r.Unlisted, "call"))
	}
	return p.writeTo(w)
}

func shapeText(r *admin.Trace) string {
	text := map[admin.Shape]string{
		admin.Cycle:  "cycle: the calls come back to where they began",
		admin.FanOut: "fan-out: many calls, not seen to come back",
		admin.Line:   "line: no function calls twice",
	}[r.Shape]
	if r.Inferred {
		text += " (inferred from the URLs and the order of calls)"
	}
	return text
}
