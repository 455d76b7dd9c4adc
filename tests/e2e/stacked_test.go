//go:build vm

package e2e

import (
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"testing"

	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"egress-guard/tests/rig"
	"egress-guard/userspace/cli/sandbox"
)

// Where one interface stands on another, a packet meets our program at both, still with its
// socket. In these tests it is tracked on the way, and another filter wipes the note that we left
// on it. They need modules that many hosts lack, so only the VMs run them.

func TestIPVLANCarriesDirectAndRelayedConnections(t *testing.T) {
	t.Parallel()
	node, remote, lower := nodeWithLowerLink(t)
	a := node.Container("/fn/a")
	for _, host := range []*rig.Host{a.Host, node.Host} { // the node reaches the container only by one of its own
		rig.Check(t, node.Netlink.LinkAdd(&netlink.IPVlan{
			LinkAttrs: netlink.LinkAttrs{Name: "upper", ParentIndex: lower.Attrs().Index, Namespace: netlink.NsFd(host.FD())},
			Mode:      netlink.IPVLAN_MODE_L3S,
		}))
	}
	gateway := netip.MustParsePrefix("10.200.0.3/24") // in this mode only the lower link answers ARP
	container, back := netlink.NewIPNet(nearEnd[0].Addr().AsSlice()), linkNamed(t, node.Host, "upper")
	rig.Check(t, errors.Join(
		node.Netlink.AddrAdd(lower, &netlink.Addr{IPNet: sandbox.IPNet(gateway)}),
		node.Netlink.LinkSetUp(back),
		node.Netlink.RouteAdd(&netlink.Route{Dst: container, LinkIndex: back.Attrs().Index}),
		remote.Netlink.RouteAdd(&netlink.Route{Dst: container, Gw: gateway.Addr().AsSlice()}),
	))
	raiseUpperLink(t, a.Host)
	addForeignFilter(t, a.Host, "upper", 0)
	node.Start(rig.NeverStalls)

	listener := remote.Listen(wiretapPort)
	wantRelayed(t, node.Function("/fn/b"), farEnd[0], listener) // so the node's links have our program too
	wantRelayed(t, a, farEnd[0], listener)
	wantRelayed(t, a, gateway, node.Listen(wiretapPort)) // this goes on by the node's lo
}

func TestAnInterfaceThatTracksInTCCarriesDirectAndRelayedConnections(t *testing.T) {
	t.Parallel()
	node, remote, lower := nodeWithLowerLink(t)
	rig.Check(t, node.Netlink.LinkAdd(&netlink.Macvlan{LinkAttrs: netlink.LinkAttrs{Name: "upper", ParentIndex: lower.Attrs().Index}}))
	addTrackingFilter(t, node.Host, raiseUpperLink(t, node.Host))
	node.Start(rig.NeverStalls)

	wantRelayed(t, node.Function("/fn/a"), farEnd[0], remote.Listen(wiretapPort))
}

// nodeWithLowerLink returns a node that tracks connections, and whose link has no address yet.
// The remote has the farEnd.
func nodeWithLowerLink(t *testing.T) (*rig.Node, *rig.Host, netlink.Link) {
	t.Helper()
	node := rig.NewNode(t)
	node.Policy("all.yaml", rig.Policy("", "/fn/*", twoEach))
	addChain(t, node.Host, filterInput, append(nftState(expr.CtStateBitESTABLISHED), nftAccept...))
	remote := node.Remote()
	rig.Check(t, sandbox.Connect(
		sandbox.End{Host: node.Host.Host, Interface: "lower"},
		sandbox.End{Host: remote.Host, Interface: "lower", Addrs: farEnd},
	))
	return node, remote, linkNamed(t, node.Host, "lower")
}

func raiseUpperLink(t *testing.T, host *rig.Host) (index int) {
	t.Helper()
	link := linkNamed(t, host, "upper")
	rig.Check(t, host.Netlink.LinkSetUp(link))
	rig.Check(t, host.Netlink.AddrAdd(link, &netlink.Addr{IPNet: sandbox.IPNet(nearEnd[0])}))
	return link.Attrs().Index
}

func wantRelayed(t *testing.T, f *rig.Function, to netip.Prefix, listener net.Listener) {
	t.Helper()
	client, server := wire(t, f, rig.Addr(to.Addr(), wiretapPort), listener)
	client.wantCharged(server) // this ends in a takeover
	client.wantCharged(server)
}

// addTrackingFilter does `tc filter add dev LINK egress protocol ip prio 10 matchall action ct commit ok`.
// Package netlink has no type for that action.
func addTrackingFilter(t *testing.T, host *rig.Host, link int) {
	t.Helper()
	const priority, ctParameters, ctAction, commit = 10, 1, 3, 1 // the last three are from linux/tc_act/tc_ct.h
	addClsact(t, host, link)
	options := nl.NewRtAttr(nl.TCA_OPTIONS, nil)
	action := options.AddRtAttr(nl.TCA_MATCHALL_ACT, nil).AddRtAttr(1, nil)
	action.AddRtAttr(nl.TCA_ACT_KIND, nl.ZeroTerminated("ct"))
	ct := action.AddRtAttr(nl.TCA_ACT_OPTIONS|unix.NLA_F_NESTED, nil)
	parameters, err := binary.Append(nil, binary.NativeEndian, nl.TcGen{Action: int32(netlink.TC_ACT_OK)})
	rig.Check(t, err)
	ct.AddRtAttr(ctParameters, parameters)
	ct.AddRtAttr(ctAction, nl.Uint16Attr(commit))

	request := nl.NewNetlinkRequest(unix.RTM_NEWTFILTER, unix.NLM_F_CREATE|unix.NLM_F_ACK)
	ipv4 := binary.NativeEndian.Uint16(nl.BEUint16Attr(unix.ETH_P_IP))
	request.AddData(&nl.TcMsg{Ifindex: int32(link), Parent: netlink.HANDLE_MIN_EGRESS, Info: netlink.MakeHandle(priority, ipv4)})
	request.AddData(nl.NewRtAttr(nl.TCA_KIND, nl.ZeroTerminated("matchall")))
	request.AddData(options)
	rig.Check(t, host.Do(func() error {
		_, err := request.Execute(unix.NETLINK_ROUTE, 0)
		return err
	}))
}
