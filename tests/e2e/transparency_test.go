package e2e

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"egress-guard/tests/rig"
)

func TestSocketsBehaveAsUnguarded(t *testing.T) {
	t.Parallel()
	w := newWiretap(t)
	w.run("the server sees the port that was bound", serverSeesTheBoundPort)
	w.run("the agent listens on no port", agentListensOnNoPort)
	w.run("the user timeout ends a call to a silent host", userTimeoutEndsACall)
	w.run("short connections use one port each", shortConnectionsUseOnePortEach)
	w.run("refused connections use up no ports", refusedConnectionsUseUpNoPorts)
	w.run("a burst of connects to a distant host succeeds", burstOfConnectsSucceeds)
}

func serverSeesTheBoundPort(t *testing.T, w *wiretap) {
	client, server := w.connect(rig.Source(w.function.Host.IP, 901))
	rig.Equal(t, "the server's view", server.RemoteAddr().String(), w.function.Host.Addr(901))
	client.wantCharged(server)
}

func agentListensOnNoPort(t *testing.T, w *wiretap) {
	w.connectRelayed()
	rig.Equal(t, "listeners beside the function", fmt.Sprint(w.function.Host.Sockets(netlink.TCP_LISTEN)), "[]")
}

func userTimeoutEndsACall(t *testing.T, w *wiretap) {
	doomed := w.node.Remote()
	listener := doomed.Listen(80)
	timeout := rig.Sockopt(unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, rig.Scale(2_000, 15_000))
	direct, server := wire(t, w.function, doomed.Addr(80), listener, timeout)
	direct.call(server, rig.NewTrace())
	relayed, server := wire(t, w.function, doomed.Addr(80), listener, timeout)
	relayed.wantCharged(server)
	allowed := w.agent.Requests("a", "allowed")

	addChain(t, doomed, filterInput, slices.Concat(nftToPort(80), nftDrop))
	direct.send(tracedGet(rig.NewTrace()))
	relayed.send(tracedGet(rig.NewTrace()))

	direct.wantEnd(syscall.ETIMEDOUT)
	relayed.wantEnd(syscall.ECONNRESET)
	rig.Equal(t, "charged, however often they were sent again", w.agent.Requests("a", "allowed")-allowed, 2)
}

// withPorts returns a new container of the cgroup, which has only count ports to connect from.
func withPorts(w *wiretap, cgroup string, count int) *rig.Function {
	f := w.node.Container(cgroup)
	rig.Check(w.t, f.Host.Sysctl("ipv4/ip_local_port_range", fmt.Sprint(20000, 20000+count-1)))
	return f
}

// callOnce makes one request on a new connection, and then hangs up.
func callOnce(t *testing.T, f *rig.Function, address, request string, status int) error {
	t.Helper()
	conn, err := f.TryDial(rig.Context(t), "tcp", address)
	if err != nil {
		return err
	}
	defer conn.Close()
	client := newWireEnd(t, conn.(*net.TCPConn))
	client.send(request)
	if closes := client.wantStatus(status); closes {
		client.wantEnd(io.EOF)
	}
	return nil
}

// The client closes first, so each connection keeps its port in TIME-WAIT.
func shortConnectionsUseOnePortEach(t *testing.T, w *wiretap) {
	ports := rig.Scale(400, 10)
	busy, other := w.remote.Serve(80, nil), w.remote.Serve(81, nil)
	for _, f := range []*rig.Function{withPorts(w, "/unguarded", ports), withPorts(w, "/fn/a", ports)} {
		for range ports {
			rig.Check(t, callOnce(t, f, busy.Addr, tracedGet(rig.NewTrace()), http.StatusOK))
		}
		rig.Await(t, "sockets in TIME-WAIT", func() int { return len(f.Host.Sockets(netlink.TCP_TIME_WAIT)) }, ports)
		wantDialError(t, f, busy.Addr, syscall.EADDRNOTAVAIL)
		rig.Equal(t, "a call to another address", f.Get(other.URL, rig.NewTrace()).Status, http.StatusOK)
	}
}

func refusedConnectionsUseUpNoPorts(t *testing.T, w *wiretap) {
	count := rig.Scale(15_000, 60)
	api, spent := w.remote.Serve(82, nil), w.spentTrace()
	refused := w.agent.Requests("a", "refused")

	// A client that waits for the other end to close keeps no port, so it gets by
	// with few. One that hangs up keeps each port in TIME-WAIT, as unguarded.
	for request, ports := range map[string]int{
		tracedRequest("GET", spent, "Connection: close\r\n"): count / 6,
		tracedGet(spent): count,
	} {
		f := withPorts(w, "/fn/a", ports)
		for range count / 2 {
			rig.Check(t, callOnce(t, f, api.Addr, request, http.StatusTooManyRequests))
		}
		// A SYN goes unanswered if the server still has the port's last connection.
		if retransmitted := f.Host.TCPCounter("TCPSynRetrans"); retransmitted > rig.Scale(count/1000, count/10) {
			t.Errorf("%d of %d SYNs were sent again", retransmitted, count/2)
		}
		// The agent's sockets have ports of their own, far below the function's.
		waiting := slices.DeleteFunc(f.Host.Sockets(netlink.TCP_TIME_WAIT), func(a netip.AddrPort) bool { return a.Port() < 1024 })
		if len(waiting) > count/2 {
			t.Errorf("%d connections left %d of the function's ports in TIME-WAIT", count/2, len(waiting))
		}
	}

	rig.Equal(t, "refused", w.agent.Requests("a", "refused")-refused, count)
	rig.Equal(t, "requests upstream", api.Requests(), 0)
}

func burstOfConnectsSucceeds(t *testing.T, w *wiretap) {
	count := rig.Scale(2000, 50)
	api := w.remote.Serve(83, nil)
	tunnel := w.function.Host.Tunnel(w.remote, rig.Faults{Delay: 50 * time.Millisecond})
	allowed := w.agent.Requests("a", "allowed")

	// No handshake ends before the last has begun, however slow the machine is.
	resume := tunnel.Pause()
	defer resume()
	var calls errgroup.Group
	for range count {
		calls.Go(func() error {
			_, err := w.function.TryGet("http://"+rig.Addr(tunnel.Far[0], 83), rig.NewTrace())
			return err
		})
	}
	rig.Await(t, "sockets connecting", func() int { return connecting(w.function.Host) }, count)
	resume()

	rig.Check(t, calls.Wait())
	rig.Equal(t, "requests upstream", api.Requests(), count)
	rig.Equal(t, "allowed", w.agent.Requests("a", "allowed")-allowed, count)
}
