package e2e

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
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

	spent := rig.NewTrace()
	rig.Equal(t, "admitted", f.noisy.Admitted(2, f.api.URL, spent), 2)
	served := f.api.Requests()

	// A direct connection needs no descriptor. The refusal of a pipelined request needs two, or is a reset.
	open := f.openConnections(descriptors)
	rig.Equal(t, "direct connections", len(open), descriptors)
	for _, conn := range open {
		newWireEnd(t, conn.(*net.TCPConn)).send(tracedGet(spent) + tracedGet(spent))
	}
	relayed := 0
	for _, conn := range open {
		client := newWireEnd(t, conn.(*net.TCPConn))
		if _, err := client.in.Peek(1); !errors.Is(err, syscall.ECONNRESET) {
			client.wantStatus(http.StatusTooManyRequests)
			relayed++
		}
	}

	if relayed == 0 || relayed > descriptors/2 {
		t.Errorf("%d connections are relayed, each of which needs two of %d descriptors", relayed, descriptors)
	}
	rig.Equal(t, "resets counted", f.agent.Metric("egress_guard_limit_hits_total", "function=/fn/noisy", "limit=descriptors"), len(open)-relayed)
	rig.Equal(t, "requests upstream", f.api.Requests(), served)
	f.wantContained()
	wantGuarded(t, f.Container("/fn/newcomer"), f.api.URL)
	closeEach(open)
	f.wantRecovery()
}

func TestABlackHoleCostsNoCallToAHealthyHost(t *testing.T) {
	t.Parallel()
	f := newPlainFlood(t, smallRoom)
	idle := f.agent.Descriptors()

	var sockets []*os.File
	t.Cleanup(func() { closeEach(sockets) })
	for i := range rig.Scale(3000, 200) {
		socket, err := f.noisy.Connect("tcp", rig.Addr([]netip.Addr{rig.Silent, rig.Silent6}[i%2], 80))
		rig.Check(t, err)
		sockets = append(sockets, socket)
	}

	for range rig.Scale(135, 5) {
		wantGuarded(t, f.noisy, f.api.URL)
	}
	f.wantContained()
	rig.Equal(t, "sockets connecting", connecting(f.Host), len(sockets))
	rig.Eventually(t, "the agent holds no descriptor for them", func() bool { return f.agent.Descriptors() <= idle })
	closeEach(sockets)
	rig.Equal(t, "sockets connecting", connecting(f.Host), 0)
	rig.Await(t, "open connections", f.agent.OpenConnections, 0)
}

// The agent must see every segment of a chunked upload, and reads those of all
// functions from one ring.
func TestAFloodOfTinyChunks(t *testing.T) {
	t.Parallel()
	f := newPlainFlood(t, smallRoom)
	var received atomic.Int64
	sink := f.Remote().ServeTCP(80, func(conn *net.TCPConn) {
		for {
			n, err := io.CopyN(io.Discard, conn, 1<<10)
			received.Add(n)
			if err != nil {
				return
			}
		}
	})
	var open []*net.TCPConn
	for range rig.Scale(8, 2) {
		conn := f.noisy.Dial(sink)
		open = append(open, conn)
		io.WriteString(conn, tracedRequest("POST", rig.NewTrace(), "Transfer-Encoding: chunked\r\n"))
		go pour(conn, strings.Repeat("10\r\n0123456789abcdef\r\n", 1000))
	}
	rig.Eventually(t, "the flood is under way", func() bool { return received.Load() > rig.Scale[int64](4<<20, 64<<10) })

	f.wantContained()

	meanwhile := received.Load()
	rig.Eventually(t, "the flood goes on", func() bool { return received.Load() > meanwhile })
	for _, conn := range open {
		conn.SetLinger(0)
	}
	closeEach(open)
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
