package e2e

import (
	"context"
	"encoding/binary"
	"errors"
	"net/http"
	"net/netip"
	"slices"
	"syscall"
	"testing"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"egress-guard/tests/rig"
)

// nftRule is a rule, or a part of one.
type nftRule = []expr.Any

// addChain adds a base chain to a table that is not the agent's.
func addChain(t *testing.T, host *rig.Host, chain nftables.Chain, rules ...nftRule) {
	t.Helper()
	conn, err := nftables.New(nftables.WithNetNSFd(host.FD()))
	rig.Check(t, err)
	added := conn.AddChain(foreign(conn, chain))
	for _, rule := range rules {
		conn.AddRule(&nftables.Rule{Table: added.Table, Chain: added, Exprs: rule})
	}
	rig.Check(t, conn.Flush())
}

func foreign(conn *nftables.Conn, chain nftables.Chain) *nftables.Chain {
	chain.Table = conn.AddTable(&nftables.Table{Family: nftables.TableFamilyINet, Name: "foreign"})
	return &chain
}

var (
	natOutput      = nftables.Chain{Name: "dnat", Type: nftables.ChainTypeNAT, Hooknum: nftables.ChainHookOutput, Priority: nftables.ChainPriorityNATDest}
	natPrerouting  = nftables.Chain{Name: "dnat-in", Type: nftables.ChainTypeNAT, Hooknum: nftables.ChainHookPrerouting, Priority: nftables.ChainPriorityNATDest}
	natPostrouting = nftables.Chain{Name: "snat", Type: nftables.ChainTypeNAT, Hooknum: nftables.ChainHookPostrouting, Priority: nftables.ChainPriorityNATSource}
	filterInput    = nftables.Chain{Name: "input", Hooknum: nftables.ChainHookInput, Priority: nftables.ChainPriorityFilter}
	filterOutput   = nftables.Chain{Name: "output", Hooknum: nftables.ChainHookOutput, Priority: nftables.ChainPriorityFilter}
	filterForward  = nftables.Chain{Name: "forward", Hooknum: nftables.ChainHookForward, Priority: nftables.ChainPriorityFilter}

	nftAccept = nftRule{&expr.Verdict{Kind: expr.VerdictAccept}}
	nftDrop   = nftRule{&expr.Verdict{Kind: expr.VerdictDrop}}
	nftReset  = nftRule{&expr.Reject{Type: unix.NFT_REJECT_TCP_RST}}
)

func nftMeta(key expr.MetaKey, value ...byte) nftRule {
	return nftRule{&expr.Meta{Key: key, Register: 1}, &expr.Cmp{Register: 1, Data: value}}
}

func nftField(base expr.PayloadBase, offset uint32, value []byte) nftRule {
	return nftRule{
		&expr.Payload{DestRegister: 1, Base: base, Offset: offset, Len: uint32(len(value))},
		&expr.Cmp{Register: 1, Data: value},
	}
}

func nftPort(port uint16) []byte { return binary.BigEndian.AppendUint16(nil, port) }

func nftFamily(ip netip.Addr) byte {
	if ip.Is4() {
		return unix.NFPROTO_IPV4
	}
	return unix.NFPROTO_IPV6
}

func nftToPort(port uint16) nftRule {
	return slices.Concat(nftMeta(expr.MetaKeyL4PROTO, unix.IPPROTO_TCP), nftField(expr.PayloadBaseTransportHeader, 2, nftPort(port)))
}

func nftFrom(ip netip.Addr) nftRule {
	offset := map[bool]uint32{true: 12, false: 8}[ip.Is4()]
	return slices.Concat(nftMeta(expr.MetaKeyNFPROTO, nftFamily(ip)), nftField(expr.PayloadBaseNetworkHeader, offset, ip.AsSlice()))
}

func nftState(bits uint32) nftRule {
	return nftRule{
		&expr.Ct{Key: expr.CtKeySTATE, Register: 1},
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: binary.NativeEndian.AppendUint32(nil, bits), Xor: make([]byte, 4)},
		&expr.Cmp{Op: expr.CmpOpNeq, Register: 1, Data: make([]byte, 4)},
	}
}

