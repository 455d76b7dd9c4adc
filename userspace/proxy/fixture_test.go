package proxy

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"runtime"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"egress-guard/policy"
	"egress-guard/userspace/decide"
	"egress-guard/userspace/limiter"
)

// patience only ends a test that has already failed.
const patience = time.Minute

// fixture is a proxy and one function. It may call any path but those under /no.
type fixture struct {
	t        testing.TB
	proxy    *Proxy
	guard    *decide.Guard
	caller   *decide.Caller
	listener *net.TCPListener
}

const fixturePolicy = `
key: %s
cgroup: /fn
rules:
  - {matches: "^http://[^/]*/no", ttl: 3600, counter: none, budget: {local: 0, global: 0}}
  - {matches: "/once", ttl: 3600, counter: once, budget: {local: 1, global: 1}}
  - {matches: ".*", ttl: 3600, budget: {local: 100000000, global: 100000000}}
`

func newFixture(t testing.TB) *fixture {
	t.Helper()
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	f := &fixture{t: t, proxy: New(Options{}), listener: listener}
	f.proxy.closingTime = time.Millisecond // most servers here never close
	f.guard = decide.New(decide.Options{Limiter: limiter.NewTable(1000), Logger: f.proxy.log})
	return f.function("fn")
}

// function returns the same proxy, as another function uses it.
func (f *fixture) function(name string) *fixture {
	f.t.Helper()
	other := *f
	other.caller = f.guard.NewCaller("/" + name)
	other.bind(fmt.Sprintf(fixturePolicy, name))
	f.t.Cleanup(func() {
		if !other.caller.Reserve(decide.Allowance) {
			f.t.Errorf("%s did not get all of its allowance back", name)
		}
	})
	return &other
}

func (f *fixture) bind(yaml string) {
	f.t.Helper()
	p, err := policy.Parse("fn.yaml", []byte(yaml))
	if err != nil {
		f.t.Fatal(err)
	}
	f.caller.Bind(policy.Selection{Policy: p, Function: p.Key})
}

func (f *fixture) stats() decide.FunctionStats {
	for _, s := range f.guard.Stats() {
		if s.Function == f.caller.Function() {
			return s
		}
	}
	return decide.FunctionStats{}
}

func (f *fixture) wantCharged(allowed, refused uint64) {
	f.t.Helper()
	if s := f.stats(); s.Allowed != allowed || s.Refused != refused {
		f.t.Errorf("%d allowed and %d refused, want %d and %d", s.Allowed, s.Refused, allowed, refused)
	}
}

