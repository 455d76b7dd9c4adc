package e2e

import (
	"net/netip"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"egress-guard/tests/rig"
	"egress-guard/userspace/cli/sandbox"
)

// The two ends of a link that is added while the agent runs.
var (
	nearEnd = []netip.Prefix{netip.MustParsePrefix("10.200.0.1/24"), netip.MustParsePrefix("fd00:200::1/64")}
	farEnd  = []netip.Prefix{netip.MustParsePrefix("10.200.0.2/24"), netip.MustParsePrefix("fd00:200::2/64")}
)

func TestAnInterfaceThatAppearsLaterIsGuarded(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	remote := node.Remote()
	api := remote.Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	node.Start()
	a := node.Container("/fn/a")
	wantGuarded(t, a, api.URL)

	for range 2 { // the second time, under a name that has been seen before
		rig.Check(t, sandbox.Connect(
			sandbox.End{Host: a.Host.Host, Interface: "late", Addrs: nearEnd},
			sandbox.End{Host: remote.Host, Interface: "late", Addrs: farEnd},
		))
		for _, far := range farEnd {
			wantGuarded(t, a, "http://"+rig.Addr(far.Addr(), 80))
		}
		rig.Check(t, a.Host.Netlink.LinkDel(linkNamed(t, a.Host, "late")))
	}
}

func TestAnInterfaceWithoutEthernetHeadersIsGuarded(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	remote := node.Remote()
	api := remote.Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	node.Start()
	a := node.Function("/fn/a")
	wantGuarded(t, a, api.URL)

	tunnel := a.Host.Tunnel(remote, rig.Faults{})

	for i, far := range tunnel.Far {
		url := "http://" + rig.Addr(far, 80)
		wantGuarded(t, a, url)
		rig.Equal(t, "the server's view", a.Get(url, rig.NewTrace()).Body, tunnel.Near[i].String())
	}
}

// A wrapped packet meets our program again, still with its socket. Connection tracking has
// seen it afresh by then, and the other filter has wiped the note that we left on it.
func TestATunnelInTheKernelCarriesDirectAndRelayedConnections(t *testing.T) {
	t.Parallel()
	for name, underlay := range map[string]func(*rig.Host) netip.Addr{
		"IPv4": func(h *rig.Host) netip.Addr { return h.IP },
		"IPv6": func(h *rig.Host) netip.Addr { return h.IP6 },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			node := rig.NewNode(t)
			remote := node.Remote()
			listener := remote.Listen(wiretapPort)
			addVXLAN(t, node.Host, underlay(remote), nearEnd)
			addVXLAN(t, remote, underlay(node.Host), farEnd)
			addChain(t, node.Host, filterInput, append(nftState(expr.CtStateBitESTABLISHED), nftAccept...))
			addForeignFilter(t, node.Host, "vxlan", 0)
			node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
			node.Start(rig.NeverStalls)
			a := node.Function("/fn/a")

			for _, far := range farEnd {
				client, server := wire(t, a, rig.Addr(far.Addr(), wiretapPort), listener)
				client.wantCharged(server) // this ends in a takeover
				client.wantCharged(server)
			}
		})
	}
}

func addVXLAN(t *testing.T, host *rig.Host, peer netip.Addr, addresses []netip.Prefix) {
	t.Helper()
	link := &netlink.Vxlan{LinkAttrs: netlink.LinkAttrs{Name: "vxlan", MTU: 1400}, VxlanId: 7, Group: peer.AsSlice(), Port: 4789}
	rig.Check(t, host.Netlink.LinkAdd(link))
	rig.Check(t, host.Netlink.LinkSetUp(link))
	for _, address := range addresses {
		rig.Check(t, host.Netlink.AddrAdd(link, &netlink.Addr{IPNet: sandbox.IPNet(address), Flags: unix.IFA_F_NODAD}))
	}
}

func linkNamed(t *testing.T, host *rig.Host, name string) netlink.Link {
	t.Helper()
	link, err := host.Netlink.LinkByName(name)
	rig.Check(t, err)
	return link
}

func addClsact(t *testing.T, host *rig.Host, link int) {
	t.Helper()
	rig.Check(t, host.Netlink.QdiscAdd(&netlink.Clsact{
		QdiscAttrs: netlink.QdiscAttrs{LinkIndex: link, Parent: netlink.HANDLE_CLSACT, Handle: netlink.MakeHandle(0xffff, 0)},
	}))
}

