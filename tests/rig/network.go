package rig

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"egress-guard/userspace/cli/sandbox"
)

// The router drops what is sent to the silent addresses, and answers what is
// sent to the unreachable ones with ICMP.
var (
	Silent       = netip.MustParseAddr("10.255.0.1")
	Silent6      = netip.MustParseAddr("fd00:ff::1")
	Unreachable  = netip.MustParseAddr("10.255.0.2")
	Unreachable6 = netip.MustParseAddr("fd00:ff::2")
)

// Network is a router, and the nodes and remote hosts around it. Machine m and
// its containers have the addresses 10.m.0.0/16 and fd00:m::/32.
type Network struct {
	Router *Host

	t        testing.TB
	machines atomic.Int32
}

// Host is a network namespace: a node, a container, a remote host or the router.
type Host struct {
	*sandbox.Host
	// IP and IP6 are the addresses of eth0.
	IP, IP6 netip.Addr

	t     testing.TB
	close func()
}

// NewNetwork makes a network, for tests that need several nodes.
func NewNetwork(t testing.TB) *Network {
	t.Helper()
	router := newHost(t)
	router.forward()
	Check(t, errors.Join(router.Sysctl("ipv4/icmp_ratelimit", "0"), router.Sysctl("ipv6/icmp/ratelimit", "0")))
	for addr, kind := range map[netip.Addr]int{
		Silent: unix.RTN_BLACKHOLE, Silent6: unix.RTN_BLACKHOLE,
		Unreachable: unix.RTN_UNREACHABLE, Unreachable6: unix.RTN_UNREACHABLE,
	} {
		dst := sandbox.IPNet(netip.PrefixFrom(addr, addr.BitLen()))
		Check(t, router.Netlink.RouteAdd(&netlink.Route{Dst: dst, Type: kind}))
	}
	return &Network{Router: router, t: t}
}

// Remote adds a host that every node and container of the network can reach.
func (n *Network) Remote() *Host {
	n.t.Helper()
	host, _ := n.machine()
	return host
}

func (n *Network) machine() (*Host, int) {
	n.t.Helper()
	m := int(n.machines.Add(1))
	host := newHost(n.t)
	host.plugInto(n.Router, m, 0)
	Check(n.t, errors.Join(
		n.Router.route(netip.PrefixFrom(host.IP, 16).Masked(), host.IP),
		n.Router.route(netip.PrefixFrom(host.IP6, 32).Masked(), host.IP6),
	))
	return host, m
}

func newHost(t testing.TB) *Host {
	t.Helper()
	_, err := box() // says so if privileges are missing
	Check(t, err)
	inner, err := sandbox.NewHost()
	Check(t, err)
	host := &Host{Host: inner, t: t, close: sync.OnceFunc(func() { _ = inner.Close() })}
	t.Cleanup(host.close)
	return host
}

// Sysctl sets one of the host's own settings, named by its path under /proc/sys/net.
func (h *Host) Sysctl(name, value string) error {
	return h.Do(func() error { return os.WriteFile("/proc/sys/net/"+name, []byte(value), 0) })
}

// route sends what is addressed to dst through a neighbour.
func (h *Host) route(dst netip.Prefix, via netip.Addr) error {
	if err := h.Netlink.RouteAdd(&netlink.Route{Dst: sandbox.IPNet(dst), Gw: via.AsSlice()}); err != nil {
		return fmt.Errorf("route %s via %s: %w", dst, via, err)
	}
	return nil
}

func (h *Host) forward() {
	h.t.Helper()
	Check(h.t, errors.Join(h.Sysctl("ipv4/ip_forward", "1"), h.Sysctl("ipv6/conf/all/forwarding", "1")))
}

// plugInto gives the host its eth0: the nth cable in the addresses of machine m.
func (h *Host) plugInto(gateway *Host, m, nth int) {
	h.t.Helper()
	nth %= 1 << 14
	via := netip.AddrFrom4([4]byte{10, byte(m), byte(nth >> 6), byte(nth<<2 + 1)})
	via6 := netip.MustParseAddr(fmt.Sprintf("fd00:%x:%x::1", m, nth))
	h.IP, h.IP6 = via.Next(), via6.Next()
	prefixes := func(v4, v6 netip.Addr) []netip.Prefix {
		return []netip.Prefix{netip.PrefixFrom(v4, 30), netip.PrefixFrom(v6, 64)}
	}
	Check(h.t, sandbox.Connect(
		sandbox.End{Host: gateway.Host, Interface: fmt.Sprintf("veth%d-%d", m, nth), Addrs: prefixes(via, via6)},
		sandbox.End{Host: h.Host, Interface: "eth0", Addrs: prefixes(h.IP, h.IP6)},
	))
	Check(h.t, errors.Join(
		h.route(netip.MustParsePrefix("0.0.0.0/0"), via),
		h.route(netip.MustParsePrefix("::/0"), via6),
	))
}

// Addr returns the host's IPv4 address with a port.
func (h *Host) Addr(port int) string { return Addr(h.IP, port) }

// Addr6 returns the host's IPv6 address with a port.
func (h *Host) Addr6(port int) string { return Addr(h.IP6, port) }

// Addr joins an address and a port.
func Addr(ip netip.Addr, port int) string { return netip.AddrPortFrom(ip, uint16(port)).String() }

// Listen listens for TCP on all of the host's addresses, in no function's cgroup.
func (h *Host) Listen(port int) net.Listener {
	h.t.Helper()
	var config net.ListenConfig
	config.SetMultipathTCP(false)
	var listener net.Listener
	Check(h.t, h.Do(func() (err error) {
		listener, err = config.Listen(h.t.Context(), "tcp", fmt.Sprintf(":%d", port))
		return err
	}))
	h.t.Cleanup(func() { _ = listener.Close() })
	return listener
}

// Sockets returns the local addresses of the host's TCP sockets in one state,
// such as netlink.TCP_LISTEN. The agent's sockets there are among them.
func (h *Host) Sockets(state uint8) (found []netip.AddrPort) {
	h.t.Helper()
	Check(h.t, h.Do(func() error {
		for _, family := range []uint8{unix.AF_INET, unix.AF_INET6} {
			sockets, err := netlink.SocketDiagTCP(family)
			if err != nil {
				return err
			}
			for _, s := range sockets {
				if ip, _ := netip.AddrFromSlice(s.ID.Source); s.State == state {
					found = append(found, netip.AddrPortFrom(ip.Unmap(), s.ID.SourcePort))
				}
			}
		}
		return nil
	}))
	return found
}

// ListenUDP listens for UDP on all of the host's addresses.
func (h *Host) ListenUDP(port int) *net.UDPConn {
	h.t.Helper()
	var conn *net.UDPConn
	Check(h.t, h.Do(func() (err error) {
		conn, err = net.ListenUDP("udp", &net.UDPAddr{Port: port})
		return err
	}))
	h.t.Cleanup(func() { _ = conn.Close() })
	return conn
}