// until waits for something that gives no signal.
func (f *fixture) until(what string, done func() bool) {
	f.t.Helper()
	for deadline := time.Now().Add(patience); !done(); runtime.Gosched() {
		if time.Now().After(deadline) {
			f.t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// untilRead waits until the proxy has read all that has reached one of its sockets.
func (f *fixture) untilRead(c *net.TCPConn) {
	f.t.Helper()
	empty := func(fd int) bool {
		n, err := unix.IoctlGetInt(fd, unix.SIOCINQ)
		return n == 0 && err == nil
	}
	f.until("the proxy has read", func() bool { return holdsFor(c, empty) })
}

// holdsFor asks a question about a socket that is still open.
func holdsFor(c syscall.Conn, question func(fd int) bool) (yes bool) {
	if raw, err := c.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { yes = question(int(fd)) })
	}
	return yes
}

// wire is a connection through the proxy.
type wire struct {
	client, server *party
	accepted       *net.TCPConn  // the proxy's end of the client's connection
	upstream       *net.TCPConn  // and of the server's
	served         chan struct{} // closed when Serve has returned
}

func (f *fixture) pair() (dialled, accepted *net.TCPConn) {
	f.t.Helper()
	dialled, err := net.DialTCP("tcp", nil, f.listener.Addr().(*net.TCPAddr))
	if err != nil {
		f.t.Fatal(err)
	}
	if accepted, err = f.listener.AcceptTCP(); err != nil {
		f.t.Fatal(err)
	}
	return dialled, accepted
}

func (f *fixture) connect() *wire {
	f.t.Helper()
	return f.resume(Resume{})
}

func (f *fixture) resume(from Resume) *wire {
	f.t.Helper()
	client, accepted := f.pair()
	upstream, server := f.pair()
	_ = accepted.SetLinger(0)
	_ = upstream.SetLinger(0)
	w := &wire{f.party(client), f.party(server), accepted, upstream, make(chan struct{})}
	go func() {
		defer close(w.served)
		f.proxy.Serve(accepted, upstream, netip.MustParseAddrPort("192.0.2.1:8080"), f.caller, from)
	}()
	f.t.Cleanup(func() {
		w.client.reset()
		w.server.reset()
		w.wantServed()
	})
	return w
}

func (w *wire) wantServed() {
	w.client.t.Helper()
	select {
	case <-w.served:
	case <-time.After(patience):
		w.client.t.Fatal("Serve has not returned")
	}
}

// ask sends bytes that must reach the server, and tell bytes that must reach the client.
func (w *wire) ask(s string)  { w.client.t.Helper(); pass(w.client, w.server, s) }
func (w *wire) tell(s string) { w.client.t.Helper(); pass(w.server, w.client, s) }

func pass(from, to *party, s string) {
	from.t.Helper()
	sent := make(chan struct{})
	go func() {
		defer close(sent)
		_, _ = io.WriteString(from, s) // a failure shows at the other end
	}()
	to.want(s)
	<-sent
}

const okReply = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"

func get(path string) string { return "GET " + path + " HTTP/1.1\r\nHost: example.test\r\n\r\n" }

func post(path string, length int) string {
	return fmt.Sprintf("POST %s HTTP/1.1\r\nHost: example.test\r\nContent-Length: %d\r\n\r\n", path, length)
}

func (w *wire) roundTrip() {
	w.client.t.Helper()
	w.ask(get("/"))
	w.tell(okReply)
}

// party is a client or a server.
type party struct {
	*net.TCPConn
	t  testing.TB
	in *bufio.Reader
}

func (f *fixture) party(c *net.TCPConn) *party {
	_ = c.SetDeadline(time.Now().Add(patience))
	return &party{c, f.t, bufio.NewReader(c)}
}

func (p *party) send(s string) {
	p.t.Helper()
	if _, err := io.WriteString(p, s); err != nil {
		p.t.Fatal(err)
	}
}

func (p *party) reset() {
	_ = p.SetLinger(0)
	_ = p.Close()
}

func (p *party) want(s string) {
	p.t.Helper()
	got := make([]byte, len(s))
	if n, err := io.ReadFull(p.in, got); err != nil || !bytes.Equal(got, []byte(s)) {
		p.t.Fatalf("read %d bytes %.200q, %v; want %d bytes %.200q", n, got[:n], err, len(s), s)
	}
}

func (p *party) wantEnd(want error) {
	p.t.Helper()
	if b, err := p.in.Peek(1); !errors.Is(err, want) {
		b, _ = p.in.Peek(max(len(b), p.in.Buffered()))
		p.t.Fatalf("read %.200q, %v; want %v", b, err, want)
	}
}

func (p *party) wantEOF()   { p.t.Helper(); p.wantEnd(io.EOF) }
func (p *party) wantReset() { p.t.Helper(); p.wantEnd(syscall.ECONNRESET) }

// wantStatus reads a response, and returns it with its body.
func (p *party) wantStatus(status int) (*http.Response, string) {
	p.t.Helper()
	resp, err := http.ReadResponse(p.in, nil)
	if err != nil {
		p.t.Fatalf("want status %d: %v", status, err)
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	if err != nil || resp.StatusCode != status {
		p.t.Fatalf("got status %d, %q, %v; want %d", resp.StatusCode, body, err, status)
	}
	return resp, string(body)
}

// wantLast reads a response that ends the connection.
func (p *party) wantLast(status int) {
	p.t.Helper()
	if resp, _ := p.wantStatus(status); !resp.Close {
		p.t.Errorf("the %d does not announce the close", status)
	}
	p.wantEOF()
}