// addForeignFilter attaches another program's filter to an interface's egress. Like
// a CNI's, it has the first priority and ends the chain. It returns a function
// that tells how many packets with the mark the filter has seen.
func addForeignFilter(t *testing.T, host *rig.Host, name string, mark int32) func() uint64 {
	t.Helper()
	counter, err := ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.Array, KeySize: 4, ValueSize: 8, MaxEntries: 1})
	rig.Check(t, err)
	t.Cleanup(func() { counter.Close() })
	const markOffset = 8 // in struct __sk_buff
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{Type: ebpf.SchedCLS, Instructions: asm.Instructions{
		asm.LoadMem(asm.R2, asm.R1, markOffset, asm.Word),
		asm.JNE.Imm(asm.R2, mark, "pass"),
		asm.LoadMapValue(asm.R1, counter.FD(), 0),
		asm.Mov.Imm(asm.R2, 1),
		asm.StoreXAdd(asm.R1, asm.R2, asm.DWord),
		asm.Mov.Imm(asm.R0, int32(netlink.TC_ACT_OK)).WithSymbol("pass"),
		asm.Return(),
	}})
	rig.Check(t, err)
	defer program.Close()

	index := linkNamed(t, host, name).Attrs().Index
	addClsact(t, host, index)
	rig.Check(t, host.Netlink.FilterAdd(&netlink.BpfFilter{
		FilterAttrs: netlink.FilterAttrs{LinkIndex: index, Parent: netlink.HANDLE_MIN_EGRESS, Handle: 1, Priority: 1, Protocol: unix.ETH_P_ALL},
		Fd:          program.FD(), Name: "foreign", DirectAction: true,
	}))
	return func() (packets uint64) {
		rig.Check(t, counter.Lookup(uint32(0), &packets))
		return packets
	}
}

func TestAnotherProgramsFilterMarkAndRuleKeepWorking(t *testing.T) {
	t.Parallel()
	const mark = 0x4
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	a := node.Function("/fn/a")
	marked := rig.Sockopt(unix.SOL_SOCKET, unix.SO_MARK, mark)
	seen := addForeignFilter(t, node.Host, "eth0", mark)
	// Only sockets with the mark have a route to the server.
	rule := netlink.NewRule()
	rule.Priority, rule.Type, rule.Mark, rule.Mask = 200, unix.RTN_PROHIBIT, 0, new(uint32(mark))
	rule.Dst = sandbox.IPNet(netip.PrefixFrom(netip.MustParseAddrPort(api.Addr).Addr(), 32))
	rig.Check(t, node.Netlink.RuleAdd(rule))
	if _, err := a.TryGet(api.URL, rig.Untraced); err == nil {
		t.Fatal("the rule lets unmarked sockets through")
	}
	before := node.State()
	wantFiltered := func(when string, request func()) {
		t.Helper()
		packets := seen()
		request()
		if seen() == packets {
			t.Errorf("%s, the other filter saw no packet with its mark", when)
		}
	}

	agent := node.Start()
	wantFiltered("under the agent", func() { wantGuarded(t, a, api.URL, marked) })
	wantFiltered("for another cgroup", func() { node.Function("/other").Get(api.URL, rig.Untraced, marked) })
	agent.Stop()
	node.CLI("uninstall")

	wantFiltered("afterwards", func() { a.Get(api.URL, rig.Untraced, marked) })
	rig.Equal(t, "changes", before.Changes(node.State()), "")
}

func TestAFunctionGainsNothingBySettingOurMark(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	node.Start("--mark", "0x40")
	a := node.Container("/fn/a")
	wantGuarded(t, a, api.URL)

	trace := rig.NewTrace()
	rig.Equal(t, "admitted", a.Admitted(2, api.URL, trace), 2)
	// Its connection may fail: the bit is ours.
	if reply, err := a.TryGet(api.URL, trace, rig.Sockopt(unix.SOL_SOCKET, unix.SO_MARK, 0x40)); err == nil {
		rig.Refused(t, reply)
	}
	rig.Equal(t, "requests upstream", api.Requests(), 4)
}
