package proxy

import (
	"io"
	"runtime"
	"strings"
	"testing"

	"egress-guard/userspace/decide"
)

func TestUnfinishedHeadsUseUpOnlyTheirFunctionsAllowance(t *testing.T) {
	f := newFixture(t)
	neighbour := f.function("neighbour")
	const room = 48 << 10
	f.caller.Reserve(decide.Allowance - room)
	defer f.caller.Release(decide.Allowance - room)

	head := "GET / HTTP/1.1\r\nX: " + strings.Repeat("x", room+1)
	w := f.connect()
	w.client.send(head)
	w.client.wantLast(503)
	w.server.wantEOF()
	if got := f.stats().Limits["buffered_bytes"]; got != 1 {
		t.Errorf("the limit was counted %d times", got)
	}
	neighbour.connect().ask(head + "\r\n\r\n")
	f.connect().roundTrip()
}

func TestPeerThatNeverReads(t *testing.T) {
	const longStallCost, kernelShare = 64 << 10, 4 // as docs/limits.md says
	for name, c := range map[string]struct {
		room int
		fill func(*wire)
	}{
		"with no room to wait": {0, func(w *wire) {
			w.ask(get("/"))
			w.tell("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
			_ = w.accepted.SetWriteBuffer(1)
			go flood(w.server, "1\r\nx\r\n")
		}},
		"with no room to wait long": {longStallCost - 1, func(w *wire) { go flood(w.client, "\x00") }},
		"with no room for large socket buffers": {longStallCost, func(w *wire) {
			_ = w.accepted.SetReadBuffer(kernelShare * longStallCost) // the kernel doubles it
			go flood(w.client, "\x00")
		}},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			f.caller.Reserve(decide.Allowance - c.room)
			defer f.caller.Release(decide.Allowance - c.room)
			w := f.connect()
			c.fill(w)
			w.wantServed()
			if got := f.stats().Limits["buffered_bytes"]; got != 1 {
				t.Errorf("the limit was counted %d times", got)
			}
		})
	}
}

func TestStalledStreamResumes(t *testing.T) {
	f := newFixture(t)
	w := f.connect()
	stream := "\x00" + noise(32<<20)
	go func() { _, _ = io.WriteString(w.client, stream) }()
	f.untilStalled(w)
	w.server.want(stream)
}

func TestDeepPipeline(t *testing.T) {
	const depth = 4 * maxMarked
	f := newFixture(t)
	w := f.connect()
	w.ask(strings.Repeat(get("/"), depth))
	w.tell(strings.Repeat(okReply, depth))

	const head, reply = "HEAD / HTTP/1.1\r\nHost: h\r\n\r\n", "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n"
	go func() { _, _ = io.WriteString(w.client, strings.Repeat(head, depth)) }()
	for sent := uint64(maxMarked); sent <= depth; sent += maxMarked {
		w.server.want(strings.Repeat(head, maxMarked))
		f.wantCharged(depth+sent, 0)
		w.tell(strings.Repeat(reply, maxMarked))
	}
}

const tracedRequest = "GET /functions/v1/checkout?item=42 HTTP/1.1\r\nHost: example.test\r\nUser-Agent: bench\r\n" +
	"Accept: */*\r\ntraceparent: 00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01\r\n\r\n"

// exchanger returns a function that makes one request, and allocates nothing itself.
func exchanger(w *wire) func() {
	request, response, buf := []byte(tracedRequest), []byte(okReply), make([]byte, len(tracedRequest))
	move := func(from, to *party, b []byte) {
		_, _ = from.Write(b)
		if _, err := io.ReadFull(to.TCPConn, buf[:len(b)]); err != nil {
			from.t.Fatal(err)
		}
	}
	return func() {
		move(w.client, w.server, request)
		move(w.server, w.client, response)
	}
}

func BenchmarkKeepAlive(b *testing.B) {
	exchange := exchanger(newFixture(b).connect())
	b.ReportAllocs()
	for b.Loop() {
		exchange()
	}
}

// BenchmarkIdleConnection includes the test's own ends of each connection, without their buffers.
func BenchmarkIdleConnection(b *testing.B) {
	const count = 2000
	inUse := func() uint64 {
		runtime.GC()
		var m runtime.MemStats
		runtime.ReadMemStats(&m)
		return m.HeapAlloc + m.StackInuse
	}
	f := newFixture(b)
	before := inUse()
	for range count {
		w := f.connect()
		exchanger(w)()
		w.client.in, w.server.in = nil, nil
	}
	b.ReportMetric(float64(inUse()-before)/count, "B/connection")
}
