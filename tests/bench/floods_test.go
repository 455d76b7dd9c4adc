//go:build bench

package bench

import (
	"flag"
	"fmt"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"egress-guard/tests/rig"
)

var floodSecondsFlag = flag.Int("flood-seconds", 10, "length of one flood")

const (
	neighbourInterval = 10 * time.Millisecond
	mostP99           = 20 * time.Millisecond // the target
	thirdBudget       = 20
	ample             = "local: 1000000000, global: 1000000000"
)

// A flood is what wrk does as one function.
type flood struct {
	name, function       string
	connections          int
	path, pipelined      int
	closes, tls, arrives bool
}

var floods = []flood{
	{name: "nothing"},
	{name: "requests", function: "allowed", connections: 1000},
	{name: "connections", function: "allowed", connections: 256, closes: true},
	{name: "refusals", function: "refused", connections: 256, closes: true},
	{name: "pipelined refusals", function: "refused", connections: 64, pipelined: 500},
	{name: "8 KB URLs", function: "costly", connections: 64, path: 8_000},
	{name: "60 KB URLs", function: "costly", connections: 64, path: 60_000},
	{name: "handshakes", function: "inspected", connections: 64, closes: true, tls: true},
	{name: "arrivals", function: "allowed", connections: 1000, arrives: true},
}

// TestFloods measures a neighbour's calls, and checks a third function's budget, while
// one function floods the agent. The neighbour calls a function of the same node, so
// each call also arrives. Nothing is pinned to a CPU, as on a real node.
func TestFloods(t *testing.T) {
	b := &bench{t: t, network: rig.NewNetwork(t), began: time.Now()}
	raiseDescriptorLimit(t)
	node := newFloodedNode(b)

	report := table{{"flood", "its answers/s", "neighbour's p50, ms", "p99, ms", "errors", fmt.Sprint("p99 under ", mostP99), "budget exact"}}
	for _, f := range floods {
		t.Run(f.name, func(t *testing.T) { report = append(report, node.measure(t, f)) })
	}
	report.print(os.Stdout)
}

type floodedNode struct {
	*guardedNode
	b               *bench
	clients         []*http.Client // the neighbour's, with a connection each
	origin          *rig.Host
	outsider        *rig.Function // is in no policy
	callee, healthy string        // the URLs that the neighbour and the third function call
}

func newFloodedNode(b *bench) *floodedNode {
	n := &floodedNode{guardedNode: &guardedNode{Node: b.node(), functions: map[string]*rig.Function{}}, b: b}
	n.origin, n.outsider = n.Remote(), b.node().Function("/outsider")
	inspection := n.Inspect(n.origin.IP.String())
	for name, text := range map[string]string{
		"allowed":   rig.Policy("allowed", "/fn/allowed", ample),
		"refused":   rig.Policy("refused", "/fn/refused", "local: 0, global: 0"),
		"costly":    rig.CostlyPolicy("costly", "/fn/costly", ample),
		"inspected": rig.Policy("inspected", "/fn/inspected", ample, inspection.Line),
		"neighbour": rig.Policy("neighbour", "/fn/neighbour", ample),
		"callee":    rig.Policy("callee", "/fn/callee", ample),
		"third":     rig.Policy("third", "/fn/third", fmt.Sprintf("local: %d, global: 0", thirdBudget)),
	} {
		n.Policy(name+".yaml", text)
		n.functions[name] = n.Function("/fn/" + name)
	}
	n.agent = n.Start(inspection.Flags...)
	n.callee, n.healthy = n.functions["callee"].Serve(8080, nil).URL, n.origin.Serve(8080, nil).URL
	for range 20 {
		client := n.functions["neighbour"].Client()
		_, err := rig.Fetch(client, n.callee, rig.NewTrace())
		rig.Check(b.t, err)
		n.clients = append(n.clients, client)
	}

	cert, key := inspection.Files(inspection.Issue(n.origin.IP.String()))
	n.startNginx(n.origin.Spawn, n.origin, fmt.Sprintf("listen 443 ssl backlog=4096; ssl_certificate %s; ssl_certificate_key %s;", cert, key))
	n.startNginx(n.functions["allowed"].Spawn, n.Host, "")
	return n
}

