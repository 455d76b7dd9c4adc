//go:build outside

package outside

import (
	"os/exec"
	"strings"
	"testing"

	"egress-guard/tests/rig"
)

func TestDoctorFindsFirewallRulesThatUseTheMark(t *testing.T) {
	t.Parallel()
	const nft = "nft add table inet t ; add chain inet t c ; add rule inet t c "
	const iptables = "iptables-nft -t mangle -A OUTPUT "
	for command, clashes := range map[string]bool{
		nft + "meta mark set 0x1001":                   true,
		nft + "meta mark set meta mark or 0x1000":      true,
		nft + "meta mark and 0xf000 == 0x2000 accept":  true,
		nft + "meta mark set meta mark or 0x4000":      false,
		nft + "meta mark 0xca6c tcp dport 4096 accept": false,
		iptables + "-j MARK --set-xmark 0x1000/0x1000": true,
		iptables + "-m mark --mark 0x1000/0x1000":      true,
		iptables + "-j MARK --set-xmark 0x4000/0x4000": false,
		iptables + "-m mark --mark 0x8000/0x8000":      false,
	} {
		node, args := rig.NewNode(t), strings.Fields(command)
		node.Spawn(exec.Command(args[0], args[1:]...)).Success()
		if report := node.CLI("doctor"); strings.Contains(report, "also used by nftables chain") != clashes || strings.Contains(report, "cannot be read") {
			t.Errorf("%s:\n%s", command, report)
		}
	}
}
