package e2e

import (
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"egress-guard/tests/rig"
	"egress-guard/userspace/cli/sandbox"
)

func TestOthersPacketsWithOurMarkBitAreUntouched(t *testing.T) {
	t.Parallel()
	const ciliumWireGuard, ours = 0x1e00, 0x1000
	node := rig.NewNode(t)
	remote := node.Remote()
	api, local, peer := remote.Serve(8080, nil), node.Serve(8081, nil), remote.ListenUDP(51871)
	// NAT needs connection tracking, so a packet that we hide from it goes astray.
	addChain(t, node.Host, natOutput,
		nftTranslate(80, expr.NATTypeDestNAT, remote.IP, 8080, 8080),
		nftTranslate(81, expr.NATTypeDestNAT, node.IP, 8081, 8081))
	addChain(t, node.Host, filterInput, append(nftState(expr.CtStateBitUNTRACKED), append(nftMeta(expr.MetaKeyL4PROTO, unix.IPPROTO_UDP), nftDrop...)...))
	localPeer, plain := node.ListenUDP(51871), remote.Listen(wiretapPort)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	other := node.Function("/other")

	lowPorts := []int{1, 2, 3, 5, 7, 9} // among the relays' ports, but none that one of them may have taken
	wantUntouched := func() {
		t.Helper()
		for _, mark := range []int{ciliumWireGuard, ours} {
			marked := rig.Sockopt(unix.SOL_SOCKET, unix.SO_MARK, mark)
			for address, listener := range map[string]*net.UDPConn{remote.Addr(51871): peer, remote.Addr6(51871): peer, node.Addr(51871): localPeer} {
				conn, err := other.TryDial(rig.Context(t), "udp", address, marked)
				rig.Check(t, err)
				_, err = conn.Write([]byte("x"))
				rig.Check(t, errors.Join(err, conn.Close(), listener.SetDeadline(time.Now().Add(rig.Patience))))
				_, err = listener.Read(make([]byte, 1))
				rig.Check(t, err)
			}
			rig.Equal(t, "admitted to "+api.URL, other.Admitted(1, "http://"+remote.Addr(80), rig.Untraced, marked), 1)
			rig.Equal(t, "admitted to "+local.URL, other.Admitted(1, "http://"+node.Addr(81), rig.Untraced, marked), 1)
			// A relay's sockets have such ports. So has any socket that aborts, which gives up its port first.
			lowPort := lowPorts[0]
			lowPorts = lowPorts[1:]
			for _, options := range [][]rig.DialOption{{marked}, {marked, rig.Source(node.IP, lowPort)}} {
				client, server := wire(t, other, remote.Addr(wiretapPort), plain, options...)
				client.say(server, "hello")
				rig.Check(t, server.SetKeepAlive(false)) // a probe would earn a reset of its own
				rig.Check(t, errors.Join(client.SetLinger(0), client.Close()))
				server.wantEnd(unix.ECONNRESET)
			}
		}
		// Our settings of lo must not open the node's loopback, or its own address, to the network.
		for src, dst := range map[netip.Addr]netip.Addr{remote.IP: loopbackAddr, node.IP: node.IP} {
			if route, err := node.Netlink.RouteGetWithOptions(dst.AsSlice(), &netlink.RouteGetOptions{Iif: "eth0", SrcAddr: src.AsSlice()}); err == nil {
				t.Errorf("eth0 takes packets from %s to %s: %v", src, dst, route)
			}
		}
	}

	wantUntouched()
	agent := node.Start()
	a := node.Function("/fn/a")
	for _, url := range []string{"http://" + remote.Addr(80), "http://" + node.Addr(81)} {
		wantGuarded(t, a, url, rig.Sockopt(unix.SOL_SOCKET, unix.SO_MARK, ciliumWireGuard))
	}
	wantUntouched()
	agent.Signal(syscall.SIGKILL)
	agent.Wait()
	wantUntouched()
}

