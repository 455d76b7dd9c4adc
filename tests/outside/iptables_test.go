//go:build outside

package outside

import (
	"os/exec"
	"slices"
	"testing"

	"egress-guard/tests/rig"
)

// Netlink does not announce these rules.
func TestTheFirstRuleOfLegacyIptablesBringsOurOutputChain(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn", "local: 2, global: 2"))
	node.Start()
	idle, busy := node.Container("/fn/idle"), node.Container("/fn/busy")
	hasChain := func(f *rig.Function) bool {
		return slices.Contains(f.Host.State(), "nftables chain egress_guard/output with 2 rules")
	}
	masquerade := func(f *rig.Function) {
		rig.Equal(t, "admitted with no rule", f.Admitted(3, api.URL, rig.NewTrace()), 2)
		rig.Equal(t, "our chain with no rule", hasChain(f), false)
		f.Host.Spawn(exec.Command("iptables-legacy", "-w", "-t", "nat", "-A", "POSTROUTING", "-j", "MASQUERADE")).Success()
	}

	masquerade(busy)
	rig.Equal(t, "admitted at once", busy.Admitted(3, api.URL, rig.NewTrace()), 2)
	rig.Equal(t, "our chain after a call", hasChain(busy), true)

	masquerade(idle)
	rig.Await(t, "our chain with no call", func() bool { return hasChain(idle) }, true)
}
