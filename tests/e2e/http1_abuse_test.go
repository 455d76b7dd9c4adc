package e2e

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	"egress-guard/tests/rig"
)

// allowance is what one function may have the agent hold for it.
const allowance = 64 << 20

func newPlainFlood(t *testing.T, room int) *flood {
	return newFlood(t, room, func(node *rig.Node) *rig.Agent { return node.Start() })
}

func (f *flood) bufferLimitHits() int {
	return f.agent.Metric("egress_guard_limit_hits_total", "function=/fn/noisy", "limit=buffered_bytes")
}

func TestHeadsThatNeverEnd(t *testing.T) {
	t.Parallel()
	// The collector lets the heap grow to twice what is held.
	f := newPlainFlood(t, smallRoom+2*allowance)
	served := f.api.Requests()
	head := "GET / HTTP/1.1\r\nHost: api\r\nX: " + strings.Repeat("x", 60<<10)
	count := rig.Scale(3*allowance, allowance+allowance/8) / len(head)

	// Whoever finds no room is told so at once.
	statuses := make(chan string, count)
	open := f.openConnections(count)
	for _, conn := range open {
		_, err := io.WriteString(conn, head)
		rig.Check(t, err)
		go func() {
			status := make([]byte, len("HTTP/1.1 503"))
			io.ReadFull(conn, status)
			statuses <- string(status)
		}()
	}
	for range count - allowance/len(head) {
		select {
		case status := <-statuses:
			rig.Equal(t, "reply", status, "HTTP/1.1 503")
		case <-rig.Context(t).Done():
			t.Fatal("more heads are held than the allowance has room for")
		}
	}
	if f.bufferLimitHits() == 0 {
		t.Error("the limit is not counted")
	}
	rig.Equal(t, "requests upstream", f.api.Requests(), served)

	f.wantContained()
	neighbour := newWireEnd(t, f.neighbour.Dial(f.api.Addr))
	neighbour.send(head + "\r\n\r\n")
	neighbour.wantStatus(http.StatusOK)
	closeEach(open)
	f.wantRecovery()
}

func TestHeadsThatTrickleAreChargedWhenWhole(t *testing.T) {
	t.Parallel()
	f := newPlainFlood(t, smallRoom)
	served := f.api.Requests()
	open := f.openConnections(rig.Scale(200, 10))
	head := fmt.Sprintf("GET / HTTP/1.1\r\nHost: api\r\ntraceparent: %s\r\n\r\n", rig.NewTrace().Parent())
	for i := range len(head) {
		if i == len(head)/2 {
			rig.Equal(t, "requests upstream", f.api.Requests(), served)
			f.wantContained()
			served = f.api.Requests()
		}
		for _, conn := range open {
			_, err := io.WriteString(conn, head[i:i+1])
			rig.Check(t, err)
		}
	}

	statuses := map[string]int{}
	for _, conn := range open {
		line, err := newWireEnd(t, conn.(*net.TCPConn)).in.ReadString('\n')
		rig.Check(t, err)
		statuses[strings.TrimSpace(line)]++
	}
	rig.Equal(t, "refused", statuses["HTTP/1.1 429 Too Many Requests"], len(open)-2)
	rig.Equal(t, "requests upstream", f.api.Requests()-served, 2)
}

// pour writes text over and over, until 1 GiB is written or the connection ends.
func pour(conn net.Conn, text string) {
	for range (1 << 30) / len(text) {
		if _, err := io.WriteString(conn, text); err != nil {
			return
		}
	}
}

func TestAFunctionThatNeverReads(t *testing.T) {
	t.Parallel()
	const maxStalled = allowance / (64 << 10)
	f := newPlainFlood(t, smallRoom)
	const endless = "HTTP/1.1 200 OK\r\n\r\n"
	block := strings.Repeat("\x00", 32<<10)
	source := f.Remote().ServeTCP(81, func(conn *net.TCPConn) {
		conn.SetWriteBuffer(len(block))
		if _, err := http.ReadRequest(bufio.NewReader(conn)); err == nil {
			io.WriteString(conn, endless)
			pour(conn, block)
		}
	})
	// The agent buffers only for relayed connections, and this offer makes one.
	download := func(from *rig.Function) *wireEnd {
		client := newWireEnd(t, from.Dial(source))
		client.send(tracedRequest("GET", rig.NewTrace(), "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: \r\n"))
		return client
	}

	idle := f.agent.Descriptors()
	var open []*wireEnd
	for range rig.Scale(maxStalled+100, 50) {
		open = append(open, download(f.noisy))
	}
	rig.Eventually(t, "those past the limit are reset", func() bool { return f.bufferLimitHits() >= len(open)-maxStalled })

	f.wantContained()
	neighbour := download(f.neighbour)
	neighbour.want(endless + strings.Repeat(block, 128))
	neighbour.Close()
	closeEach(open)
	rig.Eventually(t, "the agent has let go of the connections", func() bool { return f.agent.Descriptors() <= idle })
	f.wantRecovery()
}

func TestEndlessPipelining(t *testing.T) {
	t.Parallel()
	f := newPlainFlood(t, smallRoom)
	served := f.api.Requests()
	requests := strings.Repeat(plainGet, 1000)
	open := f.openConnections(rig.Scale(8, 2))
	for i, conn := range open {
		go pour(conn, requests)
		if i%2 == 0 {
			go io.Copy(io.Discard, conn)
		}
	}
	rig.Eventually(t, "the flood is under way", func() bool {
		return f.agent.Requests("/fn/noisy", "refused") > rig.Scale(20_000, 2_000)
	})

	rig.Await(t, "requests upstream", f.api.Requests, served+2)
	f.wantContained()
	closeEach(open)
	f.wantRecovery()
}
