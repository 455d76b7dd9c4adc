package admin

import (
	"context"
	"fmt"
	"net/http"
	"time"

	"egress-guard/userspace/decide/callgraph"
	"egress-guard/userspace/wire/trace"
)

// The hottest traces are the busiest hotTraces of those active within hotFor.
const (
	hotTraces = 20
	hotFor    = 10 * time.Minute
)

// Trace returns what the agent remembers of a trace.
func (c Client) Trace(ctx context.Context, id trace.ID) (*callgraph.Report, error) {
	var report callgraph.Report
	return &report, c.get(ctx, "/traces/"+id.String(), &report)
}

// Hottest returns the recent traces with the most requests, of those that were
// refused or nearly spent.
func (c Client) Hottest(ctx context.Context) (reports []callgraph.Report, err error) {
	err = c.get(ctx, "/traces", &reports)
	return reports, err
}

func handleTraces(mux *http.ServeMux, chains *callgraph.Recorder) {
	mux.HandleFunc("GET /traces", func(w http.ResponseWriter, _ *http.Request) {
		reply(w, chains.Hottest(hotTraces, time.Now().Add(-hotFor)))
	})
	mux.HandleFunc("GET /traces/{id}", func(w http.ResponseWriter, r *http.Request) {
		id, err := trace.ParseID(r.PathValue("id"))
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
		} else if report, ok := chains.Report(id); ok {
			reply(w, report)
		} else {
			http.Error(w, fmt.Sprintf("this agent has no record of trace %s: it keeps those that have used half their budget "+
				"or whose refusal it logged, until it restarts; ask on the node that logged the refusal, or see 'egress-guard top'", id), http.StatusNotFound)
		}
	})
}