// foreignProgram loads a program of another's, which the test's end unloads.
func foreignProgram(t *testing.T, spec ebpf.ProgramSpec, verdict int32) *ebpf.Program {
	t.Helper()
	spec.Instructions = append(spec.Instructions, asm.Mov.Imm(asm.R0, verdict).WithSymbol("end"), asm.Return())
	program, err := ebpf.NewProgram(&spec)
	rig.Check(t, err)
	t.Cleanup(func() { program.Close() })
	return program
}

// jumpTheQueue puts a program that ends the chain first on one side of eth0, by
// TCX if the kernel has it. It returns a function that tells whether it still is.
func jumpTheQueue(t *testing.T, host *rig.Host, attach ebpf.AttachType, parent uint32) (first func() bool) {
	t.Helper()
	program := foreignProgram(t, ebpf.ProgramSpec{Name: "pass_all", Type: ebpf.SchedCLS}, int32(netlink.TC_ACT_OK))
	eth0 := linkNamed(t, host, "eth0")
	var attached link.Link
	err := host.Do(func() (err error) {
		attached, err = link.AttachTCX(link.TCXOptions{Interface: eth0.Attrs().Index, Program: program, Attach: attach, Anchor: link.Head()})
		return err
	})
	if errors.Is(err, ebpf.ErrNotSupported) {
		// Of the filters with one priority, the newest runs first.
		rig.Check(t, host.Netlink.FilterAdd(&netlink.BpfFilter{
			FilterAttrs: netlink.FilterAttrs{LinkIndex: eth0.Attrs().Index, Parent: parent, Priority: 1, Protocol: unix.ETH_P_ALL},
			Fd:          program.FD(), Name: "pass_all", DirectAction: true,
		}))
		return func() bool {
			filters, err := host.Netlink.FilterList(eth0, parent)
			rig.Check(t, err)
			return filters[0].(*netlink.BpfFilter).Name == "pass_all"
		}
	}
	rig.Check(t, err)
	t.Cleanup(func() { attached.Close() })
	info, err := attached.Info()
	rig.Check(t, err)
	return func() bool { return firstInTCX(t, host, attach).ID == info.Program }
}

func firstInTCX(t *testing.T, host *rig.Host, attach ebpf.AttachType) *link.AttachedProgram {
	t.Helper()
	eth0 := linkNamed(t, host, "eth0").Attrs().Index
	var chain *link.QueryResult
	rig.Check(t, host.Do(func() (err error) {
		chain, err = rig.QueryPrograms(eth0, attach)
		return err
	}))
	return &chain.Programs[0]
}

func TestOurTCProgramsArePutFirstAgain(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	a := node.Function("/fn/a")
	agent := node.Start()
	relayed := a.Open(api.Addr).Relay()

	for range 2 {
		egress := jumpTheQueue(t, node.Host, ebpf.AttachTCXEgress, netlink.HANDLE_MIN_EGRESS)
		ingress := jumpTheQueue(t, node.Host, ebpf.AttachTCXIngress, netlink.HANDLE_MIN_INGRESS)
		rig.Eventually(t, "ours are first", func() bool { return !egress() && !ingress() })
		wantGuarded(t, a, api.URL)
		rig.Equal(t, "a relayed request", relayed.Get("/", rig.NewTrace()).Status, 200)
	}
	agent.AwaitOutput("pass_all")
	rig.Equal(t, "guarded", attachmentOf(t, node, "a").Guarded, true)
}

// Without TCX nothing can go ahead of a filter of another kind with the first priority.
func TestAFilterThatCannotBePassedIsNamed(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	eth0 := linkNamed(t, node.Host, "eth0").Attrs().Index
	addClsact(t, node.Host, eth0)
	rig.Check(t, node.Netlink.FilterAdd(&netlink.U32{
		FilterAttrs: netlink.FilterAttrs{LinkIndex: eth0, Parent: netlink.HANDLE_MIN_EGRESS, Priority: 1, Protocol: unix.ETH_P_ALL},
		ClassId:     1,
	}))
	a := node.Function("/fn/a")
	node.Start()

	if got := attachmentOf(t, node, "a"); got.Namespaces[0].Interfaces[0] == "eth0 (tcx)" {
		wantGuarded(t, a, api.URL)
	} else if got.Guarded || !strings.Contains(got.Reason, "the u32 filter of priority 1 runs before our program on eth0") {
		t.Errorf("status: %+v", got)
	}
}

