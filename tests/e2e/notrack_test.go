package e2e

import (
	"encoding/binary"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"egress-guard/tests/rig"
)

// The agent adds its output chain only to a namespace that uses netfilter.

// needNoSELinux is for tests that start from a namespace without netfilter.
func needNoSELinux(t *testing.T) {
	t.Helper()
	filesystems, err := os.ReadFile("/proc/filesystems")
	rig.Check(t, err)
	if strings.Contains(string(filesystems), "selinuxfs") {
		t.Fatal("SELinux has netfilter hooks in every namespace: boot without it, or use make test-vm")
	}
}

func hasOutputChain(host *rig.Host) bool {
	return slices.Contains(host.State(), "nftables chain egress_guard/output with 2 rules")
}

func TestANamespaceWithoutNetfilterGetsNoOutputChain(t *testing.T) {
	t.Parallel()
	needNoSELinux(t)
	w := newWiretap(t)
	host := w.function.Host
	addChain(t, w.node.Host, filterOutput)

	w.connectRelayed()
	client, server := wire(t, w.function, host.Addr(wiretapPort), host.Listen(wiretapPort))
	client.wantCharged(server)

	rig.Await(t, "our chain on the node", func() bool { return hasOutputChain(w.node.Host) }, true)
	rig.Equal(t, "our chain in the container", hasOutputChain(host), false)
}

func TestANewConnectionWaitsForTheChainWhenNATBegins(t *testing.T) {
	t.Parallel()
	needNoSELinux(t)
	w := newWiretap(t, rig.NeverStalls)
	host := w.function.Host
	api := host.Serve(8080, nil)
	wantGuarded(t, w.function, api.URL)

	w.agent.Freeze()
	addChain(t, host, natOutput, nftTranslate(80, expr.NATTypeDestNAT, host.IP, 8080, 8080))
	dialled := make(chan error, 1)
	go func() {
		conn, err := w.function.TryDial(rig.Context(t), "tcp", rig.Addr(rig.Silent, 80))
		if err == nil {
			conn.Close()
		}
		dialled <- err
	}()
	rig.Eventually(t, "the SYN is held", func() bool { return len(host.Sockets(netlink.TCP_SYN_SENT)) > 0 })
	w.agent.Thaw()

	rig.Check(t, <-dialled)
	rig.Equal(t, "our chain", hasOutputChain(host), true)
	wantGuarded(t, w.function, "http://"+rig.Addr(rig.Silent, 80))
}

// None of these rules would harm a connection with no guard.
func TestARelayedConnectionOutlivesTheStartOfNAT(t *testing.T) {
	t.Parallel()
	needNoSELinux(t)
	w := newWiretap(t, rig.NeverStalls)
	host, local := w.function.Host, w.function.Host.Listen(wiretapPort)
	var pairs [][2]*wireEnd
	for address, listener := range map[string]net.Listener{
		w.remote.Addr(wiretapPort): w.listener, w.remote.Addr6(wiretapPort): w.listener, host.Addr(wiretapPort): local,
	} {
		client, server := wire(t, w.function, address, listener)
		client.wantCharged(server)
		pairs = append(pairs, [2]*wireEnd{client, server})
	}

	w.agent.Freeze()
	mangleOutput := nftables.Chain{Name: "mangle", Hooknum: nftables.ChainHookOutput, Priority: nftables.ChainPriorityMangle}
	addChain(t, host, mangleOutput, nftRule{
		&expr.Immediate{Register: 1, Data: binary.NativeEndian.AppendUint32(nil, 0x4000)},
		&expr.Meta{Key: expr.MetaKeyMARK, SourceRegister: true, Register: 1},
		&expr.Meta{Key: expr.MetaKeyPRIORITY, SourceRegister: true, Register: 1},
	})
	// These send the relays' IPv4 packets out of the namespace.
	rig.Check(t, host.Sysctl("ipv4/conf/all/route_localnet", "1"))
	addChain(t, host, natOutput,
		slices.Concat(nftToPort(wiretapPort), nftAccept),
		slices.Concat(nftField(expr.PayloadBaseTransportHeader, 0, nftPort(wiretapPort)), nftAccept),
		nftNAT(expr.NATTypeDestNAT, w.remote.IP))
	addChain(t, host, natPostrouting, nftNAT(expr.NATTypeSourceNAT, host.IP), nftNAT(expr.NATTypeSourceNAT, host.IP6))
	var requests []string
	for i, ends := range pairs {
		requests = append(requests, tracedGet(rig.NewTrace()))
		ends[0].send(requests[i])
	}
	for _, ends := range pairs {
		rig.Eventually(t, "the relay's acknowledgement is lost", func() bool { return hasRepeated(t, ends[0]) })
	}
	w.agent.Thaw()

	for i, ends := range pairs {
		ends[1].want(requests[i])
		ends[1].say(ends[0], plainOK)
		ends[0].wantCharged(ends[1])
	}
}

// A namespace that never gets the chain is like one that cannot be prepared. One that has had it
// stays guarded, as after any failed repair.
func TestANamespaceThatRefusesTheChain(t *testing.T) {
	t.Parallel()
	needNoSELinux(t)
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("all.yaml", rig.Policy("", "/fn/*", twoEach))
	node.Start()
	never, once := node.Container("/fn/never"), node.Container("/fn/once")
	addChain(t, once.Host, filterOutput)

	for name, f := range map[string]*rig.Function{"/fn/never": never, "/fn/once": once} {
		wantGuarded(t, f, api.URL)
		conn, err := nftables.New(nftables.WithNetNSFd(f.Host.FD()))
		rig.Check(t, err)
		clash := filterOutput // it has our chain's name, and another priority
		clash.Table = &nftables.Table{Family: nftables.TableFamilyINet, Name: "egress_guard"}
		conn.DelTable(clash.Table)
		conn.AddTable(clash.Table)
		conn.AddChain(&clash)
		rig.Check(t, conn.Flush())
		rig.Eventually(t, "status names the cause", func() bool { return strings.Contains(attachmentOf(t, node, name).Reason, "nftables") })
	}
	wantUnguarded(t, never, api.URL)
	wantGuarded(t, once, api.URL)
}

func hasRepeated(t *testing.T, e *wireEnd) bool {
	raw, err := e.SyscallConn()
	rig.Check(t, err)
	var info *unix.TCPInfo
	rig.Check(t, raw.Control(func(fd uintptr) { info, err = unix.GetsockoptTCPInfo(int(fd), unix.SOL_TCP, unix.TCP_INFO) }))
	rig.Check(t, err)
	return info.Retransmits > 0
}

// nftNAT gives ip to all packets of its family.
func nftNAT(kind expr.NATType, ip netip.Addr) nftRule {
	return append(nftMeta(expr.MetaKeyNFPROTO, nftFamily(ip)),
		&expr.Immediate{Register: 1, Data: ip.AsSlice()},
		&expr.NAT{Type: kind, Family: uint32(nftFamily(ip)), RegAddrMin: 1})
}
