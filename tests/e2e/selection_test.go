package e2e

import (
	"fmt"
	"net/netip"
	"testing"

	"egress-guard/tests/rig"
)

var localhost = netip.MustParseAddr("127.0.0.1")

// twoEach is the budget of tests that only ask whether traffic is guarded.
const twoEach = "local: 2, global: 2"

// wantGuarded checks that f's requests to url meet the budget twoEach.
func wantGuarded(t *testing.T, f *rig.Function, url string, options ...rig.DialOption) {
	t.Helper()
	rig.Equal(t, fmt.Sprintf("admitted of 3 from %s to %s", f.Cgroup, url), f.Admitted(3, url, rig.NewTrace(), options...), 2)
}

// wantUnguarded checks that they meet no budget.
func wantUnguarded(t *testing.T, f *rig.Function, url string) {
	t.Helper()
	rig.Equal(t, fmt.Sprintf("admitted of 3 from %s to %s", f.Cgroup, url), f.Admitted(3, url, rig.NewTrace()), 3)
}

func TestEveryKindOfDestinationIsGuarded(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn", twoEach))
	node.Start()

	for _, f := range []*rig.Function{node.Function("/fn/host"), node.Container("/fn/container")} {
		own := f.Host.Serve(8080, nil)
		mapped := netip.AddrFrom16(netip.MustParseAddrPort(api.Addr).Addr().As16())
		for _, url := range []string{
			api.URL, api.URL6, "http://" + rig.Addr(mapped, 80),
			own.URL, own.URL6, "http://127.0.0.1:8080", "http://127.0.0.2:8080", "http://[::1]:8080", "http://0.0.0.0:8080",
		} {
			wantGuarded(t, f, url)
		}
	}
}

func TestDescendantsAreGuardedAndOthersAreNot(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	node.Policy("job.yaml", rig.Policy("job", "/fn/a/jobs", "local: 1, global: 1"))
	agent := node.Start()

	a := node.Function("/fn/a")
	wantGuarded(t, a, api.URL)
	wantGuarded(t, node.Function("/fn/a/child/grandchild"), api.URL)
	rig.Equal(t, "under the deepest selected cgroup", node.Function("/fn/a/jobs/1").Admitted(3, api.URL, rig.NewTrace()), 1)
	connections := agent.Metric("egress_guard_connections_total")

	own := a.Serve(8080, nil)
	for _, path := range []string{"/fn", "/fn/ab", "/other/fn/a"} {
		other := node.Function(path)
		wantUnguarded(t, other, api.URL)
		wantUnguarded(t, other, api.URL6)
		wantUnguarded(t, other, own.URL) // a's replies as a server are not its calls
	}
	wantUnguarded(t, node.Network.Node().Function("/fn/a"), own.URL)
	rig.Equal(t, "connections through the agent", agent.Metric("egress_guard_connections_total"), connections)
}

func TestOthersDoNotWaitForAFrozenAgent(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach, "skip: {ports: [81]}"))
	skipped := node.Remote().Serve(81, nil)
	a, other := node.Function("/fn/a"), node.Function("/other")
	agent := node.Start(rig.NeverStalls)
	wantGuarded(t, a, api.URL)

	agent.Freeze()

	wantUnguarded(t, other, api.URL)
	wantUnguarded(t, a, skipped.URL)
}

func TestAGlobWithoutAKeyMakesEachCgroupAFunction(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("all.yaml", rig.Policy("", "/tenants/*/fn-*", twoEach))
	node.Policy("vip.yaml", rig.Policy("vip", "/tenants/y/fn-vip", "local: 4, global: 4", "priority: 1"))
	early := node.Function("/tenants/x/fn-early")
	agent := node.Start()

	rig.Equal(t, "made before the agent", early.Admitted(5, api.URL, rig.Untraced), 2)
	late := node.Container("/tenants/y/fn-late/child")
	rig.Equal(t, "made after the agent", late.Admitted(5, api.URL, rig.Untraced), 2)
	rig.Equal(t, "name", rig.Refused(t, late.Get(api.URL, rig.Untraced)).Function, "/tenants/y/fn-late")
	rig.Equal(t, "refused", agent.Requests("/tenants/x/fn-early", "refused"), 3)
	rig.Equal(t, "the exception", node.Function("/tenants/y/fn-vip").Admitted(5, api.URL, rig.Untraced), 4)
	wantUnguarded(t, node.Function("/tenants/y/database"), api.URL)
}

func TestTheAgentNeverGuardsItself(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("all.yaml", rig.Policy("all", "/*", twoEach))
	agent := node.Start()

	wantGuarded(t, node.Function("/a"), api.URL)
	rig.Equal(t, "allowed", agent.Requests("all", "allowed"), 2)
}

func TestSkipAndOnly(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	near, far := node.Remote(), node.Remote()
	web, other, postgres, distant := near.Serve(80, nil), near.Serve(81, nil), near.Serve(5432, nil), far.Serve(80, nil)
	farCIDRs := fmt.Sprintf("cidrs: [%q, %q]", netip.PrefixFrom(far.IP, 16).Masked(), netip.PrefixFrom(far.IP6, 32).Masked())

	cases := []struct {
		setting         string
		guarded, direct []*rig.Server
	}{
		{"", []*rig.Server{web, other}, []*rig.Server{postgres}},
		{"skip: {ports: []}", []*rig.Server{postgres}, nil},
		{"skip: {ports: [81]}", []*rig.Server{web}, []*rig.Server{other}},
		{"skip: {" + farCIDRs + "}", []*rig.Server{web}, []*rig.Server{distant, postgres}},
		{"only: {ports: [81, 5432]}", []*rig.Server{other, postgres}, []*rig.Server{web}},
		{"only: {" + farCIDRs + "}", []*rig.Server{distant}, []*rig.Server{web}},
		{"only: {ports: [81], " + farCIDRs + "}", nil, []*rig.Server{distant, other}},
	}
	for i, c := range cases {
		node.Policy(fmt.Sprint(i, ".yaml"), rig.Policy("", fmt.Sprint("/fn/", i), twoEach, c.setting))
	}
	node.Start()

	for i, c := range cases {
		f := node.Function(fmt.Sprint("/fn/", i))
		for _, server := range c.guarded {
			wantGuarded(t, f, server.URL)
			wantGuarded(t, f, server.URL6)
		}
		for _, server := range c.direct {
			wantUnguarded(t, f, server.URL)
			wantUnguarded(t, f, server.URL6)
		}
	}
}
