package agent

import (
	"cmp"
	"math"

	"github.com/prometheus/client_golang/prometheus"

	"egress-guard/userspace/decide"
)

var (
	buildInfoDesc = prometheus.NewDesc("egress_guard_build_info",
		"Always 1; the label is the release.", []string{"version"}, nil)
	policiesDesc = prometheus.NewDesc("egress_guard_policies",
		"Policies in force.", nil, nil)
	policyErrorsDesc = prometheus.NewDesc("egress_guard_policy_errors",
		"Faults in the policy directory. A broken file's last good version stays in force.", nil, nil)
	unguardedDesc = prometheus.NewDesc("egress_guard_function_unguarded",
		"1 if some of the function's new connections cannot be guarded; status says why.", []string{"function"}, nil)
	openDesc = prometheus.NewDesc("egress_guard_open_connections",
		"Guarded connections that are open, direct or relayed.", []string{"function"}, nil)
	blockedDesc = prometheus.NewDesc("egress_guard_blocked",
		"1 while an operator's block holds for the function, or for one of its values of per.", []string{"function"}, nil)
	blockedSinceDesc = prometheus.NewDesc("egress_guard_blocked_since_seconds",
		"When the function's oldest block began, in Unix time.", []string{"function"}, nil)
	blockedUntilDesc = prometheus.NewDesc("egress_guard_blocked_until_seconds",
		"When the function's last block ends, in Unix time; +Inf if it has no end.", []string{"function"}, nil)
	stallsDesc = prometheus.NewDesc("egress_guard_stalls_total",
		"Times that the agent made no progress for --stall-timeout, so that onAgentDown applied.", nil, nil)
	droppedDesc = prometheus.NewDesc("egress_guard_log_lines_dropped_total",
		"Log lines that were dropped, because stderr took them too slowly or not at all.", nil, nil)
	kernelDesc = prometheus.NewDesc("egress_guard_kernel_decisions_total",
		"What the kernel did with traffic that no agent saw.", []string{"function", "decision"}, nil)
)

// register exports the parts until they are closed.
func (a *agent) register() {
	a.metrics.export(a.guard, a.arrivals, (*collector)(a))
	if a.store != nil {
		a.metrics.export(a.store)
	}
}

// collector is the agent as Prometheus sees it.
type collector agent

func (a *collector) Describe(descs chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{
		buildInfoDesc, policiesDesc, policyErrorsDesc, unguardedDesc, openDesc, kernelDesc, blockedDesc, blockedSinceDesc, blockedUntilDesc,
		stallsDesc, droppedDesc,
	} {
		descs <- desc
	}
}

func (a *collector) Collect(metrics chan<- prometheus.Metric) {
	gauge := func(desc *prometheus.Desc, value int, labels ...string) {
		metrics <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(value), labels...)
	}
	set := a.roster.Policies()
	gauge(buildInfoDesc, 1, a.Version)
	gauge(policiesDesc, len(set.Policies))
	gauge(policyErrorsDesc, len(set.Errors))
	metrics <- prometheus.MustNewConstMetric(stallsDesc, prometheus.CounterValue, float64(a.gate.Stalls()))
	metrics <- prometheus.MustNewConstMetric(droppedDesc, prometheus.CounterValue, float64(a.LinesDropped()))

	troubled := map[string]int{}
	for _, f := range *a.scanned.Load() {
		troubled[f.Name] = min(len(f.Problems), 1)
	}
	for _, f := range a.roster.Functions() {
		gauge(unguardedDesc, troubled[f.Name], decide.Label(f.Name))
		gauge(openDesc, a.datapath.OpenConnections(f.Name), decide.Label(f.Name))
	}

	a.collectBlocks(metrics)

	tallies, err := a.datapath.Tallies(a.roster.Names())
	if err != nil {
		a.Logger.Warn("cannot read the kernel's counts", "error", err)
	}
	for function, tally := range tallies {
		for decision, count := range map[string]uint64{
			"direct": tally.Direct, "denied": tally.Denied, "unguardable": tally.Unguardable,
			"quic_refused": tally.QUICRefused, "ring_full": tally.RingFull,
		} {
			metrics <- prometheus.MustNewConstMetric(kernelDesc, prometheus.CounterValue, float64(count), decide.Label(function), decision)
		}
	}
}

// collectBlocks reports on each function of this node, and on each that is blocked.
func (a *collector) collectBlocks(metrics chan<- prometheus.Metric) {
	gauge := func(desc *prometheus.Desc, value float64, function string) {
		metrics <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, decide.Label(function))
	}
	all := a.roster.Functions()
	since, until := map[string]float64{}, map[string]float64{}
	for _, block := range a.desk.blocks() {
		key, _ := functionOf(all, block.Subject)
		key = cmp.Or(key, block.Subject)
		begins, ends := float64(block.Since.Unix()), math.Inf(1)
		if !block.Until.IsZero() {
			ends = float64(block.Until.Unix())
		}
		since[key], until[key] = min(cmp.Or(since[key], begins), begins), max(until[key], ends)
	}
	for key := range since {
		gauge(blockedDesc, 1, key)
		gauge(blockedSinceDesc, since[key], key)
		gauge(blockedUntilDesc, until[key], key)
	}
	for _, f := range all {
		if _, blocked := since[f.Name]; !blocked {
			gauge(blockedDesc, 0, f.Name)
		}
	}
}
