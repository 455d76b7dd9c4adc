//go:build platform

package platform

import (
	"testing"

	"egress-guard/tests/rig"
)

// A call that was charged twice would end each of these loops early.

func TestACallThatWasReadIsNotChargedAgainOnArrival(t *testing.T) {
	t.Parallel()
	p := Start(t, Config{Functions: pair(Deno, true), Policy: edgeRuntime + Inspect, CA: true})
	trace := rig.NewTrace()
	calls := func(over Transport, hops int) Outcome {
		return p.Run(Loop{Through: ab, Shape: Waiting, Over: over, Trace: trace, Hops: hops})
	}

	// From here on both functions have sent this trace unread, so each arrival
	// could be a call. The user's two further requests cannot be told from calls.
	rig.Equal(t, "unread calls", calls(HTTPS, 4).Passed(), 4)
	rig.Equal(t, "plain calls", calls(HTTP, 6).Passed(), 6)
	wantEndAtLocal(t, calls(InspectedHTTPS, 30), local-4-6-2)
}

func TestACallThroughASidecarIsChargedOnce(t *testing.T) {
	t.Parallel()
	functions := pair(Deno, true)
	functions[0].Sidecar, functions[1].Sidecar = true, true
	// Kubernetes leaves the hop within a pod unguarded. With cgroups, the policy says so.
	p := Start(t, Config{Functions: functions, Policy: edgeRuntime + "skip: {cidrs: [127.0.0.0/8]}"})

	for _, over := range []Transport{HTTPS, HTTP} {
		for _, shape := range []Shape{Waiting, Doubling} {
			t.Run(string(shape)+" over "+string(over), func(t *testing.T) {
				wantEndAtLocal(t, p.For(t).Run(Loop{Through: ab, Shape: shape, Over: over, Trace: rig.NewTrace()}), local)
			})
		}
	}
}

func TestACallThroughAGuardedGatewayIsChargedOnce(t *testing.T) {
	t.Parallel()
	p := Start(t, Config{
		Functions: pair(Deno, true), GatewayOnNode: true,
		Policy: edgeRuntime, MorePolicies: map[string]string{"gateway.yaml": rig.Policy("gateway", gatewayCgroup, budgets)},
	})
	trace := rig.NewTrace()

	// The gateway's requests are read as they leave it, and the user's is one of them.
	wantEndAtLocal(t, p.Run(Loop{Through: ab, Shape: Waiting, Over: HTTPS, Trace: trace}), local-1)
	wantCycle(t, p, trace, ab...)
}
