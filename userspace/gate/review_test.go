package gate

import (
	"testing"

	"egress-guard/loader"
	"egress-guard/policy"
)

func TestANewAgentCutsOnlyTheUnreadConnectionsToAnInspectedHost(t *testing.T) {
	start := policyChange{now: &policy.Policy{Inspect: []string{"api.test"}}}
	for mode, want := range map[loader.Mode]bool{loader.Free: true, loader.Holding: false, loader.Relayed: false} {
		if got := start.cuts("api.test", httpsPort, mode); got != want {
			t.Errorf("in mode %d: cut is %v, want %v", mode, got, want)
		}
	}
}

func TestABudgetOfZeroSparesARelayedConnectionOnlyIfItMayBeInspected(t *testing.T) {
	p, err := policy.Parse("a.yaml", []byte("cgroup: /a\ntls: {inspect: [api.test]}\nrules: [{matches: '.*', ttl: 1s, budget: {local: 1, global: 0}}]\n"))
	if err != nil {
		t.Fatal(err)
	}
	for name, want := range map[string]bool{"api.test": false, "192.0.2.1": false, "other.test": true} {
		if got := (policyChange{now: p}).cuts(name, httpsPort, loader.Relayed); got != want {
			t.Errorf("%s: cut is %v, want %v", name, got, want)
		}
	}
}
