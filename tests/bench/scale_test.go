//go:build bench

package bench

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"egress-guard/tests/rig"
)

// These rows show what size costs. Each has agents of its own.

// filledNode is a node with one function, which has made a number of live traces.
type filledNode struct {
	*guardedNode
	function *rig.Function
	traces   int
	// ready is when the agent became so, and took is how long filling took.
	ready time.Time
	took  time.Duration
	// grown is how many resident bytes the traces added.
	grown int
}

// fill makes traces through real requests, numbered from 1.
func (b *bench) fill(traces int, ttl time.Duration, flags ...string) *filledNode {
	b.progress("making %s traces", number(float64(traces)))
	policy := fmt.Sprintf("cgroup: /fn/a\nrules: [{matches: '.*', ttl: %s, budget: {%s}}]\n", ttl, plenty)
	guarded := b.startGuard(rig.Binary(b.t), map[string]string{"a": policy}, flags...)
	node := &filledNode{guardedNode: guarded, function: guarded.functions["a"], traces: traces, ready: time.Now()}
	d := newDriver(b.t, b.address(guard, plainService), inFlight, node.function)
	defer d.close()
	d.floodCount(inFlight)

	before := node.agent.Memory()
	d.floodCount(traces)
	node.took, node.grown = time.Since(node.ready), node.agent.Memory()-before
	if entries := node.entries(); entries < traces {
		b.t.Fatalf("the table has %d entries after %d traces", entries, traces)
	}
	return node
}

func (g *guardedNode) entries() int { return g.agent.Metric("egress_guard_table_entries") }

// startFunctions starts a guard with a number of functions, each with a policy, a
// cgroup and a process of its own.
func (b *bench) startFunctions(count int) (*guardedNode, []*rig.Function) {
	policies := map[string]string{}
	for i := range count {
		name := fmt.Sprint("f", i)
		policies[name] = rig.Policy(name, "/fn/"+name, plenty)
	}
	node := b.startGuard(rig.Binary(b.t), policies)
	return node, slices.Collect(maps.Values(node.functions))
}

// functionGrowth spreads the same connections over ever more functions.
func (b *bench) functionGrowth() (trials []trial) {
	const connections = 1000
	for _, count := range []int{1, 10, 1000} {
		node, functions := b.startFunctions(count)
		d := newDriver(b.t, b.address(guard, plainService), connections, functions...)
		b.t.Cleanup(d.close)
		d.floodCount(connections)
		trials = append(trials, b.growth("functions", count, node, d, func() uint64 { return 1 }))
	}
	return trials
}

// tableGrowth charges traces at random, so that the processor's caches help little.
func (b *bench) tableGrowth() (trials []trial) {
	b.record("trace memory", guard, float64(b.million().grown)/float64(b.million().traces))
	for _, node := range []*filledNode{b.fill(100_000, time.Hour), b.million()} {
		d := newDriver(b.t, b.address(guard, plainService), inFlight, node.function)
		b.t.Cleanup(d.close)
		trials = append(trials, b.growth("live traces", node.traces, node.guardedNode, d,
			func() uint64 { return 1 + rand.Uint64N(uint64(node.traces)) }))
	}
	return trials
}

func (b *bench) growth(work string, size int, node *guardedNode, d *driver, trace func() uint64) trial {
	who := number(float64(size))
	return func() {
		node.charged(b.t, "allowed", func() int {
			var got throughput
			proxyBusy, _ := b.busy(func() { got = d.floodFor(trace) })
			b.record(work, who, got.rate)
			b.results.add(work+costSuffix, who, 1e6*proxyBusy/float64(got.requests))
			b.results.add(work+memorySuffix, who, float64(node.agent.Memory())/(1<<20))
			return got.requests
		})
	}
}
