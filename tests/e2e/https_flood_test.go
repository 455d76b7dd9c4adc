package e2e

import (
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"egress-guard/tests/rig"
)

// httpsFlood is a node on which one function misbehaves, beside a neighbour.
type httpsFlood struct {
	*httpsNode
	t   *testing.T
	api *rig.Server
}

// newHTTPSFlood starts an agent whose memory is capped at room bytes more than it began with.
func newHTTPSFlood(t *testing.T, room int) *httpsFlood {
	f := &httpsFlood{httpsNode: newHTTPSNode(t), t: t}
	f.api = f.remote.ServeHTTPS(443, f.Issue("*.fn.test"), nil, "h2")
	wantTwoPass(t, f.Client(f.function, inspectedHost), f.api.URL)
	f.agent.CapMemory(room)
	return f
}

func (f *httpsFlood) limitHits(limit string) int {
	return f.agent.Metric("egress_guard_limit_hits_total", "function=/fn/a", "limit="+limit)
}

// wantContained checks that the limit was hit, and that a neighbour is served
// and counted as ever.
func (f *httpsFlood) wantContained(limit string) {
	f.t.Helper()
	if limit != "" && f.limitHits(limit) == 0 {
		f.t.Errorf("the limit %s was not reported", limit)
	}
	wantTwoPass(f.t, f.Client(f.Function("/fn/neighbour"), "neighbour.fn.test"), f.api.URL)
}

// serveFrames is an HTTP/2 server in the clear that counts requests and answers
// none. It has no defences, so any that shows is the guard's.
func (f *httpsFlood) serveFrames() (addr string, requests *atomic.Int64) {
	requests = new(atomic.Int64)
	return f.remote.ServeTCP(80, func(conn *net.TCPConn) {
		framer := http2.NewFramer(conn, conn)
		framer.WriteSettings()
		io.CopyN(io.Discard, conn, int64(len(http2.ClientPreface)))
		for frame, err := framer.ReadFrame(); err == nil; frame, err = framer.ReadFrame() {
			if frame.Header().Type == http2.FrameHeaders {
				requests.Add(1)
			}
		}
	}), requests
}

func (f *httpsFlood) dialHTTP2(addr string) (*net.TCPConn, *http2.Framer) {
	conn := f.function.Dial(addr)
	framer := http2.NewFramer(conn, conn)
	io.WriteString(conn, http2.ClientPreface)
	rig.Check(f.t, framer.WriteSettings())
	return conn, framer
}

// getFrames returns count GET requests from stream first on, each reset at once if so asked.
func getFrames(first, count int, reset bool) []byte {
	var block, wire bytes.Buffer
	encoder, framer := hpack.NewEncoder(&block), http2.NewFramer(&wire, nil)
	for _, field := range [][2]string{{":method", "GET"}, {":scheme", "http"}, {":path", "/"}} {
		encoder.WriteField(hpack.HeaderField{Name: field[0], Value: field[1]})
	}
	for i := range count {
		id := uint32(first + 2*i)
		framer.WriteHeaders(http2.HeadersFrameParam{StreamID: id, BlockFragment: block.Bytes(), EndHeaders: true, EndStream: true})
		if reset {
			framer.WriteRSTStream(id, http2.ErrCodeCancel)
		}
	}
	return wire.Bytes()
}

func wantCalmDown(t *testing.T, framer *http2.Framer) {
	t.Helper()
	for {
		frame, err := framer.ReadFrame()
		rig.Check(t, err)
		if goAway, ok := frame.(*http2.GoAwayFrame); ok {
			rig.Equal(t, "GOAWAY's code", goAway.ErrCode, http2.ErrCodeEnhanceYourCalm)
			return
		}
	}
}

