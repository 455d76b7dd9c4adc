package e2e

import (
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"

	"egress-guard/tests/rig"
)

func TestDoctorPassesAFitHostAndChangesNothing(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	wantFit := func() {
		t.Helper()
		before := node.State()
		for line := range strings.Lines(node.CLI("doctor")) {
			if !strings.HasPrefix(line, "ok ") {
				t.Error(line)
			}
		}
		rig.Equal(t, "changes", before.Changes(node.State()), "")
	}
	wantFit()
	left, _ := os.ReadDir(node.StateDir)
	rig.Equal(t, "files in the state directory", len(left), 0)

	// An agent's own rules are no clash.
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", "local: 1, global: 1"))
	a := node.Function("/fn/a")
	node.Start()
	rig.Equal(t, "admitted", a.Admitted(2, node.Remote().Serve(80, nil).URL, rig.Untraced), 1)
	wantFit()
}

func TestDoctorNamesTheFix(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	for says, result := range map[string]rig.Result{
		"fix: run as root":                      node.Spawn(node.AsNobody(node.Command("doctor"))).Wait(),
		"missing privileges: CAP_SYS_ADMIN":     node.Spawn(rig.WithoutCapabilities(node.Command("doctor"))).Wait(),
		"is not on cgroup v2 fix:":              node.TryCLI("doctor", "--cgroup-root", node.Dir),
		"is not a bpffs fix: mount one":         node.TryCLI("doctor", "--bpffs", node.Dir),
		"fix: name a writable directory":        node.TryCLI("doctor", "--state-dir", rig.Binary(t)+"/state"),
		"0x3 is not a single bit fix: use one ": node.TryCLI("doctor", "--mark", "3"),
	} {
		rig.Equal(t, "exit code", result.Code, 1)
		wantShown(t, result.Stdout, says)
	}

	rule := netlink.NewRule()
	rule.Priority, rule.Table, rule.Mark, rule.Mask = 100, 100, 0x1000, new(uint32(0xf000))
	rig.Check(t, node.Do(func() error { return netlink.RuleAdd(rule) }))
	wantShown(t, node.CLI("doctor"), "warn mark 0x1000 is also used by ip rule 100 fix: run with a free bit")
	wantShown(t, node.CLI("doctor", "--mark", "0x10000"), "ok mark")
}

func TestDoctorInAPodLooksAtTheNodeAndAtASelectedPod(t *testing.T) {
	t.Parallel()
	node := newKubeNode(t)
	api := node.Remote().Serve(80, nil)
	balance(t, node.Cgroup, netip.MustParseAddrPort("10.96.0.1:80"), netip.MustParseAddrPort(api.Addr))
	addForeignFilter(t, node.Host, "eth0", 0)
	node.Start(node.flags...)
	app := node.Container(fmt.Sprintf(containerd, node.pod("shop", "web", "burstable"), 1))
	linkerd.install(t, app.Sibling("/kubepods.slice/proxy"))
	wantMeshed(t, linkerd, app, api.URL)
	own := node.Container(fmt.Sprintf(containerd, node.pod("kube-system", "egress-guard", "burstable"), 1))
	for priority, host := range map[int]*rig.Host{100: node.Host, 200: app.Host, 300: own.Host} {
		rule := netlink.NewRule()
		rule.Priority, rule.Table, rule.Mark, rule.Mask = priority, 100, 0x1e00, new(uint32(0xff00))
		rig.Check(t, host.Netlink.RuleAdd(rule))
	}

	doctor := node.Command("doctor")
	doctor.Env = append(doctor.Env, "KUBERNETES_SERVICE_HOST=127.0.0.1")
	report := own.Spawn(doctor).Success()

	wantShown(t, report, fmt.Sprintf("looked at the node's (%d), that of function shop/web (%d)", node.Inode(), app.Host.Inode()))
	wantShown(t, report, "0x1000 is also used by ip rule 100, ip rule 200 in function shop/web fix:")
	wantShown(t, report, "ok cgroup hooks balance (id ")
	wantShown(t, report, ") on eth0; the agent keeps its own first")
	wantShown(t, report, "ok service mesh Linkerd in function shop/web;")
}
