//go:build bench

package bench

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"
	"time"

	"egress-guard/tests/rig"
)

const arrivalsRead = "egress_guard_inbound_requests_total"

var answerNothing = http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})

// An arrivalCase is one way in which the agent may treat a server's requests.
type arrivalCase struct {
	name    string
	node    *guardedNode
	visitor *rig.Function
	url     string
	traces  string // wrk.lua's mode
}

// TestInboundCost measures what the guard adds to an inbound request, and what a
// function costs in memory. Like servers answer keep-alive requests. The client and
// the server share a CPU, which also runs the eBPF programs; the agent has the other.
func TestInboundCost(t *testing.T) {
	b := &bench{t: t, cpus: chooseCPUs(t, apart), network: rig.NewNetwork(t), began: time.Now(), results: results{}}
	b.cpus.pinSelf(t)

	// Holding is for a whole node, so the cases that are only read have their own.
	reading := b.startGuard(rig.Binary(t), map[string]string{
		"any":      rig.Policy("any", "/fn/any", plenty),
		"received": rig.Policy("received", "/fn/received", plenty, "traces: received"),
	})
	holding := b.startGuard(rig.Binary(t), map[string]string{"a": rig.Policy("a", "/fn/a", "local: 1000000000, global: 1000")})
	reader, holder := reading.Container("/visitor"), holding.Container("/visitor")
	held := holding.functions["a"].Serve(8001, answerNothing).URL
	cases := []arrivalCase{
		{"unguarded", reading, reader, reading.Function("/unguarded").Serve(8001, answerNothing).URL, "new-traces"},
		{"read", reading, reader, reading.functions["any"].Serve(8002, answerNothing).URL, "new-traces"},
		{"read, traces: received", reading, reader, reading.functions["received"].Serve(8003, answerNothing).URL, "new-traces"},
		{"held", holding, holder, held, "new-traces"},
		{"held and charged", holding, holder, held, "same-trace"},
	}
	for round := range *roundsFlag {
		b.round = round + 1
		for i := range cases {
			b.measureArrivals(cases[(round+i)%len(cases)])
		}
	}

	r := b.results
	report := table{{"an arrival that is", "requests a second", "µs on the function's CPU", "µs on the agent's CPU", "µs more than unguarded"}}
	cost := func(name string) float64 { return r.median("load", name) + r.median("agent", name) }
	for _, c := range cases {
		report = append(report, []string{
			c.name, number(r.median("inbound", c.name)), number(r.median("load", c.name)), number(r.median("agent", c.name)),
			number(cost(c.name) - cost("unguarded")),
		})
	}
	report.print(os.Stdout)
	fmt.Printf("\n1,000 guarded functions that have each had a request: %s MiB\n", number(b.memoryOfFunctions(1000)))
}

func (b *bench) measureArrivals(c arrivalCase) {
	script, err := filepath.Abs("testdata/wrk.lua")
	rig.Check(b.t, err)
	id := rig.NewTrace()[:24] + "00000000" // wrk.lua counts from here
	if a := c.node.functions["a"]; a != nil {
		c.visitor.Get(c.url, id)
		b.sendUnread(c.node, a)
	}
	read, charged := c.node.agent.Metric(arrivalsRead), c.node.agent.Requests("a", "allowed")

	var out string
	agentBusy, loadBusy := b.busy(func() {
		out = b.runLoad(c.visitor, *secondsFlag, "wrk", "-t1", fmt.Sprint("-c", inFlight), fmt.Sprint("-d", *secondsFlag),
			"-s", script, c.url+requestPath, "--", c.traces, string(id))
	})
	n := b.numbers(out, `result: (\d+) (\d+) (\d+) (\d+)`)
	if n[0] == 0 || n[2]+n[3] > 0 {
		b.t.Fatalf("%s: wrong answers:\n%s", c.name, out)
	}
	read, charged = c.node.agent.Metric(arrivalsRead)-read, c.node.agent.Requests("a", "allowed")-charged
	if c.name != "unguarded" && read < int(n[0]) || c.traces == "same-trace" && charged < int(n[0]) {
		b.t.Fatalf("%s: %.0f requests were answered, but the agent read %d and charged %d", c.name, n[0], read, charged)
	}
	rate := n[0] / n[1] * 1e6
	b.record("inbound", c.name, rate)
	b.results.add("load", c.name, 1e6*loadBusy/rate)
	b.results.add("agent", c.name, 1e6*agentBusy/rate)
}

// sendUnread has a function make an HTTPS request, after which arrivals are held.
func (b *bench) sendUnread(node *guardedNode, f *rig.Function) {
	server := &httptest.Server{Listener: node.Listen(8443), Config: &http.Server{Handler: answerNothing}}
	server.StartTLS()
	defer server.Close()
	client := server.Client()
	client.Transport.(*http.Transport).DialContext = f.DialContext
	_, err := rig.Fetch(client, "https://127.0.0.1:8443", rig.Untraced)
	rig.Check(b.t, err)
}

// memoryOfFunctions returns the agent's resident size in MiB.
func (b *bench) memoryOfFunctions(count int) float64 {
	node, functions := b.startFunctions(count)
	visitor := node.Function("/visitor")
	var urls []string // all listen before a client takes one of their ports
	for i, f := range functions {
		urls = append(urls, f.Serve(10_000+i, answerNothing).URL)
	}
	for _, url := range urls {
		visitor.Get(url, rig.NewTrace())
	}
	node.agent.AwaitMetric(count, arrivalsRead)
	return float64(node.agent.Memory()) / (1 << 20)
}