// startNginx serves port 80, in a process of its own so that it does not delay the neighbour's client.
func (n *floodedNode) startNginx(spawn func(*exec.Cmd) *rig.Process, host *rig.Host, more string) {
	t, dir := n.b.t, n.b.t.TempDir()
	config := filepath.Join(dir, "nginx.conf")
	rig.Check(t, os.WriteFile(config, fmt.Appendf(nil, `daemon off; master_process off; pid %[1]s/pid; error_log stderr crit;
		events { worker_connections 4096; }
		http { access_log off; client_body_temp_path %[1]s; keepalive_requests 1000000000; large_client_header_buffers 4 64k;
			server { listen 80 backlog=4096; %[2]s return 200 "ok!"; } }`, dir, more), 0o644))
	spawn(exec.Command("nginx", "-e", "stderr", "-c", config))
	rig.Eventually(t, "nginx listens", func() bool {
		conn, err := host.DialContext(t.Context(), "tcp", netip.AddrPortFrom(host.IP, 80).String())
		return err == nil && conn.Close() == nil
	})
}

// start begins a flood, and returns a function that awaits its end and gives its rate.
func (n *floodedNode) start(t *testing.T, f flood) (answers func() float64) {
	if f.function == "" {
		return func() float64 { return 0 }
	}
	from, url, connection, trace := n.functions[f.function], "http://"+n.origin.Addr(80), "keep-alive", rig.NewTrace()
	if f.closes {
		connection = "close"
	}
	switch {
	case f.tls:
		url = "https://" + n.origin.Addr(443)
	case f.arrives: // after an unread send, each arrival of the trace is held and charged
		from, url = n.outsider, "http://"+n.Addr(80)
		from.Get(url, trace)
		n.b.sendUnread(n.guardedNode, n.functions[f.function])
	}
	script, err := filepath.Abs("testdata/flood.lua")
	rig.Check(t, err)
	decided := func() int { return n.agent.Metric("egress_guard_requests_total", "function="+f.function) }
	before := decided()
	wrk := from.Spawn(exec.Command("wrk", "-t1", fmt.Sprint("-c", f.connections), fmt.Sprint("-d", *floodSecondsFlag), "-s", script,
		url, "--", fmt.Sprint(f.path), fmt.Sprint(max(1, f.pipelined)), connection, trace.Parent()))
	return func() float64 {
		out := wrk.Success()
		answered := n.b.numbers(out, `result: (\d+)`)[0]
		if counted := decided() - before; answered == 0 || float64(counted) < answered {
			t.Errorf("the flood had %.0f answers, and the agent decided %d requests:\n%s", answered, counted, out)
		}
		return answered / float64(*floodSecondsFlag)
	}
}

func (n *floodedNode) measure(t *testing.T, f flood) (line []string) {
	answers := n.start(t, f)
	until := time.Now().Add(time.Duration(*floodSecondsFlag) * time.Second)
	var exact bool
	var third sync.WaitGroup
	third.Go(func() { exact = n.spendBudgets(t, until) })
	took, failed := n.callSteadily(t, until)
	third.Wait()

	slices.Sort(took)
	p50, p99 := took[len(took)/2], took[len(took)*99/100]
	return []string{
		f.name, number(answers()), number(p50.Seconds() * 1e3), number(p99.Seconds() * 1e3),
		fmt.Sprint(failed), verdict(p99 < mostP99), verdict(exact),
	}
}

// callSteadily makes the neighbour's calls, on each of its connections in turn. A call's
// time runs from when it was due.
func (n *floodedNode) callSteadily(t *testing.T, until time.Time) (took []time.Duration, failed int) {
	var mu sync.Mutex
	var calling sync.WaitGroup
	began, interval := time.Now(), neighbourInterval*time.Duration(len(n.clients))
	for i, client := range n.clients {
		calling.Go(func() {
			for due := began.Add(time.Duration(i) * neighbourInterval); due.Before(until); due = due.Add(interval) {
				time.Sleep(time.Until(due))
				reply, err := rig.Fetch(client, n.callee, rig.NewTrace())
				mu.Lock()
				if took = append(took, time.Since(due)); err != nil || reply.Status != http.StatusOK {
					failed++
					t.Errorf("the neighbour got status %d: %v", reply.Status, err)
				}
				mu.Unlock()
			}
		})
	}
	calling.Wait()
	return took, failed
}

// spendBudgets has the third function spend one trace after another.
func (n *floodedNode) spendBudgets(t *testing.T, until time.Time) (exact bool) {
	for time.Now().Before(until) {
		trace := rig.NewTrace()
		for i := range thirdBudget + 2 {
			want := http.StatusOK
			if i >= thirdBudget {
				want = http.StatusTooManyRequests
			}
			if reply, err := n.functions["third"].TryGet(n.healthy, trace); err != nil || reply.Status != want {
				t.Errorf("request %d of a budget of %d got %d %s: %v", i+1, thirdBudget, reply.Status, strings.TrimSpace(reply.Body), err)
				return false
			}
			time.Sleep(neighbourInterval)
		}
	}
	return true
}
