//go:build bench

package bench

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	"egress-guard/tests/rig"
)

// TestInboundCost measures what `traces: received` adds to an inbound request.
// Two like functions serve keep-alive requests, each with a new trace id, and
// only one has the option. The client and the server share a CPU, which also
// runs the eBPF program; the agent has the other.
func TestInboundCost(t *testing.T) {
	b := &bench{t: t, cpus: chooseCPUs(t, apart), network: rig.NewNetwork(t), began: time.Now(), results: results{}}
	b.cpus.pinSelf(t)
	script, err := filepath.Abs("testdata/wrk.lua")
	rig.Check(t, err)

	modes := []string{"any", "received"}
	policies, urls := map[string]string{}, map[string]string{}
	for _, mode := range modes {
		policies[mode] = rig.Policy(mode, "/fn/"+mode, plenty, "traces: "+mode)
	}
	node := b.startGuard(rig.Binary(t), policies)
	for i, mode := range modes {
		urls[mode] = node.functions[mode].Serve(8001+i, http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})).URL
	}
	visitor := node.Container("/visitor")
	read := func() int { return node.agent.Metric("egress_guard_inbound_requests_total") }

	for round := range *roundsFlag {
		b.round = round + 1
		for i := range modes {
			mode, before := modes[(round+i)%len(modes)], read()
			var out string
			agentBusy, loadBusy := b.busy(func() {
				out = b.runLoad(visitor, *secondsFlag, "wrk", "-t1", fmt.Sprint("-c", inFlight), fmt.Sprint("-d", *secondsFlag),
					"-s", script, urls[mode]+requestPath, "--", "new-traces", string(rig.NewTrace()))
			})
			n := b.numbers(out, `result: (\d+) (\d+) (\d+) (\d+)`)
			if n[0] == 0 || n[2]+n[3] > 0 {
				t.Fatalf("%s: wrong answers:\n%s", mode, out)
			}
			if seen := read() - before; mode == "received" && seen < int(n[0]) {
				t.Fatalf("%.0f requests were answered, but the agent read only %d", n[0], seen)
			}
			rate := n[0] / n[1] * 1e6
			b.record("inbound", mode, rate)
			b.results.add("load", mode, 1e6*loadBusy/rate)
			b.results.add("agent", mode, 1e6*agentBusy/rate)
		}
	}

	report := table{{"inbound requests", "traces: any", "traces: received", "difference"}}
	for _, line := range [][2]string{
		{"inbound", "requests a second"},
		{"load", "µs a request on the CPU of the client, the server and the eBPF program"},
		{"agent", "µs a request on the agent's CPU"},
	} {
		work, r := line[0], b.results
		report = append(report, []string{
			line[1], number(r.median(work, "any")), number(r.median(work, "received")),
			number(r.median(work, "received") - r.median(work, "any")),
		})
	}
	report.print(os.Stdout)
}
