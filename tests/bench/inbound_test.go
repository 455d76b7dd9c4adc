//go:build bench

package bench

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"testing"
	"time"

	"egress-guard/tests/rig"
)

const arrivalsRead = "egress_guard_inbound_requests_total"

var answerNothing = http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})

// An arrivalCase is one way in which the agent may treat a server's requests.
type arrivalCase struct {
	name     string
	node     *guardedNode
	function string // empty if the server is unguarded
	visitor  *rig.Function
	url      string
	traces   string // wrk.lua's mode
	held     bool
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
	const ampleUnread = "local: 1000000000, global: 1000"
	holding := b.startGuard(rig.Binary(t), map[string]string{
		"held":    rig.Policy("held", "/fn/held", ampleUnread),
		"charged": rig.Policy("charged", "/fn/charged", ampleUnread),
	})
	reader, holder := reading.Container("/visitor"), holding.Container("/visitor")
	cases := []arrivalCase{
		{name: "unguarded", node: reading, visitor: reader, traces: "new-traces"},
		{name: "read", node: reading, function: "any", visitor: reader, traces: "new-traces"},
		{name: "read, traces: received", node: reading, function: "received", visitor: reader, traces: "new-traces"},
		{name: "held", node: holding, function: "held", visitor: holder, traces: "new-traces", held: true},
		{name: "held and charged", node: holding, function: "charged", visitor: holder, traces: "same-trace", held: true},
	}
	for i, c := range cases {
		server := c.node.functions[c.function]
		if server == nil {
			server = c.node.Function("/unguarded")
		}
		cases[i].url = server.Serve(8001+i, answerNothing).URL
	}
	for round := range *roundsFlag {
		b.round = round + 1
		b.measureArrivals(cases)
	}

	r := b.results
	report := table{{"an arrival that is", "requests a second", "µs on the function's CPU", "µs on the agent's CPU", "µs more than unguarded"}}
	for _, c := range cases {
		report = append(report, []string{
			c.name, number(r.median("inbound", c.name)), number(r.median("load", c.name)), number(r.median("agent", c.name)),
			number(median(byRound(r.rounds("cost", c.name), r.rounds("cost", "unguarded"), func(a, b float64) float64 { return a - b }))),
		})
	}
	report.print(os.Stdout)
	fmt.Printf("\n1,000 guarded functions that have each had a request: %s MiB\n", number(b.memoryOfFunctions(1000)))
}

// measureArrivals runs one round, in which the cases take turns.
func (b *bench) measureArrivals(cases []arrivalCase) {
	seconds := *secondsFlag * len(cases)
	var runners []*runner
	readBefore, chargedBefore := make([]int, len(cases)), make([]int, len(cases))
	for i, c := range cases {
		id := rig.NewTrace()[:24] + "00000000" // wrk.lua counts from here
		if c.held {
			c.visitor.Get(c.url, id)
			b.sendUnread(c.node, c.node.functions[c.function])
		}
		readBefore[i], chargedBefore[i] = c.counts()
		runners = append(runners, &runner{client: c.visitor, command: b.wrkCommand(c.url, c.traces, id, seconds)})
	}
	b.inTurns(seconds, runners...)
	for i, c := range cases {
		r := runners[i]
		got := b.wrkResult(r, service{}, seconds)
		read, charged := c.counts()
		read, charged = read-readBefore[i], charged-chargedBefore[i]
		if c.function != "" && read < got.requests || c.traces == "same-trace" && charged < got.requests {
			b.t.Fatalf("%s: %d requests were answered, but the agent read %d and charged %d", c.name, got.requests, read, charged)
		}
		load, agent := 1e6*r.loadBusy/float64(got.requests), 1e6*r.proxyBusy/float64(got.requests)
		b.record("inbound", c.name, got.rate)
		b.results.add("load", c.name, load)
		b.results.add("agent", c.name, agent)
		b.results.add("cost", c.name, load+agent)
	}
}

// counts returns how many of its function's arrivals have been read, and how many calls charged.
func (c *arrivalCase) counts() (read, charged int) {
	if c.function == "" {
		return 0, 0
	}
	return c.node.agent.Metric(arrivalsRead, "function="+c.function), c.node.agent.Requests(c.function, "allowed")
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
	time.Sleep(pastFirstSweep)
	return float64(node.agent.Memory()) / (1 << 20)
}
