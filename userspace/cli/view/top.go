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
	Blocks    []admin.Block `json:"blocks,omitempty"`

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
	// Paths are what it calls, if its global or total budget is spent.
	Paths  []admin.Path `json:"paths,omitempty"`
	Unread []TopHost    `json:"unreadHosts,omitempty"`
}

// A TopHost is a host that a function sends to on unread connections.
type TopHost struct {
	admin.UnreadHost
	BytesPerSecond float64 `json:"bytesPerSecond"`
}

// NewTop compares two samples. The functions being refused come first, and then
// the busiest.
func NewTop(before, now Sample) Top {
	earlier := map[string]TopFunction{}
	// A new agent counts from zero.
	if before.Status.Started.Equal(now.Status.Started) {
		for _, f := range WithValues(before.Status.Functions) {
			earlier[f.Name] = topFunction(f)
		}
	}
	rate := func(from, to uint64) float64 {
		if to < from { // The function went, and came back.
			from = 0
		}
		return float64(to-from) / now.Time.Sub(before.Time).Seconds()
	}

	top := Top{Time: now.Time, Functions: []TopFunction{}, Traces: now.Traces, Blocks: now.Status.Blocks, status: now.Status}
	for _, f := range WithValues(now.Status.Functions) {
		row := topFunction(f)
		row.RequestsPerSecond = rate(earlier[f.Name].Requests, row.Requests)
		row.RefusalsPerSecond = rate(earlier[f.Name].Refusals, row.Refusals)
		for i := range row.Unread {
			host, sent := &row.Unread[i], int64(0)
			for _, was := range earlier[f.Name].Unread {
				if was.Host == host.Host {
					sent = was.SentBytes
				}
			}
			host.BytesPerSecond = rate(uint64(sent), uint64(host.SentBytes))
		}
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
		if b.Refusals > 0 && (b.Budget == "global" || b.Budget == "total") {
			row.Paths = f.Stats.Paths
		}
	}
	for _, host := range f.Stats.Unread {
		row.Unread = append(row.Unread, TopHost{UnreadHost: host})
	}
	return row
}

func used(b *admin.Budget) float64 { return float64(b.Latest) / float64(max(b.Limit, 1)) }

// Write shows the frame in at most height lines, or whole if height is 0.
func (t Top) Write(w io.Writer, height int) error {
	const otherLines = 6 // the headline, two headers, two gaps and "n more"
	functions, traces := t.Functions, t.Traces
	extras := []table{blockTable(t.Blocks, t.Time), t.paths(), t.unreadHosts()}
	if height > 0 {
		room := height - otherLines
		for i := range extras {
			room -= extras[i].fit(min((height-otherLines)/3, room-2))
		}
		room = max(room, 2)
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

	for _, extra := range extras {
		p.table(extra)
	}

	p.row()
	if len(traces) == 0 {
		p.row("No recent trace has come near its budget.")
	} else {
		p.traces(traces)
	}
	return p.writeTo(w)
}

// paths lists the busiest few paths of each function that has spent a budget.
func (t Top) paths() table {
	const shown = 4
	paths := table{header: []any{"FUNCTION", "CALLS", "OVER BUDGET", "URL"}}
	for _, f := range t.Functions {
		for _, path := range f.Paths[:min(shown, len(f.Paths))] {
			paths.rows = append(paths.rows, []any{f.Function, path.Requests, path.OverBudget, path.URL})
		}
	}
	return paths
}

// unreadHosts lists the hosts of all functions, the busiest first.
func (t Top) unreadHosts() table {
	type use struct {
		function string
		TopHost
	}
	var uses []use
	for _, f := range t.Functions {
		for _, host := range f.Unread {
			uses = append(uses, use{f.Function, host})
		}
	}
	slices.SortStableFunc(uses, func(a, b use) int {
		return cmp.Or(cmp.Compare(b.BytesPerSecond, a.BytesPerSecond), cmp.Compare(b.SentBytes, a.SentBytes))
	})
	hosts := table{header: []any{"FUNCTION", "UNREAD HOST", "SENT/S", "SENT"}}
	for _, u := range uses {
		hosts.rows = append(hosts.rows, []any{u.function, u.Host, sizeText(u.BytesPerSecond), sizeText(float64(u.SentBytes))})
	}
	return hosts
}

// A table is shown, after a gap, only if it has rows.
type table struct {
	header []any
	rows   [][]any
}

// fit drops rows until the table takes at most so many lines, and returns how many it takes.
func (t *table) fit(lines int) int {
	const gapAndHeader = 2
	t.rows = t.rows[:max(min(len(t.rows), lines-gapAndHeader), 0)]
	if len(t.rows) == 0 {
		return 0
	}
	return len(t.rows) + gapAndHeader
}

func (p *page) table(t table) {
	if len(t.rows) > 0 {
		p.row()
		p.row(t.header...)
	}
	for _, row := range t.rows {
		p.row(row...)
	}
}
