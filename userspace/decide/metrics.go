package decide

import (
	"strconv"
	"unicode/utf8"

	"github.com/prometheus/client_golang/prometheus"

	"egress-guard/userspace/linux/turns"
)

func desc(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("egress_guard_"+name, help, labels, nil)
}

var (
	requestsDesc    = desc("requests_total", "Requests, by what was decided.", "function", "decision")
	refusalsDesc    = desc("over_budget_total", "Requests that were refused, or would have been, by the budget that was spent.", "function", "budget")
	madeUpDesc      = desc("made_up_traces_total", "Requests charged as untraced because their trace never reached the function.", "function")
	connectionsDesc = desc("connections_total", "Guarded connections, by protocol.", "function", "protocol")
	limitsDesc      = desc("limit_hits_total", "Times that a function ran into one of the agent's own limits.", "function", "limit")
	usageDesc       = desc("budget_used_ratio", "Requests in each ended window, those over budget included, divided by the limit.", "function", "budget")
	peakDesc        = desc("budget_peak_requests", "The most requests that one window has seen, those over budget included.", "function", "budget")
	entriesDesc     = desc("table_entries", "Traces in the table, expired ones included until they are swept.")
	capacityDesc    = desc("table_capacity", "The most traces that the table holds. One function may take three quarters.")
)

// Describe implements prometheus.Collector.
func (g *Guard) Describe(ch chan<- *prometheus.Desc) {
	for _, d := range []*prometheus.Desc{
		requestsDesc, refusalsDesc, madeUpDesc, connectionsDesc, limitsDesc, usageDesc, peakDesc, entriesDesc, capacityDesc,
	} {
		ch <- d
	}
}

// Collect implements prometheus.Collector.
func (g *Guard) Collect(ch chan<- prometheus.Metric) {
	ch <- prometheus.MustNewConstMetric(entriesDesc, prometheus.GaugeValue, float64(g.options.Limiter.Len()))
	ch <- prometheus.MustNewConstMetric(capacityDesc, prometheus.GaugeValue, float64(g.options.Limiter.Cap()))
	for _, f := range g.list() {
		turns.Breathe()
		f.collect(ch)
	}
}

// Label returns a function's name as a label value. A name may come from a
// cgroup's path, and a label that is not UTF-8 would fail the whole scrape.
func Label(function string) string {
	if utf8.ValidString(function) {
		return function
	}
	return strconv.Quote(function)
}

func (f *function) collect(ch chan<- prometheus.Metric) {
	name := Label(f.name)
	counter := func(d *prometheus.Desc, n uint64, labels ...string) {
		ch <- prometheus.MustNewConstMetric(d, prometheus.CounterValue, float64(n), labels...)
	}
	// Series that alerts watch start at 0, or rate() would miss their first rise.
	for o := range f.requests {
		counter(requestsDesc, f.requests[o].Load(), name, Outcome(o).String())
	}
	for p := range f.connections {
		counter(connectionsDesc, f.connections[p].Load(), name, Protocol(p).String())
	}
	if n := f.madeUp.Load(); n > 0 {
		counter(madeUpDesc, n, name)
	}
	hits := f.limitCounts()
	if f.splits.Load() && hits[limitValues] == 0 {
		hits[limitValues] = 0 // so that no value of a user's can add a series
	}
	for limit, n := range hits {
		counter(limitsDesc, n, name, limit)
	}
	counter(refusalsDesc, f.blocked.Load(), name, Blocked.String())
	for b := Local; b <= Concurrent; b++ {
		u := &f.budgets[b]
		counter(refusalsDesc, u.refusals.Load(), name, b.String())
		if peak := u.peak.Load(); peak > 0 {
			ch <- prometheus.MustNewConstMetric(peakDesc, prometheus.GaugeValue, float64(peak), name, b.String())
		}
		if count, sum, buckets := u.cumulative(); count > 0 || b < Lifetime && u.limit.Load() > 0 {
			ch <- prometheus.MustNewConstHistogram(usageDesc, count, sum, buckets, name, b.String())
		}
	}
}

func (u *usage) cumulative() (count uint64, sum float64, buckets map[float64]uint64) {
	u.mu.Lock()
	h := u.windows
	u.mu.Unlock()
	buckets = make(map[float64]uint64, len(usageBounds))
	for i, bound := range usageBounds {
		count += h.buckets[i]
		buckets[bound] = count
	}
	return count + h.buckets[len(usageBounds)], h.sum, buckets
}
