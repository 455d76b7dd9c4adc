package e2e

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strconv"
	"syscall"
	"testing"
	"time"

	"egress-guard/tests/rig"
)

// flood is a node on which one function misbehaves, beside a neighbour in the
// same network namespace.
type flood struct {
	*rig.Node
	t                *testing.T
	api              *rig.Server
	agent            *rig.Agent
	noisy, neighbour *rig.Function
}

// smallRoom is as much memory as a small node can spare for a flood.
const smallRoom = 64 << 20

// newFlood starts an agent whose memory is capped at room bytes more than it began with.
func newFlood(t *testing.T, room int, start func(*rig.Node) *rig.Agent) *flood {
	f := &flood{Node: rig.NewNode(t), t: t}
	f.api = f.Remote().Serve(80, nil)
	f.Policy("all.yaml", rig.Policy("", "/fn/*", twoEach))
	f.noisy, f.neighbour = f.Function("/fn/noisy"), f.Function("/fn/neighbour")
	f.agent = start(f.Node)
	wantGuarded(t, f.noisy, f.api.URL)
	f.agent.CapMemory(room)
	return f
}

// wantContained checks that the neighbour is served and counted as ever.
func (f *flood) wantContained() {
	f.t.Helper()
	for range 5 {
		wantGuarded(f.t, f.neighbour, f.api.URL)
	}
}

// openConnections tries to open count connections. Each must succeed or be refused.
func (f *flood) openConnections(count int) (open []net.Conn) {
	f.t.Helper()
	f.t.Cleanup(func() { closeEach(open) })
	for range count {
		conn, err := f.noisy.TryDial(rig.Context(f.t), "tcp", f.api.Addr)
		if err == nil {
			open = append(open, conn)
		} else if !errors.Is(err, syscall.ECONNREFUSED) {
			f.t.Fatalf("with %d connections open: %v", len(open), err)
		}
	}
	return open
}

// wantRecovery checks that the noisy function is served again once it behaves.
func (f *flood) wantRecovery() {
	f.t.Helper()
	rig.Eventually(f.t, "the noisy function is served again", func() bool {
		_, err := f.noisy.TryGet(f.api.URL, rig.NewTrace())
		return err == nil
	})
}

func closeEach[T io.Closer](all []T) {
	for _, one := range all {
		one.Close()
	}
}

func TestAFloodOfConnections(t *testing.T) {
	t.Parallel()
	limit := rig.Scale(500, 40)
	f := newFlood(t, smallRoom, func(node *rig.Node) *rig.Agent { return node.Start("--max-connections", strconv.Itoa(limit)) })

	open := f.openConnections(3 * limit)

	// The agent may have been slow to close the function's earlier connections.
	rig.Eventually(t, "the function has its whole allowance", func() bool {
		open = append(open, f.openConnections(5)...)
		return len(open) >= limit
	})
	rig.Equal(t, "connections open", len(open), limit)
	f.wantContained()
	closeEach(open)
	f.wantRecovery()
}

func TestDescriptorsRunOut(t *testing.T) {
	t.Parallel()
	const descriptors = 400
	f := newFlood(t, smallRoom, func(node *rig.Node) *rig.Agent {
		agent := node.LaunchCommand(rig.WithDescriptors(node.Command("run"), descriptors))
		agent.AwaitReady()
		return agent
	})

	open := f.openConnections(descriptors)

	if len(open) == 0 || len(open) > descriptors/2 {
		t.Errorf("%d connections are open, each of which needs two of %d descriptors", len(open), descriptors)
	}
	f.wantContained()
	wantGuarded(t, f.Container("/fn/newcomer"), f.api.URL)
	closeEach(open)
	f.wantRecovery()
}

func TestAFloodOfSYNsToASilentHost(t *testing.T) {
	t.Parallel()
	const limit = 1024
	f := newFlood(t, smallRoom, func(node *rig.Node) *rig.Agent { return node.Start() })
	idle := f.agent.Descriptors()

	var sockets []*os.File
	t.Cleanup(func() { closeEach(sockets) })
	for range rig.Scale(3*limit, limit+50) {
		socket, err := f.noisy.Connect("tcp", rig.Addr(rig.Silent, 80))
		if err == nil {
			sockets = append(sockets, socket)
		} else if !errors.Is(err, syscall.ECONNREFUSED) {
			t.Fatal(err)
		}
	}

	// Those past the limit are refused. Each of the others has one dial behind it.
	rig.Await(t, "sockets connecting", func() int { return connecting(f.Host) }, 2*limit)
	wantDialError(t, f.noisy, rig.Addr(rig.Silent, 80), syscall.ECONNREFUSED)
	f.wantContained()
	closeEach(sockets)
	rig.Eventually(t, "the agent has given up its dials", func() bool { return f.agent.Descriptors() <= idle })
	f.wantRecovery()
}

func TestAFloodOfNewTraces(t *testing.T) {
	t.Parallel()
	const maxTraces = 1000
	requests := rig.Scale(50_000, 3_000)
	f := newFlood(t, smallRoom, func(node *rig.Node) *rig.Agent { return node.Start("--max-traces", strconv.Itoa(maxTraces)) })
	spent := rig.NewTrace()
	rig.Equal(t, "admitted", f.neighbour.Admitted(3, f.api.URL, spent), 2)

	conn := f.noisy.Dial(f.api.Addr)
	go func() {
		out := bufio.NewWriter(conn)
		for range requests {
			fmt.Fprintf(out, "GET / HTTP/1.1\r\nHost: api\r\ntraceparent: %s\r\n\r\n", rig.NewTrace().Parent())
		}
		out.Flush()
	}()
	admitted, in := 0, bufio.NewReader(conn)
	for range requests {
		conn.SetDeadline(time.Now().Add(rig.Patience))
		response, err := http.ReadResponse(in, nil)
		rig.Check(t, err)
		io.Copy(io.Discard, response.Body)
		if response.StatusCode == http.StatusOK {
			admitted++
		}
	}

	// What finds no room is charged as untraced, of which two are allowed.
	if admitted < maxTraces/4 || admitted > maxTraces+2 {
		t.Errorf("%d new traces were admitted by a table of %d", admitted, maxTraces)
	}
	rig.Equal(t, "budget", rig.Refused(t, f.noisy.Get(f.api.URL, rig.NewTrace())).Budget, "global")
	if entries := f.agent.Metric("egress_guard_table_entries"); entries > maxTraces {
		t.Errorf("the table has %d entries", entries)
	}
	rig.Refused(t, f.neighbour.Get(f.api.URL, spent))
	f.wantContained()
}
