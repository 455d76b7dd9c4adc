package arrivals

import (
	"slices"

	"github.com/prometheus/client_golang/prometheus"

	"egress-guard/userspace/decide"
)

var (
	requestsDesc = prometheus.NewDesc("egress_guard_inbound_requests_total",
		"Inbound requests that have been read.", []string{"function"}, nil)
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
	type counts struct {
		name     string
		requests uint64
		keepsIDs bool
		ids      int
		reasons  []reason
	}
	o.mu.Lock()
	now, all := o.drain(), make([]counts, 0, len(o.functions))
	for _, f := range o.functions {
		all = append(all, counts{f.name, f.ledger.requests, f.ledger.keepsIDs, f.ledger.ids.len(), f.fallback(now)})
	}
	o.mu.Unlock()

	for _, f := range all {
		name := decide.Label(f.name)
		metrics <- prometheus.MustNewConstMetric(requestsDesc, prometheus.CounterValue, float64(f.requests), name)
		if !f.keepsIDs {
			continue
		}
		metrics <- prometheus.MustNewConstMetric(tracesDesc, prometheus.GaugeValue, float64(f.ids), name)
		for why := range explanations {
			value := 0.0
			if slices.Contains(f.reasons, why) {
				value = 1
			}
			metrics <- prometheus.MustNewConstMetric(fallbackDesc, prometheus.GaugeValue, value, name, string(why))
		}
	}
}
