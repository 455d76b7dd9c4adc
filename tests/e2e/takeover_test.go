package e2e

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"golang.org/x/net/http2"
	"golang.org/x/sys/unix"

	"egress-guard/tests/rig"
	"egress-guard/userspace/cli/sandbox"
	"egress-guard/userspace/linux/repair"
)

func TestATakeoverLosesNothing(t *testing.T) {
	t.Parallel()
	w := newWiretap(t)
	w.run("after a large response", takeoverAfterALargeResponse)
	w.run("after a response without a body", takeoverAfterABodilessResponse)
	w.run("behind a response in progress", takeoverBehindAResponse)
	w.run("of an HTTP/2 server that speaks first", takeoverAfterAGreeting)
	w.run("on lo", takeoverOnLoopback)
	w.run("not even a port to listen on", takeoverLeavesItsPortsToServers)
	w.run("on a veth and a tun", takeoverOnDevices)
	w.run("with options in the IP header", takeoverWithIPOptions)
	w.run("through NAT", takeoverThroughNAT)
	w.run("through NAT on a bridge", takeoverOnABridge)
}

func takeoverAfterALargeResponse(t *testing.T, w *wiretap) {
	spent, size := w.spentTrace(), rig.Scale(8<<20, 256<<10)
	for name, response := range map[string]string{
		"sized":        framing(sized).response(decoys(size)),
		"one chunk":    framing(chunked).response(decoys(size)),
		"large chunks": framing(chunked).response(slices.Repeat([]string{decoys(32 << 10)}, size/(32<<10))...),
		"small chunks": framing(chunked).response(slices.Repeat([]string{decoy}, size/len(decoy))...),
		"a trailer":    strings.TrimSuffix(framing(chunked).response(decoys(size)), "\r\n") + "Digest: none\r\n\r\n",
	} {
		t.Log(name)
		client, server := w.connect()
		client.say(server, tracedGet(rig.NewTrace()))
		server.say(client, response)
		client.wantRefused(server, spent)
	}
}

func takeoverWithIPOptions(t *testing.T, w *wiretap) {
	const fourNoOperations = 0x01010101
	client, server := w.connectRelayed(rig.Sockopt(unix.IPPROTO_IP, unix.IP_OPTIONS, fourNoOperations))
	client.say(server, framing(sized).request(decoys(10<<10)))
	server.say(client, plainOK)
}

func takeoverAfterABodilessResponse(t *testing.T, w *wiretap) {
	spent := w.spentTrace()
	for _, c := range []struct{ method, response string }{
		{"HEAD", "HTTP/1.1 200 OK\r\nContent-Length: 1000\r\n\r\n"},
		{"HEAD", "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"},
		{"GET", "HTTP/1.1 304 Not Modified\r\nContent-Length: 1000\r\n\r\n"},
		{"GET", "HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 204 No Content\r\n\r\n"},
		{"GET", "HTTP/1.1 204 No Content\r\nSet-Cookie: " + strings.Repeat("x", 20<<10) + "\r\n\r\n"},
	} {
		t.Logf("%s, %.60q", c.method, c.response)
		client, server := w.connect()
		client.say(server, tracedRequest(c.method, rig.NewTrace(), ""))
		server.say(client, c.response)
		client.wantRefused(server, spent)
	}
}

func takeoverBehindAResponse(t *testing.T, w *wiretap) {
	spent := w.spentTrace()
	for name, frame := range framings {
		response := frame.response(decoys(3000), decoys(3000))
		head := strings.Index(response, "\r\n\r\n") + 4
		falseEnd := head + strings.Index(response[head:], decoy) + len(decoy)
		for _, cut := range []int{0, 5, head - 1, head, head + 1, falseEnd, len(response) - 3, len(response) - 1} {
			t.Logf("%s, after %d of %d bytes", name, cut, len(response))
			client, server := w.connect()
			client.say(server, tracedGet(rig.NewTrace()))
			server.say(client, response[:cut])
			refused := w.agent.Requests("a", "refused")

			client.send(tracedGet(spent))
			w.agent.AwaitMetric(refused+1, "egress_guard_requests_total", "decision=refused")

			server.say(client, response[cut:])
			client.wantStatus(http.StatusTooManyRequests)
			client.call(server, rig.NewTrace())
			rig.Equal(t, "refused", w.agent.Requests("a", "refused"), refused+1)
		}
	}
}

// answerStreams is an HTTP/2 server that has sent its settings, and answers every request with 200.
func answerStreams(conn net.Conn) {
	const status200 = 0x88 // in HPACK's static table
	framer := http2.NewFramer(conn, conn)
	io.CopyN(io.Discard, conn, int64(len(http2.ClientPreface)))
	for frame, err := framer.ReadFrame(); err == nil; frame, err = framer.ReadFrame() {
		switch frame := frame.(type) {
		case *http2.SettingsFrame:
			if !frame.IsAck() {
				framer.WriteSettingsAck()
			}
		case *http2.HeadersFrame:
			framer.WriteHeaders(http2.HeadersFrameParam{StreamID: frame.StreamID, BlockFragment: []byte{status200}, EndHeaders: true, EndStream: true})
		}
	}
}

