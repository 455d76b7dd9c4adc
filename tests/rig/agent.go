package rig

import (
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"time"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	"golang.org/x/sys/unix"
)

// MetricsAddr is where an agent serves its metrics, inside its node.
const MetricsAddr = "127.0.0.1:9464"

// AgentCgroup is the cgroup of a node in which its agents run.
const AgentCgroup = "/egress-guard"

// Agent is a process of "egress-guard run".
type Agent struct {
	*Process
	node  *Node
	flags []string
}

// Start runs an agent with further flags, and waits until it is ready.
func (n *Node) Start(flags ...string) *Agent {
	n.t.Helper()
	agent := n.Launch(flags...)
	agent.AwaitReady()
	return agent
}

// Launch runs an agent with further flags, and does not wait for it.
func (n *Node) Launch(flags ...string) *Agent {
	n.t.Helper()
	agent := n.LaunchCommand(n.Command(append([]string{"run"}, flags...)...))
	agent.flags = flags
	return agent
}

// LaunchCommand is Launch for a command that the test has adjusted.
func (n *Node) LaunchCommand(cmd *exec.Cmd) *Agent {
	n.t.Helper()
	agent := &Agent{Process: spawn(n.t, cmd, n.Host, n.MakeCgroup(AgentCgroup)), node: n}
	n.t.Cleanup(func() {
		const keep = 8 << 10
		logs := agent.Logs()
		if strings.Contains(logs, "\ngoroutine ") {
			n.t.Errorf("the agent panicked:\n%s", logs[:min(len(logs), keep)])
		}
		// An agent built with -race goes on after a report, and one that is killed
		// has no exit code to show it.
		if _, report, found := strings.Cut(logs, "WARNING: DATA RACE"); found {
			n.t.Errorf("the agent has a data race:%s", report[:min(len(report), keep)])
		}
	})
	return agent
}

// AwaitReady waits until /readyz answers 200.
func (a *Agent) AwaitReady() {
	a.t.Helper()
	Eventually(a.t, "the agent is ready", func() bool {
		a.t.Helper()
		if !a.Running() {
			a.t.Fatalf("the agent ended before it was ready: %v", a.cmd.ProcessState)
		}
		reply, err := a.Fetch("/readyz")
		return err == nil && reply.Status == http.StatusOK
	})
}

// Stop sends SIGTERM, and waits for the agent to exit with 0.
func (a *Agent) Stop() {
	a.t.Helper()
	a.Signal(syscall.SIGTERM)
	a.Success()
}

// Upgrade starts a successor with the same flags, and returns it once this
// agent has left by itself.
func (a *Agent) Upgrade() *Agent {
	a.t.Helper()
	next := a.node.Launch(a.flags...)
	Eventually(a.t, "one of two agents leaves", func() bool { return !a.Running() || !next.Running() })
	next.AwaitReady()
	a.Success()
	return next
}

// Logs returns what the agent has logged so far.
func (a *Agent) Logs() string { return a.Stderr() }

// Fetch gets a path from the metrics address.
func (a *Agent) Fetch(path string) (Reply, error) {
	transport := &http.Transport{DialContext: a.node.DialContext, DisableKeepAlives: true, DisableCompression: true}
	return Fetch(&http.Client{Transport: transport, Timeout: Patience}, "http://"+MetricsAddr+path, Untraced)
}

// Metrics is one scrape, by the metric's name.
type Metrics map[string]*dto.MetricFamily

// Metrics scrapes the agent.
func (a *Agent) Metrics() Metrics {
	a.t.Helper()
	reply, err := a.Fetch("/metrics")
	Check(a.t, err)
	if reply.Status != http.StatusOK {
		a.t.Fatalf("/metrics: %d %s", reply.Status, reply.Body)
	}
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(strings.NewReader(reply.Body))
	Check(a.t, err)
	return families
}

// Sum adds up the series of a counter or gauge that have every one of labels,
// each written as name=value.
func (m Metrics) Sum(name string, labels ...string) int {
	var sum float64
	for _, series := range m[name].GetMetric() {
		matched := 0
		for _, label := range series.GetLabel() {
			if slices.Contains(labels, label.GetName()+"="+label.GetValue()) {
				matched++
			}
		}
		if matched == len(labels) {
			sum += series.GetCounter().GetValue() + series.GetGauge().GetValue()
		}
	}
	return int(sum)
}

