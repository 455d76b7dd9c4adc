//go:build outside

package outside

import (
	"bufio"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"egress-guard/tests/pki"
	"egress-guard/tests/rig"
)

const (
	// nodeMemory is what all functions together may make the agent hold under the chart's limit.
	nodeMemory = rig.ChartMemory / 3
	// relayedGet makes its connection relayed, by offering h2c.
	relayedGet = "GET / HTTP/1.1\r\nHost: api\r\nConnection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: \r\n\r\n"
)

var partialHead = "GET / HTTP/1.1\r\nHost: api\r\nX: " + strings.Repeat("x", 60_000)

// A crowd is a node whose agent has the chart's memory limit, with functions that
// misbehave and a neighbour that does not.
type crowd struct {
	*rig.Node
	*rig.Inspection
	t           *testing.T
	agent       *rig.Agent
	memory      *rig.MemoryCgroup
	noisy       []*rig.Function
	neighbour   *rig.Function
	api, secure *rig.Server
	endless     string // the address of a download that never ends
	trust       *tls.Config
	failed      sync.Once
}

func newCrowd(t *testing.T, functions int) *crowd {
	node := rig.NewNode(t)
	c := &crowd{Node: node, Inspection: node.Inspect("*.fn.test"), t: t, neighbour: node.Function("/fn/neighbour")}
	c.trust = &tls.Config{RootCAs: pki.Pool(t, c.CAFile), ServerName: "api.fn.test", CurvePreferences: []tls.CurveID{tls.X25519}}
	remote, block := node.Remote(), make([]byte, 32<<10)
	c.api, c.secure = remote.Serve(80, nil), remote.ServeHTTPS(443, c.Issue("*.fn.test"), nil)
	c.endless = remote.ServeTCP(81, func(conn *net.TCPConn) {
		conn.SetWriteBuffer(len(block))
		_, err := http.ReadRequest(bufio.NewReader(conn))
		io.WriteString(conn, "HTTP/1.1 200 OK\r\n\r\n")
		for sent := 0; err == nil && sent < 1<<30; sent += len(block) {
			_, err = conn.Write(block)
		}
	})
	for i := range functions {
		c.noisy = append(c.noisy, node.Function(fmt.Sprint("/fn/noisy-", i)))
	}
	c.Policy("all.yaml", rig.Policy("", "/fn/*", "local: 2, global: unlimited", c.Line))
	c.agent, c.memory = c.StartWithin(rig.ChartMemory, c.Flags...)
	c.wantNeighbourServed()
	return c
}

// flood has all noisy functions at once open count connections each, and use them.
// They stay open, unless the agent ends them.
func (c *crowd) flood(count int, address string, use func(net.Conn)) {
	var flooding sync.WaitGroup
	for _, f := range c.noisy {
		const clients = 50 // a reset takes until TCP's first retransmission
		for first := range min(clients, count) {
			flooding.Go(func() {
				for i := first; i < count; i += clients {
					c.open(f.DialContext, address, use)
				}
			})
		}
	}
	flooding.Wait()
}

func (c *crowd) open(dial func(context.Context, string, string) (net.Conn, error), address string, use func(net.Conn)) {
	conn, err := dial(rig.Context(c.t), "tcp", address)
	if err != nil {
		c.failed.Do(func() { c.t.Error(err) })
		return
	}
	c.t.Cleanup(func() { conn.Close() })
	conn.SetDeadline(time.Now().Add(rig.Patience))
	use(conn)
}

func sending(text string) func(net.Conn) {
	return func(conn net.Conn) { io.WriteString(conn, text) }
}

// callInspected makes one request, and leaves the connection idle.
func (c *crowd) callInspected(conn net.Conn) error {
	secure := tls.Client(conn, c.trust)
	io.WriteString(secure, "GET / HTTP/1.1\r\nHost: api.fn.test\r\n\r\n")
	_, err := http.ReadResponse(bufio.NewReader(secure), nil)
	return err
}

func (c *crowd) hits(limit string, labels ...string) int {
	return c.agent.Metric("egress_guard_limit_hits_total", append(labels, "limit="+limit)...)
}