func takeoverAfterAGreeting(t *testing.T, w *wiretap) {
	client, server := w.connect()
	rig.Check(t, http2.NewFramer(server, nil).WriteSettings(http2.Setting{ID: http2.SettingMaxConcurrentStreams, Val: 100}))
	go answerStreams(server)

	transport := &http.Transport{
		Protocols:   new(http.Protocols),
		DialContext: func(context.Context, string, string) (net.Conn, error) { return client, nil },
	}
	transport.Protocols.SetUnencryptedHTTP2(true)
	for range 2 {
		wantTwoPass(t, &http.Client{Transport: transport, Timeout: rig.Patience}, "http://api/")
	}
	rig.Equal(t, "HTTP/2 connections", w.agent.Metric("egress_guard_connections_total", "protocol=http2"), 1)
}

// wantTakeover checks that a connection to each address carries large messages
// both before and after a refusal, and then ends cleanly. So must one after a row of refusals.
func (w *wiretap) wantTakeover(f *rig.Function, listener net.Listener, addresses ...string) {
	w.t.Helper()
	w.wantTakeoverWith(w.wireAnswered, f, listener, addresses)
}

// wantLocalTakeover is wantTakeover for a server on lo, where the gate never answers.
func (w *wiretap) wantLocalTakeover(f *rig.Function, listener net.Listener, addresses ...string) {
	w.t.Helper()
	w.wantTakeoverWith(w.wireRefused, f, listener, addresses)
}

type refusedWire func(f *rig.Function, address string, listener net.Listener) (client, server *wireEnd, spent rig.Trace)

func (w *wiretap) wantTakeoverWith(afterRefusals refusedWire, f *rig.Function, listener net.Listener, addresses []string) {
	t := w.t
	t.Helper()
	body := decoys(rig.Scale(1<<20, 100<<10))
	for _, address := range addresses {
		t.Log(address)
		client, server := wire(t, f, address, listener)
		client.say(server, framing(chunked).request(body))
		server.say(client, framing(sized).response(body))

		client.wantCharged(server)

		client.say(server, framing(sized).request(body))
		server.say(client, framing(chunked).response(body))
		rig.Check(t, client.CloseWrite())
		server.wantEnd(io.EOF)
		server.Close()
		client.wantEnd(io.EOF)

		t.Log(address, "after a row of refusals")
		client, server, _ = afterRefusals(f, address, listener)
		client.say(server, framing(sized).request(body))
		server.say(client, framing(chunked).response(body))
	}
}

func takeoverOnLoopback(_ *testing.T, w *wiretap) {
	host := w.function.Host
	w.wantLocalTakeover(w.function, host.Listen(80), "127.0.0.1:80", "[::1]:80", host.Addr(80), host.Addr6(80))
	// A sidecar is in a guarded cgroup itself.
	w.wantLocalTakeover(w.function, w.function.Listen(81), "127.0.0.1:81", "[::1]:81")
}

func takeoverOnDevices(_ *testing.T, w *wiretap) {
	tunnel := w.function.Host.Tunnel(w.remote, rig.Faults{})
	w.wantTakeover(w.function, w.listener, w.remote.Addr(wiretapPort), w.remote.Addr6(wiretapPort),
		rig.Addr(tunnel.Far[0], wiretapPort), rig.Addr(tunnel.Far[1], wiretapPort))
}

// services returns the addresses of a service that only DNAT can make answer.
func services(port int) []string {
	return []string{rig.Addr(rig.Silent, port), rig.Addr(rig.Silent6, port)}
}

func takeoverThroughNAT(t *testing.T, w *wiretap) {
	f := w.node.Container("/fn/a")
	far, masked, near := w.remote.Listen(8080), w.remote.Listen(8081), f.Host.Listen(8082)
	for _, ips := range [][2]netip.Addr{{f.Host.IP, w.remote.IP}, {f.Host.IP6, w.remote.IP6}} {
		addChain(t, f.Host, natOutput,
			nftTranslate(80, expr.NATTypeDestNAT, ips[1], 8080, 8080),
			nftTranslate(81, expr.NATTypeDestNAT, ips[1], 8081, 8081),
			nftTranslate(82, expr.NATTypeDestNAT, ips[0], 8082, 8082))
		addChain(t, f.Host, natPostrouting, nftTranslate(8081, expr.NATTypeSourceNAT, ips[0], 2000, 2999))
	}

	w.wantTakeover(f, far, services(80)...)
	w.wantTakeover(f, masked, w.remote.Addr(8081), w.remote.Addr6(8081))
	w.wantTakeover(f, masked, services(81)...)
	w.wantLocalTakeover(f, near, services(82)...)
}