func TestARemovedTCProgramIsPutBack(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	a := node.Function("/fn/a")
	node.Start()
	eth0 := linkNamed(t, node.Host, "eth0")

	if filters, _ := node.Netlink.FilterList(eth0, netlink.HANDLE_MIN_EGRESS); len(filters) > 0 {
		rig.Check(t, node.Netlink.FilterDel(filters[0]))
	} else {
		id, _ := firstInTCX(t, node.Host, ebpf.AttachTCXEgress).LinkID()
		ours, err := link.NewFromID(id)
		rig.Check(t, err)
		rig.Check(t, errors.Join(ours.Detach(), ours.Close()))
	}
	rig.Eventually(t, "calls are refused again", func() bool { return a.Admitted(3, api.URL, rig.NewTrace()) == 2 })
}

// balance attaches a socket load balancer, as Cilium and Calico do: in connect(), it
// gives a connection to the service the backend's address and port.
func balance(t *testing.T, cgroup sandbox.Cgroup, service, backend netip.AddrPort) {
	t.Helper()
	const ipv4, ipv6, port = 4, 8, 24 // in struct bpf_sock_addr
	attach, at := ebpf.AttachCGroupInet4Connect, int16(ipv4)
	if service.Addr().Is6() {
		attach, at = ebpf.AttachCGroupInet6Connect, ipv6
	}
	var tests, stores asm.Instructions
	replace := func(offset int16, from, to []byte) {
		word := func(b []byte) int32 { return int32(binary.NativeEndian.Uint32(b)) }
		tests = append(tests, asm.LoadMem(asm.R2, asm.R1, offset, asm.Word), asm.JNE.Imm32(asm.R2, word(from), "end"))
		stores = append(stores, asm.Mov.Imm(asm.R2, word(to)), asm.StoreMem(asm.R1, offset, asm.R2, asm.Word))
	}
	for i := 0; i < service.Addr().BitLen()/8; i += 4 {
		replace(at+int16(i), service.Addr().AsSlice()[i:], backend.Addr().AsSlice()[i:])
	}
	replace(port, append(nftPort(service.Port()), 0, 0), append(nftPort(backend.Port()), 0, 0))

	spec := ebpf.ProgramSpec{Name: "balance", Type: ebpf.CGroupSockAddr, AttachType: attach, Instructions: append(tests, stores...)}
	attached, err := link.AttachCgroup(link.CgroupOptions{Path: string(cgroup), Attach: attach, Program: foreignProgram(t, spec, 1)})
	rig.Check(t, err)
	t.Cleanup(func() { attached.Close() })
}

func TestAProgramThatHoldsACgroupHookAloneIsNamed(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	below := string(node.MakeCgroup("/below"))
	cgroup, err := os.Open(string(node.Cgroup))
	rig.Check(t, err)
	defer cgroup.Close()
	program := foreignProgram(t, ebpf.ProgramSpec{Name: "old_firewall", Type: ebpf.CGroupSKB}, 1)

	// To attach below a program that allows it would turn that program off.
	for flags, commands := range map[uint32][]string{0: {"doctor", "run"}, unix.BPF_F_ALLOW_OVERRIDE: {"run"}} {
		rig.Check(t, link.RawAttachProgram(link.RawAttachProgramOptions{
			Target: int(cgroup.Fd()), Program: program, Attach: ebpf.AttachCGroupInetEgress, Flags: flags,
		}))
		for _, command := range commands {
			result := node.TryCLI(command, "--cgroup-root", below)
			says := result.Stdout + result.Stderr
			if result.Code != 1 || !strings.Contains(says, "old_firewall") || !strings.Contains(says, "egress hook of "+string(node.Cgroup)+" ") {
				t.Errorf("%s, with flags %d: %+v", command, flags, result)
			}
		}
		rig.Check(t, link.RawDetachProgram(link.RawDetachProgramOptions{Target: int(cgroup.Fd()), Program: program, Attach: ebpf.AttachCGroupInetEgress}))
	}
}
