package e2e

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"egress-guard/tests/rig"
)

// A socket has its flow in a seat until it is closed, unless another socket has that seat.
func TestAConnectionIsGuardedToItsLastByteWhereverItsFlowIs(t *testing.T) {
	t.Parallel()
	w := newWiretap(t)
	rig.Eventually(t, "a socket has a seat", func() bool {
		client, server := w.connect()
		defer closeEach([]*wireEnd{client, server})
		return w.agent.TakenSeats() > 0
	})
	sendOnClose := func(e *wireEnd, text string) {
		raw, err := e.SyscallConn()
		rig.Check(t, err)
		rig.Check(t, raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_TCP, unix.TCP_CORK, 1) }))
		rig.Check(t, err)
		e.send(text)
		e.Close()
	}
	spent := w.spentTrace()

	for _, prepare := range []func(){func() {}, w.agent.TakeAllSeats} {
		prepare()
		t.Log("a request that leaves after the close is charged")
		client, server := w.connect()
		sendOnClose(client, tracedGet(spent))
		if got, err := io.ReadAll(server); len(got) > 0 || os.IsTimeout(err) {
			t.Errorf("the server got %q and %v, want only the end", got, err)
		}

		t.Log("a body that leaves after the close is not taken for a request")
		client, server = w.connect()
		body := tracedGet(spent)
		client.say(server, tracedRequest("POST", rig.NewTrace(), fmt.Sprintf("Content-Length: %d\r\n", len(body))))
		server.say(client, "HTTP/1.1 100 Continue\r\n\r\n")
		sendOnClose(client, body)
		server.want(body)

		t.Log("a relay carries what leaves after the close")
		client, server = w.connectRelayed()
		last := tracedGet(rig.NewTrace())
		sendOnClose(client, last)
		server.want(last)
		server.wantEnd(io.EOF)
	}
	w.wantRequests(2+2*5, 2*2)
}

// An earlier release's programs know no seats, and would let all of a seated socket's bytes pass.
func TestNoSocketIsSeatedWhileAnotherAgentsProgramsMayRun(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api, pausing := node.Remote().Serve(80, nil), servePausing(node.Remote())
	node.Policy("all.yaml", rig.Policy("", "/fn/*", twoEach))
	var next *rig.Agent
	d := beginDrain(node.Start(), node.Container("/fn/a"), pausing, func() { next = node.Launch("--drain-timeout", "1h") })
	next.AwaitReady()
	f := node.Container("/fn/b")
	isSeated := func() bool {
		before := next.TakenSeats()
		conn := f.Dial(api.Addr)
		defer conn.Close()
		return next.TakenSeats() > before
	}
	rig.Equal(t, "a socket is seated while the predecessor drains", isSeated(), false)

	replaceOurTCPrograms(t, node, f.Host)
	d.finish(t, pausing)
	rig.Eventually(t, "a socket is seated", isSeated)
	wantGuarded(t, f, api.URL)
}

// replaceOurTCPrograms puts one that passes all in the agent's links in a namespace, or in its filter on eth0.
func replaceOurTCPrograms(t *testing.T, node *rig.Node, host *rig.Host) {
	program := foreignProgram(t, ebpf.ProgramSpec{Name: "pass_all", Type: ebpf.SchedCLS}, int32(netlink.TC_ACT_UNSPEC))
	cookie, err := host.Cookie()
	rig.Check(t, err)
	pins, err := filepath.Glob(fmt.Sprintf("%s/bpf/v1/netns-%d/*-egress", node.StateDir, cookie))
	rig.Check(t, err)
	for _, pin := range pins {
		l, err := link.LoadPinnedLink(pin, nil)
		rig.Check(t, err)
		rig.Check(t, l.Update(program))
		l.Close()
	}
	filters, err := host.Netlink.FilterList(linkNamed(t, host, "eth0"), netlink.HANDLE_MIN_EGRESS)
	rig.Check(t, err)
	for _, filter := range filters {
		ours := filter.(*netlink.BpfFilter)
		ours.Fd = program.FD()
		rig.Check(t, host.Netlink.FilterReplace(ours))
	}
	if len(pins)+len(filters) == 0 {
		t.Fatal("found no program to replace")
	}
}
