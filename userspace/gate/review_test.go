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