// Where br_netfilter is loaded, it is on in every new namespace. It undoes the
// NAT of a reply before the bridge's own device sees the packet.
func takeoverOnABridge(t *testing.T, w *wiretap) {
	f := w.node.Container("/fn/a")
	rig.Check(t, sandbox.Connect(
		sandbox.End{Host: f.Host.Host, Interface: "port"},
		sandbox.End{Host: w.remote.Host, Interface: "bridged"},
	))
	rig.Check(t, f.Host.Netlink.LinkAdd(&netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: "br0", TxQLen: -1}}))
	bridge, peer := linkNamed(t, f.Host, "br0"), linkNamed(t, w.remote, "bridged")
	rig.Check(t, f.Host.Netlink.LinkSetMaster(linkNamed(t, f.Host, "port"), bridge))
	rig.Check(t, f.Host.Netlink.LinkSetUp(bridge))
	for i, far := range farEnd {
		rig.Check(t, f.Host.Netlink.AddrAdd(bridge, &netlink.Addr{IPNet: sandbox.IPNet(nearEnd[i]), Flags: unix.IFA_F_NODAD}))
		rig.Check(t, w.remote.Netlink.AddrAdd(peer, &netlink.Addr{IPNet: sandbox.IPNet(far), Flags: unix.IFA_F_NODAD}))
		addChain(t, f.Host, natOutput, nftTranslate(80, expr.NATTypeDestNAT, far.Addr(), wiretapPort, wiretapPort))
		addChain(t, f.Host, natPostrouting, nftTranslate(wiretapPort, expr.NATTypeSourceNAT, nearEnd[i].Addr(), 2000, 2999))
	}

	w.wantTakeover(f, w.listener, services(80)...)
}

func takeoverLeavesItsPortsToServers(t *testing.T, w *wiretap) {
	client, server := w.connect()
	client.wantRefused(server, w.spentTrace())
	taken := slices.DeleteFunc(w.function.Host.Sockets(netlink.TCP_ESTABLISHED), func(a netip.AddrPort) bool { return !a.Addr().IsLoopback() })
	if len(taken) == 0 {
		t.Fatal("the agent has no socket on lo")
	}

	w.function.Listen(int(taken[0].Port())).Close()

	client.call(server, rig.NewTrace())
}

// Each drop would make the server wait for a timer.
func TestATakeoverHasRoomForTheWindowThatItInherits(t *testing.T) {
	t.Parallel()
	w := newWiretap(t)
	host := w.function.Host
	listener := host.Listen(wiretapPort)
	large := "HTTP/1.1 200 OK\r\nContent-Length: 1000000\r\n\r\n" + strings.Repeat("x", 1_000_000)
	for range rig.Scale(20, 2) {
		client, server := wire(t, w.function, fmt.Sprint("127.0.0.1:", wiretapPort), listener)
		client.say(server, tracedGet(rig.NewTrace()))
		server.say(client, large) // the function's window grows
		client.wantCharged(server)

		before := host.TCPCounter("TCPRcvQDrop")
		client.say(server, tracedGet(rig.NewTrace()))
		server.say(client, large)
		rig.Equal(t, "segments dropped for want of room", host.TCPCounter("TCPRcvQDrop")-before, 0)
		closeEach([]*wireEnd{client, server})
	}
}

func TestARepairedSocketsBufferIsNeverSmallerOrLocked(t *testing.T) {
	t.Parallel()
	host := rig.NewNetwork(t).Remote()
	end := repair.End{Local: netip.MustParseAddrPort("127.0.0.1:4"), Remote: netip.MustParseAddrPort("127.0.0.1:1024"), MSS: 1460}
	for _, c := range []struct{ byDefault, window, want int }{
		{128 << 10, 1000, 128 << 10},
		{128 << 10, 100_000, 200_000},
		{128 << 10, 6 << 20, 2 * repair.MaxWindow},
		{4 << 20, 6 << 20, 4 << 20},
	} {
		rig.Check(t, host.Sysctl("ipv4/tcp_rmem", fmt.Sprint(4096, c.byDefault, 32<<20)))
		end.Remote, end.ReceiveWindow = netip.AddrPortFrom(end.Remote.Addr(), end.Remote.Port()+1), uint32(c.window)
		conn, err := repair.Socket(host.Namespace, end)
		rig.Check(t, err)
		defer conn.Close()
		raw, err := conn.SyscallConn()
		rig.Check(t, err)
		for option, want := range map[int]int{unix.SO_RCVBUF: c.want, unix.SO_BUF_LOCK: 0} {
			var got int
			rig.Check(t, raw.Control(func(fd uintptr) { got, err = unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, option) }))
			rig.Check(t, err)
			rig.Equal(t, fmt.Sprintf("option %d with %+v", option, c), got, want)
		}
	}
}
