package e2e

import (
	"net/netip"
	"slices"
	"testing"

	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"

	"egress-guard/tests/rig"
)

// The agent adds its output chain only to a namespace that uses netfilter.

func hasOutputChain(host *rig.Host) bool {
	return slices.Contains(host.State(), "nftables chain egress_guard/output with 2 rules")
}

func TestANamespaceWithoutNetfilterGetsNoOutputChain(t *testing.T) {
	t.Parallel()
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

func TestARelayedConnectionOutlivesTheStartOfNAT(t *testing.T) {
	t.Parallel()
	w := newWiretap(t, rig.NeverStalls)
	host := w.function.Host
	client, server := w.connectRelayed()
	client6, server6 := wire(t, w.function, w.remote.Addr6(wiretapPort), w.listener)
	client6.wantCharged(server6)
	pairs := [][2]*wireEnd{{client, server}, {client6, server6}}

	// The rules would not harm a connection with no guard.
	w.agent.Freeze()
	addChain(t, host, natPostrouting, nftMasquerade(host.IP), nftMasquerade(host.IP6))
	request := tracedGet(rig.NewTrace())
	for _, ends := range pairs {
		timeouts := host.TCPCounter("TCPTimeouts")
		ends[0].send(request)
		rig.Eventually(t, "an acknowledgement is lost", func() bool { return host.TCPCounter("TCPTimeouts") > timeouts })
	}
	w.agent.Thaw()

	for _, ends := range pairs {
		ends[1].want(request)
		ends[1].say(ends[0], plainOK)
		ends[0].wantCharged(ends[1])
	}
}

// nftMasquerade gives ip to all packets of its family.
func nftMasquerade(ip netip.Addr) nftRule {
	return append(nftMeta(expr.MetaKeyNFPROTO, nftFamily(ip)),
		&expr.Immediate{Register: 1, Data: ip.AsSlice()},
		&expr.NAT{Type: expr.NATTypeSourceNAT, Family: uint32(nftFamily(ip)), RegAddrMin: 1})
}