// nftTranslate rewrites what goes to a port, to an address and a range of ports.
func nftTranslate(port uint16, kind expr.NATType, ip netip.Addr, low, high uint16) nftRule {
	return slices.Concat(nftMeta(expr.MetaKeyNFPROTO, nftFamily(ip)), nftToPort(port), nftRule{
		&expr.Immediate{Register: 1, Data: ip.AsSlice()},
		&expr.Immediate{Register: 2, Data: nftPort(low)},
		&expr.Immediate{Register: 3, Data: nftPort(high)},
		&expr.NAT{Type: kind, Family: uint32(nftFamily(ip)), RegAddrMin: 1, RegProtoMin: 2, RegProtoMax: 3},
	})
}

func TestServiceAddressesAndMasqueradingKeepWorking(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	remote := node.Remote()
	remote.Serve(8080, nil)
	masked := remote.Serve(8081, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if from := netip.MustParseAddrPort(r.RemoteAddr); from.Port() >= 3000 || from.Addr() != node.IP && from.Addr() != node.IP6 {
			http.Error(w, "not translated: "+r.RemoteAddr, http.StatusForbidden)
		}
	}))
	node.Serve(8082, nil)

	// As kube-proxy and Docker set it up. The service's own address answers nothing.
	var dnat, snat []nftRule
	for _, ips := range [][2]netip.Addr{{node.IP, remote.IP}, {node.IP6, remote.IP6}} {
		dnat = append(dnat,
			nftTranslate(80, expr.NATTypeDestNAT, ips[1], 8080, 8080),
			nftTranslate(81, expr.NATTypeDestNAT, ips[1], 8081, 8081),
			nftTranslate(82, expr.NATTypeDestNAT, ips[0], 8082, 8082))
		snat = append(snat, nftTranslate(8081, expr.NATTypeSourceNAT, ips[0], 2000, 2999))
	}
	addChain(t, node.Host, natOutput, dnat...)
	addChain(t, node.Host, natPrerouting, dnat...)
	addChain(t, node.Host, natPostrouting, snat...)
	node.Policy("a.yaml", rig.Policy("a", "/fn", twoEach))
	node.Start()

	for _, f := range []*rig.Function{node.Function("/fn/host"), node.Container("/fn/container")} {
		wantGuarded(t, f, masked.URL)
		wantGuarded(t, f, masked.URL6)
		for port := 80; port <= 82; port++ {
			wantGuarded(t, f, "http://"+rig.Addr(rig.Silent, port))
			wantGuarded(t, f, "http://"+rig.Addr(rig.Silent6, port))
		}
	}
}

