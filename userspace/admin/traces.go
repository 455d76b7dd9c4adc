package admin

import (
	"context"
	"fmt"
	"net/http"
	"time"

	"egress-guard/userspace/wire/trace"
)

// The hottest traces are the busiest hotTraces of those active within hotFor.
const (
	hotTraces = 20
	hotFor    = 10 * time.Minute
)

// Trace is what the agent remembers of one trace. Its JSON is what 'trace --json'
// prints. Its URLs are plain ASCII, without queries.
type Trace struct {
	Trace trace.ID `json:"traceId"`
	// Summary names functions and hosts, but no paths.
	Summary string `json:"summary"`
	Shape   Shape  `json:"shape"`
	// Paths are those that a cycle goes round, unless all are the root.
	Paths []string `json:"paths,omitempty"`
	// Inferred says that names or the order of calls were used to tell who
	// answered a call, rather than its arrival or a listening socket.
	Inferred bool `json:"inferred"`

	// Requests counts those over budget too. Unlisted of them are in no step.
	Requests int64 `json:"requests"`
	Unlisted int64 `json:"unlisted,omitempty"`
	// Limit is the budget that the last call was held against; -1 if none.
	Limit int64  `json:"limit"`
	Steps []Step `json:"steps"`

	Stop     *Stop     `json:"stop,omitempty"`
	LastCall time.Time `json:"lastCall"`
	ResetsAt time.Time `json:"resetsAt,omitzero"`
}

// Shape is the pattern that most of a trace's calls make.
type Shape string

// The shapes.
const (
	Cycle  Shape = "cycle"
	FanOut Shape = "fan-out"
	Line   Shape = "line"
)

// A Step is the calls of one function to one URL.
type Step struct {
	Function string `json:"function"`
	// URL ends in "*" if it stands for several.
	URL string `json:"url"`
	// Callee is the function of this trace that answers at URL, if any does.
	Callee     string `json:"callee,omitempty"`
	Requests   int64  `json:"requests"`
	OverBudget int64  `json:"overBudget"`
}

// A Stop is the call at which a trace went over budget.
type Stop struct {
	Function string `json:"function"`
	URL      string `json:"url"`
	Budget   string `json:"budget"`
	Limit    int64  `json:"limit"`
	// Observed says that the call was forwarded all the same.
	Observed bool      `json:"observed,omitempty"`
	Time     time.Time `json:"time"`
	// RetryAt is zero for a lifetime budget.
	RetryAt time.Time `json:"retryAt,omitzero"`
}

// Traces is what 'trace' and 'top' ask.
type Traces interface {
	// Trace reports false if the agent has no record of the trace.
	Trace(trace.ID) (Trace, bool)
	// Hottest returns the n busiest traces of those active since a time.
	Hottest(n int, since time.Time) []Trace
}

// Trace returns what the agent remembers of a trace.
func (c Client) Trace(ctx context.Context, id trace.ID) (*Trace, error) {
	var report Trace
	return &report, c.get(ctx, "/traces/"+id.String(), &report)
}

// Hottest returns the recent traces with the most requests, of those that were
// refused or nearly spent.
func (c Client) Hottest(ctx context.Context) (reports []Trace, err error) {
	err = c.get(ctx, "/traces", &reports)
	return reports, err
}

func handleTraces(mux *http.ServeMux, traces Traces) {
	mux.HandleFunc("GET /traces", func(w http.ResponseWriter, _ *http.Request) {
		reply(w, traces.Hottest(hotTraces, time.Now().Add(-hotFor)))
	})
	mux.HandleFunc("GET /traces/{id}", func(w http.ResponseWriter, r *http.Request) {
		id, err := trace.ParseID(r.PathValue("id"))
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
		} else if report, ok := traces.Trace(id); ok {
			reply(w, report)
		} else {
			http.Error(w, fmt.Sprintf("this agent has no record of trace %s: it keeps those that have used half their budget "+
				"or whose refusal it logged, until it restarts; ask on the node that logged the refusal, or see 'egress-guard top'", id), http.StatusNotFound)
		}
	})
}