// Series returns how many series the scrape has.
func (m Metrics) Series() (count int) {
	for _, family := range m {
		count += len(family.GetMetric())
	}
	return count
}

// Metric scrapes the agent for one [Metrics.Sum].
func (a *Agent) Metric(name string, labels ...string) int {
	a.t.Helper()
	return a.Metrics().Sum(name, labels...)
}

// AwaitMetric waits until Metric returns want.
func (a *Agent) AwaitMetric(want int, name string, labels ...string) {
	a.t.Helper()
	Await(a.t, fmt.Sprint(name, labels), func() int { return a.Metric(name, labels...) }, want)
}

// Requests returns how many of a function's requests met a decision, such as "allowed".
func (a *Agent) Requests(function, decision string) int {
	a.t.Helper()
	return a.Metric("egress_guard_requests_total", "function="+function, "decision="+decision)
}

// OpenConnections returns how many connections the agent reports as open.
func (a *Agent) OpenConnections() int {
	a.t.Helper()
	return a.Metric("egress_guard_open_connections")
}

// Descriptors returns how many descriptors the process has open.
func (p *Process) Descriptors() int {
	p.t.Helper()
	entries, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", p.PID))
	Check(p.t, err)
	return len(entries)
}

// SettledDescriptors is Descriptors without those that are open for a moment
// only, such as that of a scrape which has just been answered.
func (p *Process) SettledDescriptors() int {
	p.t.Helper()
	least := p.Descriptors()
	for range 5 {
		time.Sleep(Scale(10*time.Millisecond, 100*time.Millisecond))
		least = min(least, p.Descriptors())
	}
	return least
}

// Freeze stops every thread of the node's agents, as a stalled machine would.
func (a *Agent) Freeze() {
	a.t.Helper()
	dir := string(a.node.MakeCgroup(AgentCgroup))
	Check(a.t, os.WriteFile(dir+"/cgroup.freeze", []byte("1"), 0))
	Eventually(a.t, "the agent is frozen", func() bool {
		events, err := os.ReadFile(dir + "/cgroup.events")
		return err == nil && strings.Contains(string(events), "frozen 1")
	})
}

// Thaw ends a Freeze.
func (a *Agent) Thaw() {
	a.t.Helper()
	Check(a.t, os.WriteFile(string(a.node.MakeCgroup(AgentCgroup))+"/cgroup.freeze", []byte("0"), 0))
}

// Threads returns how many threads the process has.
func (p *Process) Threads() int { p.t.Helper(); return p.status("Threads") }

// Memory returns the resident size of the process, in bytes.
func (p *Process) Memory() int { p.t.Helper(); return p.status("VmRSS") << 10 }

// CapMemory lets the agent grow by room bytes from now on. The test fails if its
// resident size was ever larger, and the kernel refuses it memory a little past
// that, which ends it. Unlike a cgroup's limit this needs no memory controller,
// and leaves out the kernel's socket buffers.
func (a *Agent) CapMemory(room int) {
	a.t.Helper()
	// The kernel counts what is mapped, and Go maps ahead of what it touches.
	const untouched = 32 << 20
	mapped := uint64(a.status("VmData")<<10 + room + untouched)
	Check(a.t, unix.Prlimit(a.PID, unix.RLIMIT_DATA, &unix.Rlimit{Cur: mapped, Max: mapped}, nil))
	peak := a.status("VmHWM") << 10
	a.t.Cleanup(func() {
		if !a.Running() {
			a.t.Errorf("the agent did not survive with %d MiB to grow by", room>>20)
		} else if grown := a.status("VmHWM")<<10 - peak; grown > room {
			a.t.Errorf("the agent grew by %d MiB, and may by %d", grown>>20, room>>20)
		} else {
			a.t.Logf("the agent grew by %d MiB of %d", grown>>20, room>>20)
		}
	})
}

func (p *Process) status(field string) (value int) {
	p.t.Helper()
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.PID))
	Check(p.t, err)
	_, rest, _ := strings.Cut(string(text), "\n"+field+":")
	_, err = fmt.Sscan(rest, &value)
	Check(p.t, err)
	return value
}