func TestTheNodesFirewallStillTellsContainersApart(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	remote := node.Remote()
	rejected, dropped := remote.Serve(80, nil), remote.Serve(81, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn", twoEach))
	node.Start()
	blocked, free := node.Container("/fn/blocked"), node.Container("/fn/free")
	for _, ip := range []netip.Addr{blocked.Host.IP, blocked.Host.IP6} {
		addChain(t, node.Host, filterForward,
			slices.Concat(nftFrom(ip), nftToPort(80), nftReset),
			slices.Concat(nftFrom(ip), nftToPort(81), nftDrop))
	}

	rig.Equal(t, "the server's view", free.Get(rejected.URL, rig.NewTrace()).Body, free.Host.IP.String())
	rig.Equal(t, "the server's view", free.Get(dropped.URL6, rig.NewTrace()).Body, free.Host.IP6.String())
	for _, address := range []string{rejected.Addr, rejected.Addr6} {
		wantDialError(t, blocked, address, syscall.ECONNREFUSED)
	}

	// Silence lasts as long as the client cares to wait: here, one retransmission.
	for _, address := range []string{dropped.Addr, dropped.Addr6} {
		ctx, giveUp := context.WithCancel(rig.Context(t))
		retransmitted := blocked.Host.TCPCounter("TCPSynRetrans")
		outcome := make(chan error, 1)
		go func() {
			_, err := blocked.TryDial(ctx, "tcp", address)
			outcome <- err
		}()
		rig.Eventually(t, "the client tries again", func() bool {
			return len(outcome) > 0 || blocked.Host.TCPCounter("TCPSynRetrans") > retransmitted
		})
		giveUp()
		if err := <-outcome; !errors.Is(err, context.Canceled) {
			t.Errorf("connect to %s: got %v, want silence", address, err)
		}
	}
}

func TestAStatefulFirewallAndStrictReversePathsBesideTheFunction(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	remote := node.Remote()
	allowed, forbidden := remote.Serve(80, nil), remote.Serve(81, nil)
	loopback := binary.NativeEndian.AppendUint32(nil, 1)
	known := slices.Concat(nftState(expr.CtStateBitESTABLISHED|expr.CtStateBitRELATED), nftAccept)
	invalid := slices.Concat(nftState(expr.CtStateBitINVALID), nftDrop)
	addChain(t, node.Host, filterInput, slices.Concat(nftMeta(expr.MetaKeyIIF, loopback...), nftAccept), known, nftDrop)
	addChain(t, node.Host, filterOutput, slices.Concat(nftMeta(expr.MetaKeyOIF, loopback...), nftAccept), known, invalid,
		slices.Concat(nftToPort(80), nftAccept), slices.Concat(nftToPort(81), nftReset), nftDrop)
	rig.Check(t, node.Sysctl("ipv4/conf/all/rp_filter", "1"))
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	node.Start()
	a := node.Function("/fn/a")

	wantGuarded(t, a, allowed.URL)
	wantGuarded(t, a, allowed.URL6)
	wantDialError(t, a, forbidden.Addr, syscall.ECONNREFUSED)
}

func TestAFlushedRulesetIsRestored(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	remote := node.Remote()
	api := remote.Serve(8080, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	addChain(t, node.Host, filterOutput)
	node.Start()
	a := node.Function("/fn/a")
	wantGuarded(t, a, api.URL)
	rig.Equal(t, "our chain", hasOutputChain(node.Host), true)
	guarded := node.State()

	// As a reload of nftables.service does.
	conn, err := nftables.New(nftables.WithNetNSFd(node.FD()))
	rig.Check(t, err)
	conn.FlushRuleset()
	conn.AddChain(foreign(conn, filterOutput))
	rig.Check(t, conn.Flush())

	rig.Await(t, "changes", func() string { return guarded.Changes(node.State()) }, "")
	addChain(t, node.Host, natOutput, nftTranslate(80, expr.NATTypeDestNAT, remote.IP, 8080, 8080))
	wantGuarded(t, a, "http://"+rig.Addr(rig.Silent, 80))
}

// After a refusal the two ends of a connection count their bytes differently. If both are
// local, connection tracking sees the packets of both.
func TestAFirewallThatDropsInvalidPacketsOnLoopback(t *testing.T) {
	t.Parallel()
	w := newWiretap(t)
	host := w.function.Host
	invalid := slices.Concat(nftState(expr.CtStateBitINVALID), nftDrop)
	addChain(t, host, filterInput, invalid)
	addChain(t, host, filterOutput, invalid)
	addChain(t, host, natOutput, nftTranslate(80, expr.NATTypeDestNAT, host.IP, wiretapPort, wiretapPort))
	listener := host.Listen(wiretapPort)

	for _, address := range []string{host.Addr(wiretapPort), host.Addr6(wiretapPort), rig.Addr(rig.Silent, 80)} {
		t.Log(address)
		wantEveryEndPassedOn(t, func() (client, server *wireEnd, spent rig.Trace) {
			client, server, spent = w.wireRefused(w.function, address, listener)
			client.wantRefused(server, spent)
			return client, server, spent
		})
	}
	rig.Await(t, "open connections", w.agent.OpenConnections, 0)
}
