package e2e

import (
	"errors"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"egress-guard/tests/rig"
)

// wireAnswered returns a connection that has had two calls and then a row of refusals, which
// the gate has answered with no relay. The server has nothing left to repeat. It also returns
// the trace that is spent.
//
// It may take several connections: the first refusal in a namespace brings a takeover, and
// so does a request that TCP repeats because the machine is slow.
func (w *wiretap) wireAnswered(f *rig.Function, address string, listener net.Listener) (client, server *wireEnd, spent rig.Trace) {
	w.t.Helper()
	rig.Eventually(w.t, "the gate answers on a connection to "+address, func() bool {
		if client != nil {
			closeEach([]*wireEnd{client, server})
		}
		client, server, spent = w.wireRefused(f, address, listener)
		return rig.Unacknowledged(w.t, server) == 0 && w.agent.Answers(client)
	})
	return client, server, spent
}

// wireRefused returns a connection that has had two calls and then a row of refusals.
func (w *wiretap) wireRefused(f *rig.Function, address string, listener net.Listener) (client, server *wireEnd, spent rig.Trace) {
	w.t.Helper()
	client, server = wire(w.t, f, address, listener)
	rig.Check(w.t, errors.Join(client.SetKeepAlive(false), server.SetKeepAlive(false))) // a probe would bring the takeover
	spent = rig.NewTrace()
	client.call(server, spent)
	client.call(server, spent)
	for _, request := range []string{tracedGet(spent), tracedRequest("POST", spent, "Content-Length: 3\r\n") + "pay", tracedGet(spent)} {
		client.send(request)
		rig.Equal(w.t, "the refusal announces a close", client.wantStatus(http.StatusTooManyRequests), false)
	}
	client.acknowledge()
	return client, server, spent
}

// acknowledge sends the acknowledgement that TCP has put off, if there is one.
func (e *wireEnd) acknowledge() {
	e.t.Helper()
	raw, err := e.SyscallConn()
	rig.Check(e.t, err)
	rig.Check(e.t, raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_QUICKACK, 1) }))
	rig.Check(e.t, err)
}

func (w *wiretap) connectAnswered() (client, server *wireEnd, spent rig.Trace) {
	w.t.Helper()
	return w.wireAnswered(w.function, w.remote.Addr(wiretapPort), w.listener)
}

// wantEveryEndPassedOn has each end of a new connection close it, and reset it.
func wantEveryEndPassedOn(t *testing.T, connect func() (client, server *wireEnd, spent rig.Trace)) {
	t.Helper()
	for _, functionEnds := range []bool{true, false} {
		for linger, want := range map[int]error{-1: io.EOF, 0: syscall.ECONNRESET} {
			t.Log("ended by the function:", functionEnds, "with:", want)
			closing, other, _ := connect()
			if !functionEnds {
				closing, other = other, closing
			}
			rig.Check(t, closing.SetLinger(linger))
			closing.Close()
			other.wantEnd(want)
			other.Close()
		}
	}
}

func TestAConnectionThatTheGateAnswersEndsAsAnyOther(t *testing.T) {
	t.Parallel()
	w := newWiretap(t)
	wantEveryEndPassedOn(t, w.connectAnswered)
	rig.Await(t, "open connections", w.agent.OpenConnections, 0)
	rig.Await(t, "slots in use", w.agent.UsedSlots, 0)
}

