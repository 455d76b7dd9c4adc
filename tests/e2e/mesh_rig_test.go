package e2e

import (
	"context"
	"encoding/binary"
	"errors"
	"net"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"slices"
	"testing"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"egress-guard/tests/rig"
	"egress-guard/userspace/cli/sandbox"
)

// A mesh is the packet rules that a service mesh puts in a pod, and how its proxy
// connects. They follow istio-iptables, Istio's CNI agent and Linkerd's proxy-init,
// without the rules for probes and DNS.
type mesh struct {
	name, container   string
	outbound, inbound uint16 // the proxy's ports
	rules             func(t *testing.T, pod *rig.Host)
	// self marks a socket as the proxy's. passOn does more for one that takes a
	// client's request to the application.
	self   rig.DialOption
	passOn func(client netip.Addr) []rig.DialOption
}

const (
	istioUser   = 1337
	linkerdUser = 2102

	ztunnelMark, ztunnelReplyMark = 0x539, 0x111
)

var (
	istioInboundSource = netip.MustParseAddr("127.0.0.6")
	loopbackAddr       = netip.MustParseAddr("127.0.0.1")

	nftByLoopback = nftMeta(expr.MetaKeyOIF, nftWord(1)...)
	nftTCP        = nftMeta(expr.MetaKeyL4PROTO, unix.IPPROTO_TCP)

	istioSidecar = mesh{
		name: "Istio's sidecar", container: "istio-proxy", outbound: 15001, inbound: 15006,
		self:   rig.User(istioUser),
		passOn: func(netip.Addr) []rig.DialOption { return []rig.DialOption{rig.Source(istioInboundSource, 0)} },
		rules: func(t *testing.T, pod *rig.Host) {
			proxy := nftMeta(expr.MetaKeySKUID, nftWord(istioUser)...)
			addChain(t, pod, natPrerouting, nftRedirect(15006))
			addChain(t, pod, natOutput,
				slices.Concat(nftByLoopback, nftFrom(istioInboundSource), nftAccept),
				slices.Concat(nftTo(loopbackAddr), nftAccept),
				slices.Concat(nftByLoopback, proxy, nftRedirect(15006)),
				slices.Concat(nftByLoopback, nftAccept),
				slices.Concat(proxy, nftAccept),
				nftRedirect(15001))
		},
	}
	linkerd = mesh{
		name: "Linkerd", container: "linkerd-proxy", outbound: 4140, inbound: 4143,
		self:   rig.User(linkerdUser),
		passOn: func(netip.Addr) []rig.DialOption { return nil },
		rules: func(t *testing.T, pod *rig.Host) {
			addChain(t, pod, natPrerouting, nftRedirect(4143))
			addChain(t, pod, natOutput,
				slices.Concat(nftMeta(expr.MetaKeySKUID, nftWord(linkerdUser)...), nftAccept),
				slices.Concat(nftByLoopback, nftAccept),
				nftRedirect(4140))
		},
	}
	// ztunnel runs in a pod of its own, and makes its sockets in the application's namespace.
	istioAmbient = mesh{
		name: "Istio's ambient mode", container: "istio-proxy", outbound: 15001, inbound: 15006,
		self: rig.Sockopt(unix.SOL_SOCKET, unix.SO_MARK, ztunnelMark),
		passOn: func(client netip.Addr) []rig.DialOption {
			return []rig.DialOption{rig.Sockopt(unix.SOL_IP, unix.IP_TRANSPARENT, 1), rig.Source(client, 0)}
		},
		rules: ambientRules,
	}
	meshes = []mesh{istioSidecar, linkerd, istioAmbient}
)

