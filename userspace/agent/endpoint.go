package agent

import (
	"fmt"
	"net"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	dto "github.com/prometheus/client_model/go"

	"egress-guard/userspace/admin"
	"egress-guard/userspace/agent/upgrade"
	"egress-guard/userspace/linux/netns"
)

// endpoint is the metrics address. It answers probes for as long as the process
// lives, unless a successor takes its listener over.
type endpoint struct {
	listener  *net.TCPListener
	namespace uint64 // the inode of the listener's network namespace
	inherited bool
	server    *admin.Server

	registry *prometheus.Registry
	parts    []prometheus.Collector
	scraping sync.RWMutex // each scrape holds it for reading
}

// listenForMetrics takes the predecessor's listener if that is the one wanted,
// so that the address is never refused. The predecessor answers on it until announce.
func (a *agent) listenForMetrics(previous *upgrade.Predecessor) error {
	own, err := netns.Own()
	if err != nil {
		return err
	}
	a.metrics.namespace = own.Inode()
	if previous != nil {
		defer previous.Metrics.Close()
		if !a.MetricsAddrSet {
			a.MetricsAddr = previous.MetricsAddr
		}
		a.metrics.inherited = previous.Namespace == a.metrics.namespace && previous.MetricsAddr == a.MetricsAddr
	}
	var listener net.Listener
	if a.metrics.inherited {
		listener, err = net.FileListener(previous.Metrics)
	} else {
		listener, err = net.Listen("tcp", a.MetricsAddr)
	}
	if err != nil {
		return fmt.Errorf("%w; choose another --metrics-addr", err)
	}
	a.metrics.listener, a.metrics.registry = listener.(*net.TCPListener), prometheus.NewRegistry()
	a.metrics.registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	if !a.metrics.inherited {
		a.serveMetrics()
	}
	return nil
}

func (a *agent) serveMetrics() {
	a.metrics.server = admin.ServeMetrics(a.metrics.listener, &a.metrics, a.healthy, a.ready)
}

func (e *endpoint) close() {
	e.server.Close()
	if e.listener != nil {
		_ = e.listener.Close()
	}
}

// export adds the metrics of parts, until withdraw.
func (e *endpoint) export(parts ...prometheus.Collector) {
	e.registry.MustRegister(parts...)
	e.parts = append(e.parts, parts...)
}

// withdraw returns once no scrape reads the parts, or ever will.
func (e *endpoint) withdraw() {
	e.scraping.Lock()
	defer e.scraping.Unlock()
	for _, part := range e.parts {
		e.registry.Unregister(part)
	}
}

// Gather implements [prometheus.Gatherer].
func (e *endpoint) Gather() ([]*dto.MetricFamily, error) {
	e.scraping.RLock()
	defer e.scraping.RUnlock()
	return e.registry.Gather()
}
