package store

import "github.com/prometheus/client_golang/prometheus"

var upDesc = prometheus.NewDesc("egress_guard_store_up",
	"1 while counts are shared through the store, 0 while this node counts alone.", nil, nil)

type metrics struct {
	charges                   *prometheus.CounterVec
	byStore, byCache, byTable prometheus.Counter
	errors                    prometheus.Counter
	latency                   prometheus.Histogram
}

func newMetrics() metrics {
	charges := prometheus.NewCounterVec(prometheus.CounterOpts{
		Name: "egress_guard_store_charges_total",
		Help: "Charges, by what decided them: the store, the cache of its refusals, or this node's table alone.",
	}, []string{"source"})
	return metrics{
		charges: charges,
		byStore: charges.WithLabelValues("store"),
		byCache: charges.WithLabelValues("cache"),
		byTable: charges.WithLabelValues("table"),
		errors: prometheus.NewCounter(prometheus.CounterOpts{
			Name: "egress_guard_store_errors_total",
			Help: "Charges and probes that failed or missed their deadline while the store counted as up.",
		}),
		latency: prometheus.NewHistogram(prometheus.HistogramOpts{
			Name:    "egress_guard_store_charge_duration_seconds",
			Help:    "Time that a request waited for the store's decision.",
			Buckets: prometheus.ExponentialBuckets(0.000125, 2, 12),
		}),
	}
}

// Describe implements prometheus.Collector.
func (s *Store) Describe(ch chan<- *prometheus.Desc) { prometheus.DescribeByCollect(s, ch) }

// Collect implements prometheus.Collector.
func (s *Store) Collect(ch chan<- prometheus.Metric) {
	var up float64
	if s.Status().Up {
		up = 1
	}
	ch <- prometheus.MustNewConstMetric(upDesc, prometheus.GaugeValue, up)
	s.metrics.charges.Collect(ch)
	s.metrics.errors.Collect(ch)
	s.metrics.latency.Collect(ch)
}