func ambientRules(t *testing.T, pod *rig.Host) {
	const mask = 0xfff
	has := func(load expr.Any, mark uint32) nftRule {
		return nftRule{
			load,
			&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: nftWord(mask), Xor: nftWord(0)},
			&expr.Cmp{Register: 1, Data: nftWord(mark)},
		}
	}
	mark, connmark := &expr.Meta{Key: expr.MetaKeyMARK, Register: 1}, &expr.Ct{Key: expr.CtKeyMARK, Register: 1}
	proxy := has(mark, ztunnelMark)

	// The application answers the client's address, and these bring that back to ztunnel.
	addChain(t, pod, nftables.Chain{Name: "note", Hooknum: nftables.ChainHookPrerouting, Priority: nftables.ChainPriorityMangle},
		append(proxy, &expr.Immediate{Register: 1, Data: nftWord(ztunnelReplyMark)}, &expr.Ct{Key: expr.CtKeyMARK, Register: 1, SourceRegister: true}))
	addChain(t, pod, nftables.Chain{Name: "recall", Type: nftables.ChainTypeRoute, Hooknum: nftables.ChainHookOutput, Priority: nftables.ChainPriorityMangle},
		append(has(connmark, ztunnelReplyMark), &expr.Meta{Key: expr.MetaKeyMARK, Register: 1, SourceRegister: true}))
	rule := netlink.NewRule()
	rule.Priority, rule.Table, rule.Mark, rule.Mask = 32764, 100, ztunnelReplyMark, new(uint32(mask))
	rig.Check(t, pod.Netlink.RuleAdd(rule))
	rig.Check(t, pod.Netlink.RouteAdd(&netlink.Route{
		Table: 100, Type: unix.RTN_LOCAL, Scope: netlink.SCOPE_HOST, LinkIndex: 1, Dst: sandbox.IPNet(netip.MustParsePrefix("0.0.0.0/0")),
	}))

	addChain(t, pod, natPrerouting, slices.Concat(nftTo(loopbackAddr), nftAccept), slices.Concat(proxy, nftAccept), nftRedirect(15006))
	addChain(t, pod, natOutput,
		slices.Concat(has(mark, ztunnelReplyMark), nftAccept),
		slices.Concat(nftByLoopback, nftAccept),
		slices.Concat(proxy, nftAccept),
		nftRedirect(15001))
}

func nftWord(value uint32) []byte { return binary.NativeEndian.AppendUint32(nil, value) }

func nftTo(ipv4 netip.Addr) nftRule {
	return slices.Concat(nftMeta(expr.MetaKeyNFPROTO, unix.NFPROTO_IPV4), nftField(expr.PayloadBaseNetworkHeader, 16, ipv4.AsSlice()))
}

func nftRedirect(port uint16) nftRule {
	return slices.Concat(nftTCP, nftRule{&expr.Immediate{Register: 1, Data: nftPort(port)}, &expr.Redir{RegisterProtoMin: 1}})
}

// viaHeader is what the stand-in proxy adds to each response.
const viaHeader = "Via"

// install puts the rules in the proxy's namespace, and serves the proxy's two ports.
func (m mesh) install(t *testing.T, proxy *rig.Function) {
	t.Helper()
	m.rules(t, proxy.Host)
	m.serve(t, proxy, m.outbound, func(netip.Addr) []rig.DialOption { return nil })
	m.serve(t, proxy, m.inbound, m.passOn)
}

// serve passes each request on to where it was going before the rules redirected it.
func (m mesh) serve(t *testing.T, proxy *rig.Function, port uint16, options func(client netip.Addr) []rig.DialOption) {
	type connKey struct{}
	server := &http.Server{
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			return context.WithValue(ctx, connKey{}, conn)
		},
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			target, err := originalDestination(r.Context().Value(connKey{}).(*net.TCPConn))
			if err != nil {
				http.Error(w, err.Error(), http.StatusBadGateway)
				return
			}
			client := netip.MustParseAddrPort(r.RemoteAddr).Addr()
			w.Header().Add(viaHeader, m.name)
			(&httputil.ReverseProxy{
				Rewrite: func(r *httputil.ProxyRequest) { r.Out.URL.Scheme, r.Out.URL.Host = "http", target.String() },
				Transport: &http.Transport{DisableKeepAlives: true, DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
					return proxy.TryDial(ctx, network, address, append(options(client), m.self)...)
				}},
			}).ServeHTTP(w, r)
		}),
	}
	listener := proxy.Listen(int(port))
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { _ = server.Close() })
}

func originalDestination(conn *net.TCPConn) (target netip.AddrPort, err error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return target, err
	}
	// These two calls merely have room for an address of each family.
	failed := raw.Control(func(fd uintptr) {
		if conn.LocalAddr().(*net.TCPAddr).IP.To4() != nil {
			var got *unix.IPv6Mreq
			got, err = unix.GetsockoptIPv6Mreq(int(fd), unix.SOL_IP, unix.SO_ORIGINAL_DST)
			target = netip.AddrPortFrom(netip.AddrFrom4([4]byte(got.Multiaddr[4:])), binary.BigEndian.Uint16(got.Multiaddr[2:]))
			return
		}
		var got *unix.IPv6MTUInfo
		got, err = unix.GetsockoptIPv6MTUInfo(int(fd), unix.SOL_IPV6, unix.SO_ORIGINAL_DST)
		target = netip.AddrPortFrom(netip.AddrFrom16(got.Addr.Addr), binary.NativeEndian.Uint16(nftPort(got.Addr.Port)))
	})
	return target, errors.Join(failed, err)
}
