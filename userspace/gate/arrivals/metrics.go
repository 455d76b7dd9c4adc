package arrivals

import (
	"maps"
	"slices"

	"github.com/prometheus/client_golang/prometheus"

	"egress-guard/userspace/decide"
)

var (
	requestsDesc = prometheus.NewDesc("egress_guard_inbound_requests_total",
		"Inbound requests read for traces: received.", []string{"function"}, nil)
	tracesDesc = prometheus.NewDesc("egress_guard_inbound_traces",
		"Trace ids that the function received and that are remembered.", []string{"function"}, nil)
	fallbackDesc = prometheus.NewDesc("egress_guard_inbound_fallback",
		"1 while traces: received falls back to any for this reason.", []string{"function", "reason"}, nil)
)

// Describe implements [prometheus.Collector].
func (o *Observer) Describe(descs chan<- *prometheus.Desc) {
	descs <- requestsDesc
	descs <- tracesDesc
	descs <- fallbackDesc
}

// Collect implements [prometheus.Collector].
func (o *Observer) Collect(metrics chan<- prometheus.Metric) {
	o.mu.RLock()
	functions := slices.Collect(maps.Values(o.functions))
	o.mu.RUnlock()

	for _, f := range functions {
		f.mu.Lock()
		reasons := f.fallback(f.drain())
		requests, ids := f.ledger.requests, f.ledger.ids.len()
		f.mu.Unlock()

		name := decide.Label(f.name)
		metrics <- prometheus.MustNewConstMetric(requestsDesc, prometheus.CounterValue, float64(requests), name)
		metrics <- prometheus.MustNewConstMetric(tracesDesc, prometheus.GaugeValue, float64(ids), name)
		for why := range explanations {
			value := 0.0
			if slices.Contains(reasons, why) {
				value = 1
			}
			metrics <- prometheus.MustNewConstMetric(fallbackDesc, prometheus.GaugeValue, value, name, string(why))
		}
	}
}