func TestHTTP2RapidReset(t *testing.T) {
	t.Parallel()
	f := newHTTPSFlood(t, 32<<20)
	f.Policy("a.yaml", rig.Policy("", "/fn/a", "local: 2, global: unlimited", "priority: 1"))
	plain := f.remote.Serve(81, nil)
	rig.Eventually(t, "the policy is in force", func() bool { return f.function.Admitted(3, plain.URL, rig.Untraced) == 3 })
	addr, requests := f.serveFrames()
	before := f.agent.Requests("/fn/a", "allowed")

	conn, framer := f.dialHTTP2(addr)
	go conn.Write(getFrames(1, 200_000, true))
	wantCalmDown(t, framer)

	rig.Await(t, "requests at the server", func() int { return int(requests.Load()) }, f.agent.Requests("/fn/a", "allowed")-before)
	f.wantContained("http2_resets")
}

func TestHTTP2EndlessContinuation(t *testing.T) {
	t.Parallel()
	f := newHTTPSFlood(t, 96<<20)
	addr, requests := f.serveFrames()
	empty := []byte{0, 0, 0, byte(http2.FrameContinuation), 0, 0, 0, 0, 1}
	conn, framer := f.dialHTTP2(addr)
	framer.WriteHeaders(http2.HeadersFrameParam{StreamID: 1})
	go conn.Write(slices.Repeat(empty, 100_000))
	wantCalmDown(t, framer)

	// Heads that stop just short of the limit, on many connections.
	fragment := make([]byte, 16<<10)
	for range rig.Scale(200, 110) {
		_, framer := f.dialHTTP2(addr)
		framer.WriteHeaders(http2.HeadersFrameParam{StreamID: 1})
		for range 15 {
			framer.WriteContinuation(1, false, fragment)
		}
	}
	rig.Eventually(t, "the allowance is used up", func() bool { return f.limitHits("buffered_bytes") > 0 })

	rig.Equal(t, "requests at the server", requests.Load(), 0)
	f.wantContained("head_size")
}

func TestHTTP2ClientThatNeverReads(t *testing.T) {
	t.Parallel()
	f := newHTTPSFlood(t, 160<<20)
	addr, requests := f.serveFrames()

	// It grants no credit either, so each refusal's body has to wait.
	conn, _ := f.dialHTTP2(addr)
	go conn.Write(getFrames(1, rig.Scale(500_000, 200_000), false))
	rig.Eventually(t, "refusals pile up", func() bool { return f.agent.Requests("/fn/a", "refused") > 1000 })
	f.wantContained("")

	// With the allowance used up, there may be no room even to wait with a GOAWAY.
	if _, err := io.Copy(io.Discard, conn); !errors.Is(err, syscall.ECONNRESET) {
		rig.Check(t, err)
	}
	rig.Equal(t, "requests at the server", requests.Load(), 2)
	f.wantContained("buffered_bytes")
}

func TestAFloodOfTLSNames(t *testing.T) {
	t.Parallel()
	f := newHTTPSFlood(t, 32<<20)
	config := f.Client(f.function, "").Transport.(*http.Transport).TLSClientConfig
	handshake := func(name string) error {
		conn, err := f.function.TryDial(rig.Context(t), "tcp", f.api.Addr)
		rig.Check(t, err)
		defer conn.Close()
		config := config.Clone()
		config.ServerName, config.CurvePreferences = name, []tls.CurveID{tls.X25519}
		return tls.Client(conn, config).HandshakeContext(rig.Context(t))
	}

	// Names that the upstream cannot vouch for cost no leaf, and few log lines.
	for i := range 30 {
		if handshake(fmt.Sprintf("n%d.deep.fn.test", i)) == nil {
			t.Fatal("got a leaf for a name that the upstream does not have")
		}
	}
	if lines := strings.Count(f.agent.Logs(), "certificate is not valid"); lines == 0 || lines > 20 {
		t.Errorf("%d log lines for 30 names", lines)
	}

	for i := range rig.Scale(20_000, 100) {
		if handshake(fmt.Sprintf("n%d.fn.test", i)) != nil {
			break
		}
	}
	// Under emulation, handshakes come more slowly than the limit allows.
	f.wantContained(rig.Scale("tls_names", ""))
	wantTwoPass(t, f.Client(f.function, inspectedHost), f.api.URL)
}
