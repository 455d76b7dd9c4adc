package http2

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"egress-guard/userspace/wire/header"
)

// duplex is an in-memory Conn with no buffer, so a peer that does not read
// blocks the relay at once.
type duplex struct {
	net.Conn // for reading
	w        net.Conn
}

func newDuplex() (a, b *duplex) {
	ar, bw := net.Pipe()
	br, aw := net.Pipe()
	return &duplex{ar, aw}, &duplex{br, bw}
}

func (d *duplex) Write(b []byte) (int, error)        { return d.w.Write(b) }
func (d *duplex) CloseWrite() error                  { return d.w.Close() }
func (d *duplex) SetWriteDeadline(t time.Time) error { return d.w.SetWriteDeadline(t) }
func (d *duplex) Close() error                       { d.w.Close(); return d.Conn.Close() }

var problem = `{"title":"Too Many Requests"}` + strings.Repeat(" ", 271)

// testGuard refuses the paths that begin with /no.
type testGuard struct {
	places                      atomic.Int64
	allowance, resets, reserved atomic.Int64

	mu      sync.Mutex
	charged []Request
	limits  []string
}

func newGuard() *testGuard {
	g := new(testGuard)
	g.allowance.Store(64 << 20)
	g.resets.Store(1 << 30)
	return g
}

func (g *testGuard) Charge(r Request, _ header.Fields) (Place, *Refusal) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.charged = append(g.charged, r)
	if !strings.HasPrefix(r.Path, "/no") {
		g.places.Add(1)
		return g, nil
	}
	return nil, &Refusal{Problem: []byte(problem), Detail: "100% spent", RetryAfter: 1500 * time.Millisecond, TraceSpent: !r.Trace.IsZero()}
}

func (g *testGuard) Return() { g.places.Add(-1) }

func (g *testGuard) Reserve(n int) bool {
	if g.reserved.Add(int64(n)) > g.allowance.Load() {
		g.Release(n)
		return false
	}
	return true
}

func (g *testGuard) Release(n int)    { g.reserved.Add(-int64(n)) }
func (g *testGuard) AllowReset() bool { return g.resets.Add(-1) >= 0 }

func (g *testGuard) CountLimit(name string) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.limits = append(g.limits, name)
}

// A peer is a scripted endpoint. It notes what it receives as lines of text.
type peer struct {
	*http2.Framer
	t       *testing.T
	conn    *duplex
	encoder *hpack.Encoder
	block   bytes.Buffer

	mu    sync.Mutex
	lines []string
}

func newPeer(t *testing.T, conn *duplex) *peer {
	p := &peer{Framer: http2.NewFramer(conn, nil), t: t, conn: conn}
	p.AllowIllegalWrites = true
	p.encoder = hpack.NewEncoder(&p.block)
	return p
}

func (p *peer) listen(skip int) {
	io.CopyN(io.Discard, p.conn, int64(skip))
	framer := http2.NewFramer(nil, p.conn)
	framer.ReadMetaHeaders = hpack.NewDecoder(maxTableSize, nil)
	for {
		f, err := framer.ReadFrame()
		line := fmt.Sprint(err)
		if err == nil {
			line = describe(f)
		}
		p.mu.Lock()
		p.lines = append(p.lines, line)
		p.mu.Unlock()
		if err != nil {
			return
		}
	}
}

func describe(f http2.Frame) string {
	line := fmt.Sprint(f.Header().Type, " ", f.Header().StreamID)
	switch f := f.(type) {
	case *http2.MetaHeadersFrame:
		for _, field := range f.Fields {
			line += " " + field.Name + "=" + field.Value
		}
	case *http2.DataFrame:
		line += fmt.Sprint(" ", f.Length)
	case *http2.WindowUpdateFrame:
		line += fmt.Sprint(" +", f.Increment)
	case *http2.RSTStreamFrame:
		line += fmt.Sprint(" ", f.ErrCode)
	case *http2.GoAwayFrame:
		line += fmt.Sprint(" ", f.ErrCode, " ", f.LastStreamID)
	case *http2.SettingsFrame:
		for i := range f.NumSettings() {
			line += fmt.Sprint(" ", f.Setting(i))
		}
	}
	if f, ok := f.(interface{ StreamEnded() bool }); ok && f.StreamEnded() {
		line += " end"
	}
	return line
}

func (p *peer) encode(fields ...string) []byte {
	p.block.Reset()
	for _, field := range fields {
		name, value, _ := strings.Cut(field, "=")
		p.encoder.WriteField(hpack.HeaderField{Name: name, Value: value})
	}
	return p.block.Bytes()
}

func (p *peer) headers(id uint32, end bool, fields ...string) {
	block := p.encode(fields...)
	n := min(len(block), maxFrameSize)
	p.WriteHeaders(http2.HeadersFrameParam{StreamID: id, BlockFragment: block[:n], EndStream: end, EndHeaders: n == len(block)})
	for block = block[n:]; len(block) > 0; block = block[n:] {
		n = min(len(block), maxFrameSize)
		p.WriteContinuation(id, n == len(block), block[:n])
	}
}

// received returns what has come since the last call, once all is quiet.
func (p *peer) received() []string {
	synctest.Wait()
	p.mu.Lock()
	defer p.mu.Unlock()
	lines := p.lines
	p.lines = nil
	return lines
}

func (p *peer) expect(want ...string) {
	p.t.Helper()
	if got := p.received(); !slices.Equal(got, want) {
		p.t.Fatalf("received\n\t%.300q\nwant\n\t%.300q", got, want)
	}
}

// A scene is a relay between two peers.
type scene struct {
	client, server *peer
	guard          *testGuard
	relay          *Relay
	done           chan error
}

func newScene(t *testing.T, upgraded bool) *scene {
	client, clientLeg := newDuplex()
	server, serverLeg := newDuplex()
	s := &scene{client: newPeer(t, client), server: newPeer(t, server), guard: newGuard(), done: make(chan error, 1)}
	s.relay = New(clientLeg, serverLeg, s.guard, upgraded)
	go func() {
		s.done <- s.relay.Run()
		close(s.done)
		clientLeg.Close()
		serverLeg.Close()
	}()
	t.Cleanup(func() {
		client.Close()
		server.Close()
		<-s.done
		if n := s.guard.places.Load(); n != 0 {
			t.Errorf("%d places are not returned", n)
		}
		if n := s.guard.reserved.Load(); n != 0 {
			t.Errorf("%d bytes stay reserved", n)
		}
	})
	return s
}

func (s *scene) greet() {
	go s.client.listen(0)
	go s.server.listen(len(http2.ClientPreface))
	io.WriteString(s.client.conn, http2.ClientPreface)
	s.client.WriteSettings()
	s.server.WriteSettings()
	s.client.expect("SETTINGS 0")
	s.server.expect("SETTINGS 0")
}

// play runs script on a connection whose prefaces are through.
func play(t *testing.T, script func(t *testing.T, s *scene)) {
	synctest.Test(t, func(t *testing.T) {
		s := newScene(t, false)
		s.greet()
		script(t, s)
	})
}

// refusalHead is the line for the head of a 429 that has a body.
func refusalHead(id int) string {
	return fmt.Sprintf("HEADERS %d :status=429 content-type=application/problem+json cache-control=no-store "+
		"proxy-status=egress-guard; error=http_request_error retry-after=2 content-length=300", id)
}
