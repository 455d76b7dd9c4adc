package e2e

import (
	"bufio"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"github.com/vishvananda/netlink"

	"egress-guard/tests/rig"
)

func TestAServerThatGreetsFirstIsHeard(t *testing.T) {
	t.Parallel()
	w := newWiretap(t)
	client, server := w.connect()
	server.say(client, "220 ready\r\n")
	client.say(server, "EHLO function\r\n")
	server.say(client, "250 ok\r\n")
	rig.Equal(t, "uninspected", w.agent.Metric("egress_guard_connections_total", "protocol=opaque"), 1)
	w.wantRequests(0, 0)
}

func TestAReplyAfterTheClientsHalfCloseArrivesWhole(t *testing.T) {
	t.Parallel()
	w := newWiretap(t)
	for _, request := range []string{plainGet, "not HTTP"} {
		client, server := w.connect()
		client.send(request)
		rig.Check(t, client.CloseWrite())
		server.want(request)
		server.wantEnd(io.EOF)
		server.say(client, "HTTP/1.1 200 OK\r\n\r\n"+strings.Repeat("x", 1<<20))
		server.Close()
		client.wantEnd(io.EOF)
	}
}

func TestTheEndOfAnIdleConnectionIsPassedOnAsItIs(t *testing.T) {
	t.Parallel()
	w := newWiretap(t)
	client, server := w.connect()
	client.say(server, plainGet)
	server.say(client, plainOK)
	server.Close()
	client.wantEnd(io.EOF)

	client, server = w.connect()
	client.say(server, plainGet)
	server.say(client, plainOK)
	rig.Check(t, server.SetLinger(0))
	server.Close()
	client.wantEnd(syscall.ECONNRESET)

	client, server = w.connect()
	client.say(server, "\x00")
	rig.Check(t, client.SetLinger(0))
	client.Close()
	server.wantEnd(syscall.ECONNRESET)
}

func TestKeepaliveEndsOnlyAConnectionWhoseFarEndHasVanished(t *testing.T) {
	t.Parallel()
	w := newWiretap(t, "--tcp-keepalive", "1s")
	healthyClient, healthyServer := w.connectRelayed()

	const doomedPort = 8080
	doomed := w.function.Open(w.remote.Serve(doomedPort, nil).Addr).Relay()
	rig.Check(t, doomed.SetKeepAlive(false))
	addChain(t, w.remote, filterInput, append(nftToPort(doomedPort), nftDrop...))

	newWireEnd(t, doomed.TCPConn).wantEnd(syscall.ECONNRESET)
	// The healthy connection has been idle for longer, and is the only one left: the
	// function's socket, and the agent's two.
	rig.Await(t, "sockets", func() int { return len(w.function.Host.Sockets(netlink.TCP_ESTABLISHED)) }, 3)
	healthyClient.say(healthyServer, plainGet)
}

func TestThousandsOfShortConnectionsRetransmitNoSYN(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	answer := func(conn *net.TCPConn) {
		if _, err := http.ReadRequest(bufio.NewReader(conn)); err == nil {
			io.WriteString(conn, "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n")
		}
	}
	remote := node.Remote().ServeTCP(80, answer)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", "local: 1, global: unlimited"))
	agent := node.Start()
	a := node.Container("/fn/a")
	a.Host.ServeTCP(80, answer)
	a.Get("http://"+remote, rig.Untraced) // from here on the agent is in the namespace

	// With few ports, most connections meet an earlier one in TIME-WAIT.
	rig.Check(t, a.Host.Sysctl("ipv4/ip_local_port_range", "20000 20199"))
	before := a.Host.TCPCounter("TCPSynRetrans")
	count := rig.Scale(2000, 300)
	for _, address := range []string{remote, "127.0.0.1:80"} {
		for range count {
			client := newWireEnd(t, a.Dial(address))
			client.send(plainGet)
			client.wantLast(http.StatusOK)
			client.Close()
		}
	}
	rig.Equal(t, "SYNs retransmitted", a.Host.TCPCounter("TCPSynRetrans")-before, 0)
	rig.Equal(t, "allowed", agent.Requests("a", "allowed"), 1+2*count)
}

// A client tries a name's addresses in turn, and needs connect itself to fail to do so.
func TestAClosedPortRefusesAndTheNextAddressWorks(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	dead, api := node.Remote(), node.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn", twoEach))
	node.Start()

	for _, f := range []*rig.Function{node.Function("/fn/host"), node.Container("/fn/container")} {
		wantDialError(t, f, dead.Addr6(80), syscall.ECONNREFUSED)
		wantDialError(t, f, dead.Addr(80), syscall.ECONNREFUSED)
		wantGuarded(t, f, api.URL)

		f.ListenOn("127.0.0.1:81")
		wantDialError(t, f, "[::1]:81", syscall.ECONNREFUSED)
		f.Dial("127.0.0.1:81")
	}
}

func TestUnusualSocketsWorkAndAreCharged(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	node.Start()
	a := node.Container("/fn/a")
	own := a.Host.Serve(8080, nil)

	for name, option := range map[string]rig.DialOption{
		"Fast Open": rig.FastOpen(), "MPTCP": rig.MPTCP(), "bound to a device": rig.Device("eth0"),
	} {
		t.Log(name)
		for _, url := range []string{api.URL, api.URL6, own.URL} {
			wantGuarded(t, a, url, option)
		}
	}

	for url, ip := range map[string]netip.Addr{
		api.URL: a.Host.IP, api.URL6: a.Host.IP6, "http://127.0.0.1:8080": netip.MustParseAddr("127.0.0.9"),
	} {
		wantGuarded(t, a, url, rig.Source(ip, 0))
	}
	rig.Equal(t, "address seen", a.Get(api.URL, rig.NewTrace(), rig.Source(a.Host.IP, 4321)).Body, a.Host.IP.String())
	bound := a.Get("http://127.0.0.1:8080", rig.NewTrace(), rig.Source(netip.MustParseAddr("127.0.0.9"), 0))
	rig.Equal(t, "address seen", bound.Body, "127.0.0.9")
}