// wantNeighbourServed checks all that takes the agent's memory: refusals, long heads and inspection.
func (c *crowd) wantNeighbourServed() {
	c.t.Helper()
	trace := rig.NewTrace()
	for range 2 {
		conn := c.neighbour.Dial(c.api.Addr)
		io.WriteString(conn, partialHead+"\r\ntraceparent: "+trace.Parent()+"\r\n\r\n")
		response, err := http.ReadResponse(bufio.NewReader(conn), nil)
		rig.Check(c.t, err)
		rig.Equal(c.t, "status", response.StatusCode, http.StatusOK)
	}
	rig.Refused(c.t, c.neighbour.Get(c.api.URL, trace))
	rig.Check(c.t, c.callInspected(c.neighbour.Dial(c.secure.Addr)))
	rig.Equal(c.t, "stalls", c.agent.Metric("egress_guard_stalls_total"), 0)
	rig.Equal(c.t, "the neighbour's refusals for memory", c.hits("node_memory", "function=/fn/neighbour"), 0)
}

func (c *crowd) awaitBound() {
	c.t.Helper()
	rig.Eventually(c.t, "the node's memory is used up", func() bool { return c.hits("node_memory") > 0 })
}

func TestManyFunctionsWithHeadsThatNeverEnd(t *testing.T) {
	c := newCrowd(t, 14)
	older := c.neighbour.Open(c.api.Addr).Relay()
	served := c.api.Requests()

	c.flood(600, c.api.Addr, sending(partialHead))

	c.awaitBound()
	rig.Equal(t, "requests upstream", c.api.Requests(), served)
	c.wantNeighbourServed()
	older.SetDeadline(time.Now().Add(rig.Patience))
	rig.Equal(t, "status on the neighbour's older connection", older.Get("/", rig.NewTrace()).Status, http.StatusOK)
}

func TestDownloadsThatNobodyReads(t *testing.T) {
	c := newCrowd(t, 1)

	c.flood(1000, c.endless, sending(relayedGet))

	rig.Eventually(t, "downloads are reset", func() bool { return c.hits("node_memory")+c.hits("buffered_bytes") > 0 })
	rig.Eventually(t, "the sockets' queues are within the bound", func() bool { return c.memory.Sockets() < nodeMemory })
	c.wantNeighbourServed()
	if peak := c.memory.Peak(); peak > 2*nodeMemory {
		t.Errorf("the agent took %d MiB", peak>>20)
	}
}

func TestIdleInspectedConnections(t *testing.T) {
	c := newCrowd(t, 1)
	var idle atomic.Int64
	before := c.agent.Memory()

	c.flood(6000, c.secure.Addr, func(conn net.Conn) {
		if c.callInspected(conn) == nil {
			idle.Add(1)
		}
	})

	c.awaitBound()
	grown := c.agent.Memory() - before
	t.Logf("%d connections take %d MiB", idle.Load(), grown>>20)
	if idle.Load() < 4000 || grown > nodeMemory+nodeMemory/4 {
		t.Errorf("want at least 4000, in %d MiB and a quarter for the collector", nodeMemory>>20)
	}
	c.wantNeighbourServed()
}

// Together they ask for more than the agent's limit: 350 MiB for heads, 300 MiB for
// queues, and 400 MiB for heads that arrive. Heads go to listeners that accept nothing,
// which spares the test a descriptor for each.
func TestAHundredFunctionsFloodTogether(t *testing.T) {
	c := newCrowd(t, 100)
	outsider, sink := c.Remote(), c.Remote()
	sink.Listen(80)
	for i, f := range c.noisy {
		f.Listen(8000 + i)
		for range 64 {
			c.open(outsider.DialContext, c.Addr(8000+i), sending(partialHead))
		}
	}

	c.flood(5, c.secure.Addr, func(conn net.Conn) { c.callInspected(conn) })
	c.flood(40, sink.Addr(80), sending(partialHead))
	c.flood(10, c.endless, sending(relayedGet))

	c.awaitBound()
	c.wantNeighbourServed()
	before := c.agent.Metric("egress_guard_inbound_requests_total", "function=/fn/neighbour")
	c.open(outsider.DialContext, c.neighbour.Serve(7999, nil).Addr, sending(partialHead+"\r\n\r\n"))
	c.agent.AwaitMetric(before+1, "egress_guard_inbound_requests_total", "function=/fn/neighbour")
}
