//go:build platform

package platform

import (
	"fmt"
	"testing"

	"egress-guard/tests/rig"
)

func TestSupabaseFunctionsLoopOverHTTPSUntilTheBudgetWithNoCA(t *testing.T) {
	t.Parallel()
	p := Start(t, Config{Functions: pair(Deno, true), Policy: edgeRuntime})
	loop := func() Outcome { return p.Run(Loop{Through: ab, Shape: Waiting, Over: HTTPS, Trace: rig.NewTrace()}) }

	wantEndAtLocal(t, loop(), local)
	rig.Equal(t, "connections", p.Metric("egress_guard_connections_total", "protocol=tls"), 2)
	rig.Equal(t, "allowed, with the connections", p.Metric("egress_guard_requests_total", "decision=allowed"), local+2)
	rig.Equal(t, "refused", p.Metric("egress_guard_requests_total", "decision=refused"), 1)

	t.Log("The same two connections go on under a successor.")
	p.Agents[0] = p.Agents[0].Upgrade()
	wantEndAtLocal(t, loop(), local)

	t.Log("They also go on after a crash.")
	p.Agents[0].Kill()
	p.Agents[0] = p.Nodes[0].Start()
	wantEndAtLocal(t, loop(), local)
}

func TestALoopOverHTTPSFollowsThePolicy(t *testing.T) {
	t.Parallel()
	const hops = 30
	p := Start(t, Config{Functions: pair(Deno, true), Policy: rig.Policy("", Cgroup("*"), budgets, "mode: observe")})
	loop := func() Outcome {
		return p.Run(Loop{Through: ab, Shape: Background, Over: HTTPS, Trace: rig.NewTrace(), Hops: hops})
	}

	rig.Equal(t, "calls that passed in observe mode", loop().Passed(), hops)
	p.Agents[0].AwaitMetric(hops-local, "egress_guard_requests_total", "decision=would_refuse")

	p.SetPolicy(rig.Policy("", Cgroup("*"), budgets, "arrivals: ignore"))
	rig.Equal(t, "calls that passed with arrivals ignored", loop().Passed(), hops)

	p.SetPolicy(rig.Policy("", Cgroup("*"), budgets+", lifetime: 7"))
	short := loop()
	rig.Equal(t, "calls that passed with a lifetime", short.Passed(), 7)
	wantRefusals(t, short, "lifetime")
}

func TestALoopOverTwoNodesSpendsOneBudget(t *testing.T) {
	t.Parallel()
	// All the loops' connections are charged to one window of global.
	policy := rig.Policy("", Cgroup("*"), fmt.Sprintf("local: %d, global: 500", local))
	p := Start(t, Config{Store: true, Policy: policy, Functions: []Function{
		{Name: "a", Runtime: Deno, Traced: true, Node: 0},
		{Name: "b", Runtime: Node, Traced: true, Node: 1},
	}})
	for _, agent := range p.Agents {
		agent.AwaitMetric(1, "egress_guard_store_up")
	}

	// Calls are free on a node until a function there has sent the trace on.
	for _, c := range []struct {
		name        string
		shape       Shape
		trace       rig.Trace
		least, most int
	}{
		{"the user's trace", Waiting, rig.NewTrace(), local + 1, local + 1},
		{"the user's trace", Background, rig.NewTrace(), local + 1, local + 1},
		{"the user's trace", Doubling, rig.NewTrace(), local + 1, local + 2},
		{"its own trace", Waiting, rig.Untraced, local + 2, local + 2},
		{"its own trace", Background, rig.Untraced, local + 2, local + 2},
		{"its own trace", Doubling, rig.Untraced, local + 2, local + 2 + 4},
	} {
		t.Run(fmt.Sprintf("%s, with %s", c.shape, c.name), func(t *testing.T) {
			loop := p.For(t).Run(Loop{Through: ab, Shape: c.shape, Over: HTTPS, Trace: c.trace})
			wantEndAtLocalWithin(t, loop, c.least, c.most)
		})
	}
}

func TestARefusedUploadGetsItsRefusalThroughTheGateway(t *testing.T) {
	t.Parallel()
	const size = 8 << 20
	callees := []Function{
		{Name: "buffered", Runtime: Node, Traced: true, Delivery: Buffered},
		{Name: "streamed", Runtime: Deno, Traced: true, Delivery: Streamed},
		{Name: "one-shot", Runtime: Python, Traced: true, Delivery: OneShot},
	}
	p := Start(t, Config{
		Functions: append(callees, Function{Name: "uploader", Runtime: Deno, Traced: true}),
		Policy:    rig.Policy("", Cgroup("*"), "local: 1, global: 50"),
	})

	for _, callee := range callees {
		t.Run(callee.Name, func(t *testing.T) {
			// Of two uploads at once one passes, so the other is refused while the gateway is busy.
			for range 4 {
				uploads := p.For(t).Run(Loop{
					Through: []string{"uploader", callee.Name}, Shape: Doubling, Hops: 1,
					Over: HTTPS, Trace: rig.NewTrace(), Padding: size,
				})
				wantEndAtLocal(t, uploads, 1)
			}
		})
	}
}