func TestTheProxyGoesOnWhereTheGateStopsAnswering(t *testing.T) {
	t.Parallel()
	w := newWiretap(t)

	w.run("after an answer that was lost", func(t *testing.T, w *wiretap) {
		client, server, spent := w.connectAnswered()
		refused := w.agent.Requests("a", "refused")
		addChain(t, w.function.Host, filterInput, slices.Concat(nftField(expr.PayloadBaseTransportHeader, 0, nftPort(wiretapPort)), nftDrop))
		client.send(tracedGet(spent))
		rig.Eventually(t, "the connection is taken over", func() bool { return !w.agent.Answers(client) })
		firewall, err := nftables.New(nftables.WithNetNSFd(w.function.Host.FD()))
		rig.Check(t, err)
		firewall.DelTable(&nftables.Table{Family: nftables.TableFamilyINet, Name: "foreign"})
		rig.Check(t, firewall.Flush())

		client.wantStatus(http.StatusTooManyRequests)
		client.call(server, rig.NewTrace())
		rig.Equal(t, "refused", w.agent.Requests("a", "refused"), refused+1)
	})

	w.run("after a keepalive probe", func(t *testing.T, w *wiretap) {
		for _, functionProbes := range []bool{true, false} {
			client, server, spent := w.connectAnswered()
			prober := map[bool]*wireEnd{true: client, false: server}[functionProbes]
			rig.Check(t, prober.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: time.Second}))
			rig.Eventually(t, "the connection is taken over", func() bool { return !w.agent.Answers(client) })
			client.wantRefused(server, spent)
		}
	})

	w.run("after a reset that connection tracking has hidden", func(t *testing.T, w *wiretap) {
		f := w.node.Container("/fn/a")
		addChain(t, f.Host, filterInput, slices.Concat(nftState(expr.CtStateBitINVALID), nftDrop))
		client, server, _ := w.wireAnswered(f, w.remote.Addr(wiretapPort), w.listener)
		rig.Check(t, server.SetLinger(0))
		server.Close()
		client.wantEnd(syscall.ECONNRESET)
	})

	w.run("when the server speaks", func(_ *testing.T, w *wiretap) {
		client, server, _ := w.connectAnswered()
		server.say(client, "HTTP/1.1 408 Request Timeout\r\nConnection: close\r\n\r\n"+decoys(5000))
	})

	w.run("when the function pipelines", func(_ *testing.T, w *wiretap) {
		client, server, spent := w.connectAnswered()
		allowed := tracedGet(rig.NewTrace())
		client.send(tracedGet(spent) + allowed + tracedGet(spent))
		client.wantStatus(http.StatusTooManyRequests)
		server.want(allowed)
		server.say(client, plainOK)
		client.wantStatus(http.StatusTooManyRequests)
	})

	w.run("when the policy goes", func(t *testing.T, w *wiretap) {
		client, server, spent := w.connectAnswered()
		rig.Check(t, os.Remove(filepath.Join(w.node.PolicyDir, "a.yaml")))
		api := w.remote.Serve(80, nil)
		rig.Await(t, "admitted with no policy", func() int { return w.function.Admitted(1, api.URL, spent) }, 1)
		w.agent.AwaitMetric(0, "egress_guard_policies")
		client.call(server, spent)
	})
}

func TestAConnectionThatTheGateAnswersDrainsLikeARelayedOne(t *testing.T) {
	t.Parallel()
	w := newWiretap(t, "--drain-timeout", "1h")
	for _, leave := range []func() *rig.Agent{
		func() *rig.Agent { return w.node.Launch() },
		func() *rig.Agent { w.agent.Signal(syscall.SIGTERM); return nil },
	} {
		client, server, _ := w.connectAnswered()
		next := leave()
		client.renew(server)
		client.wantEnd(io.EOF)
		server.wantEnd(io.EOF)
		closeEach([]*wireEnd{client, server})
		w.agent.Success()
		if w.agent = next; next != nil {
			next.AwaitReady()
		}
	}
}

func TestAConnectionThatTheGateAnsweredIsResetAfterACrash(t *testing.T) {
	t.Parallel()
	w := newWiretap(t)
	// It may be reset at any moment after the crash, so a write may meet that first.
	wantReset := func(client, server *wireEnd, written error) {
		t.Helper()
		client.renew(server)
		got, read := client.in.Peek(1)
		if err := errors.Join(written, read); len(got) > 0 || !errors.Is(err, syscall.ECONNRESET) && !errors.Is(err, syscall.ECONNABORTED) {
			t.Errorf("the function read %q, and met: %v", got, err)
		}
	}

	// As in a mesh, NAT leads these calls to a server in the function's own namespace.
	meshed := w.node.Container("/fn/a")
	addChain(t, meshed.Host, natOutput, nftTranslate(80, expr.NATTypeDestNAT, meshed.Host.IP, wiretapPort, wiretapPort))
	sidecar := meshed.Host.Listen(wiretapPort)
	var local, localServer *wireEnd
	for range 2 { // the first refusal in a namespace brings a takeover anyway
		local, localServer, _ = w.wireRefused(meshed, rig.Addr(rig.Silent, 80), sidecar)
	}

	spoken, spokenServer, _ := w.connectAnswered()
	used, usedServer, _ := w.connectAnswered()
	closed, closedServer, _ := w.connectAnswered()
	idle, idleServer, _ := w.connectAnswered()
	w.agent.Kill()
	io.WriteString(spokenServer, decoys(5000)) // its end lies where the function expects its next bytes
	_, err := io.WriteString(spoken, tracedGet(rig.NewTrace()))
	wantReset(spoken, spokenServer, err)
	wantNothingArrived(t, spokenServer)

	// These servers only read. One that serves a connection at a time would wait for ever.
	_, err = io.WriteString(used, tracedGet(rig.NewTrace()))
	wantReset(used, usedServer, err)
	usedServer.wantEnd(syscall.ECONNRESET)
	_, err = io.WriteString(local, tracedGet(rig.NewTrace()))
	wantReset(local, localServer, err)
	localServer.wantEnd(syscall.ECONNRESET)
	closed.renew(closedServer)
	closed.Close()
	closedServer.wantEnd(syscall.ECONNRESET)
	w.agent = w.node.Start()
	wantReset(idle, idleServer, nil)
	idleServer.wantEnd(syscall.ECONNRESET)

	idle, idleServer, _ = w.connectAnswered()
	w.agent.Kill()
	w.node.CLI("uninstall")
	wantReset(idle, idleServer, nil)
	idleServer.wantEnd(syscall.ECONNRESET)
}
