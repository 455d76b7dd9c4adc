package e2e

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"egress-guard/policy"
	"egress-guard/tests/rig"
	"egress-guard/userspace/gate/arrivals"
	"egress-guard/userspace/wire/trace"
)

// These tests run the observer of `traces: received` on the real kernel with no
// agent around it, so that they can ask about an id the moment that it is read.

// tapped is the function "a" in /fn/a, and an observer.
type tapped struct {
	*testing.T
	*arrivals.Observer
	node       *rig.Node
	a, visitor *rig.Function
}

func newTapped(t *testing.T) *tapped {
	t.Parallel()
	node := rig.NewNode(t)
	observer, err := arrivals.New(string(node.Cgroup), nil, slog.New(slog.NewTextHandler(t.Output(), nil)))
	rig.Check(t, err)
	t.Cleanup(observer.Close)
	return &tapped{t, observer, node, node.Container("/fn/a"), node.Function("/visitor")}
}

var received = &policy.Policy{ReceivedTraces: true}

func (w *tapped) watch() *tapped {
	w.Watch("a", "/fn/a", received)
	return w
}

func (w *tapped) passes(cgroup string, id rig.Trace) bool {
	parsed, err := trace.ParseID(string(id))
	rig.Check(w, err)
	return w.Lookup("a", cgroup, parsed)
}

// judges checks that exactly the given ids count as received.
func (w *tapped) judges(ids ...rig.Trace) {
	w.Helper()
	for _, id := range ids {
		rig.Equal(w, "a received id passes", w.passes("/fn/a", id), true)
	}
	rig.Equal(w, "a made-up id passes", w.passes("/fn/a", rig.NewTrace()), false)
	rig.Equal(w, "fallback", w.Fallback("a"), "")
}

func (w *tapped) fallsBack(because string) {
	w.Helper()
	rig.Equal(w, "an unknown id passes", w.passes("/fn/a", rig.NewTrace()), true)
	if reason := w.Fallback("a"); !strings.Contains(reason, because) {
		w.Errorf("fallback = %q, want it to name %q", reason, because)
	}
}

func tracedHead(id rig.Trace, fields string) string {
	return "POST / HTTP/1.1\r\nHost: a\r\n" + fields + "traceparent: " + id.Parent() + "\r\n\r\n"
}

// askInParts writes each part by itself, and reads the reply.
func askInParts(t testing.TB, conn net.Conn, parts ...string) {
	t.Helper()
	for _, part := range parts {
		_, err := io.WriteString(conn, part)
		rig.Check(t, err)
	}
	reply, err := http.ReadResponse(bufio.NewReader(conn), nil)
	rig.Check(t, err)
	_, err = io.Copy(io.Discard, reply.Body)
	rig.Check(t, err)
	rig.Equal(t, "status", reply.StatusCode, http.StatusOK)
}

var swallowBody = http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
	_, _ = io.Copy(io.Discard, r.Body)
})

// visitOverTLS has the visitor send a request to a TLS server of the function.
func visitOverTLS(t testing.TB, visitor, function *rig.Function, handler http.Handler, id rig.Trace) {
	t.Helper()
	server := &httptest.Server{Listener: function.Listen(443), Config: &http.Server{Handler: handler}}
	server.StartTLS()
	defer server.Close()
	config := server.Client().Transport.(*http.Transport).TLSClientConfig.Clone()
	config.ServerName = "example.com" // the name in httptest's certificate
	conn := tls.Client(visitor.Dial(function.Host.Addr(443)), config)
	defer conn.Close()
	askInParts(t, conn, tracedHead(id, ""))
}

func TestInboundRequestsOfEveryShapeAreRead(t *testing.T) {
	w := newTapped(t).watch()
	server := w.a.Serve(80, swallowBody)
	neighbour := w.a.Sibling("/neighbour")
	body := strings.Repeat("x", rig.Scale(32<<20, 4<<20))
	chunks := strings.Repeat("1000\r\n"+body[:0x1000]+"\r\n", 100) + "0\r\n\r\n"

	for _, conn := range []net.Conn{
		w.visitor.Dial(server.Addr),
		w.visitor.Dial(server.Addr6),
		w.visitor.Dial(server.Addr, rig.MPTCP()),
		w.visitor.Dial(server.Addr, rig.Sockopt(unix.IPPROTO_TCP, unix.TCP_MAXSEG, 200)),
		neighbour.Dial("127.0.0.1:80"),
		neighbour.Dial("[::1]:80"),
	} {
		for _, request := range []func(rig.Trace) []string{
			func(id rig.Trace) []string { return []string{tracedHead(id, "")} },
			func(id rig.Trace) []string { return strings.Split(tracedHead(id, ""), "") },
			func(id rig.Trace) []string { return []string{tracedHead(id, "Cookie: "+body[:60_000]+"\r\n")} },
			func(id rig.Trace) []string { return []string{tracedHead(id, "Transfer-Encoding: chunked\r\n"), chunks} },
			func(id rig.Trace) []string {
				return []string{tracedHead(id, fmt.Sprintf("Content-Length: %d\r\n", len(body))) + body}
			},
			func(id rig.Trace) []string { return []string{tracedHead(id, "")} },
		} {
			id := rig.NewTrace()
			askInParts(t, conn, request(id)...)
			w.judges(id)
		}
	}
}

func TestInboundDataThatArrivesAtTheListenerIsRead(t *testing.T) {
	w := newTapped(t).watch()
	rig.Check(t, w.a.Host.Sysctl("ipv4/tcp_fastopen", "0x603")) // on every listener, with no cookie
	server := w.a.Serve(80, nil)
	id := rig.NewTrace()
	conn := w.visitor.Dial(server.Addr, rig.FastOpen())
	askInParts(t, conn, tracedHead(id, ""))
	w.judges(id)

	// With TCP_DEFER_ACCEPT, it is the first data that completes the handshake.
	listener := w.a.Listen(81)
	raw, err := listener.(*net.TCPListener).SyscallConn()
	rig.Check(t, err)
	rig.Check(t, raw.Control(func(fd uintptr) {
		err = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_DEFER_ACCEPT, 60)
	}))
	rig.Check(t, err)
	go func() { _ = http.Serve(listener, swallowBody) }()
	id = rig.NewTrace()
	askInParts(t, w.visitor.Dial(w.a.Host.Addr(81)), tracedHead(id, ""))
	w.judges(id)
}

func TestInboundIgnoresRepliesToTheFunctionsOwnCalls(t *testing.T) {
	w := newTapped(t)
	echo := w.node.Remote().ServeTCP(7, func(conn *net.TCPConn) { _, _ = io.Copy(conn, conn) })
	older := w.a.Dial(echo)
	w.watch()
	for _, conn := range []net.Conn{older, w.a.Dial(echo)} {
		id := rig.NewTrace()
		text := tracedHead(id, "") + "\x00 and junk"
		_, err := io.WriteString(conn, text)
		rig.Check(t, err)
		_, err = io.ReadFull(conn, make([]byte, len(text)))
		rig.Check(t, err)
		rig.Equal(t, "an id in a reply passes", w.passes("/fn/a", id), false)
	}
}

func TestInboundFallsBack(t *testing.T) {
	t.Parallel()
	t.Run("TLS", func(t *testing.T) {
		w := newTapped(t).watch()
		visitOverTLS(t, w.visitor, w.a, swallowBody, rig.NewTrace())
		w.fallsBack("TLS")
	})
	t.Run("earlier requests and an older connection", func(t *testing.T) {
		w := newTapped(t)
		server := w.a.Serve(80, swallowBody)
		conn := w.visitor.Dial(server.Addr6)
		askInParts(t, conn, tracedHead(rig.NewTrace(), ""))
		_, err := io.WriteString(conn, "GET / HTTP/1.1\r\n")
		rig.Check(t, err)
		w.watch().fallsBack("before they were observed")
		askInParts(t, conn, "Host: a\r\n\r\n")
		w.fallsBack("older")
	})
	t.Run("but not for a listener that has served nobody", func(t *testing.T) {
		w := newTapped(t)
		server := w.a.Serve(80, nil)
		w.watch()
		id := rig.NewTrace()
		w.visitor.Get(server.URL, id)
		w.judges(id)
	})
	t.Run("an inherited listener", func(t *testing.T) {
		w := newTapped(t).watch()
		w.inherit(w.a.Host.Listen(80))
		w.fallsBack("outside its cgroup")
	})
	t.Run("a Unix socket that is opened after the first call", func(t *testing.T) {
		w := newTapped(t).watch()
		w.judges()
		w.listenOnUnix()
		rig.Eventually(t, "an unknown id passes", func() bool { return w.passes("/fn/a", rig.NewTrace()) })
		w.fallsBack("only on a Unix socket")
	})
	t.Run("a Unix socket beside TCP, until an id comes over TCP", func(t *testing.T) {
		w := newTapped(t).watch()
		server := w.a.Serve(80, nil)
		w.listenOnUnix()
		w.visitor.Get(server.URL, rig.Untraced)
		w.fallsBack("no trace id has come over TCP")
		id := rig.NewTrace()
		w.visitor.Get(server.URL, id)
		w.judges(id)
	})
}

// inherit starts a process in the function that holds the listener.
func (w *tapped) inherit(listener net.Listener) {
	defer listener.Close()
	file, err := listener.(interface{ File() (*os.File, error) }).File()
	rig.Check(w, err)
	defer file.Close()
	activated := exec.Command("sleep", "600")
	activated.ExtraFiles = []*os.File{file}
	w.a.Spawn(activated)
}

func (w *tapped) listenOnUnix() {
	var listener net.Listener
	rig.Check(w, w.a.Host.Do(func() (err error) {
		listener, err = net.Listen("unix", "@function")
		return err
	}))
	w.inherit(listener)
}

func TestInboundReadsTheHopBehindASidecar(t *testing.T) {
	w := newTapped(t).watch()
	w.Watch("a", "/fn/sidecar", received) // not there yet
	sidecar := w.a.Sibling("/fn/sidecar")
	w.Watch("a", "/fn/sidecar", received)
	w.a.Serve(80, nil)

	id := rig.NewTrace()
	visitOverTLS(t, w.visitor, sidecar, http.HandlerFunc(func(out http.ResponseWriter, _ *http.Request) {
		if _, err := sidecar.TryGet("http://127.0.0.1:80", id); err != nil {
			out.WriteHeader(http.StatusBadGateway)
		}
	}), id)
	w.judges(id)

	rig.Equal(t, "the sidecar's own call passes", w.passes("/fn/sidecar", rig.NewTrace()), true)
	rig.Equal(t, "fallback", w.Fallback("a"), "requests arrive over TLS")
	rig.Equal(t, "the function's made-up id passes", w.passes("/fn/a", rig.NewTrace()), false)
}

func TestInboundKeepsFunctionsApart(t *testing.T) {
	w := newTapped(t).watch()
	worker, nested := w.a.Sibling("/fn/a/worker"), w.a.Sibling("/fn/a/nested")
	w.Watch("nested", "/fn/a/nested", &policy.Policy{})

	ours, theirs := rig.NewTrace(), rig.NewTrace()
	w.visitor.Get(worker.Serve(80, nil).URL, ours)
	w.visitor.Get(nested.Serve(81, nil).URL, theirs)
	visitOverTLS(t, w.visitor, nested, swallowBody, theirs)
	w.judges(ours)
	rig.Equal(t, "another function's id passes", w.passes("/fn/a", theirs), false)

	w.Forget("/fn/a/nested") // it is part of a now, with a past that we did not see
	w.fallsBack("before they were observed")
}

func TestInboundFloodBlindsNobody(t *testing.T) {
	w := newTapped(t).watch()
	flooded := w.a.Sibling("/fn/flooded")
	w.Watch("flooded", "/fn/flooded", received)
	id := rig.NewTrace()
	w.visitor.Get(w.a.Serve(80, nil).URL, id)

	listener := flooded.Listen(81)
	conn := w.visitor.Dial(w.a.Host.Addr(81))
	accepted, err := listener.Accept()
	rig.Check(t, err)
	defer accepted.Close()
	go func() {
		defer conn.Close()
		out := bufio.NewWriterSize(conn, 64<<10)
		for n := range rig.Scale(300_000, 30_000) {
			fmt.Fprintf(out, "GET / HTTP/1.1\r\ntraceparent: 00-%032x-00f067aa0ba902b7-01\r\n\r\n", n+1)
		}
		_ = out.Flush()
	}()
	_, err = io.Copy(io.Discard, accepted)
	rig.Check(t, err)

	rig.Equal(t, "the fallback of the flooded function", w.Fallback("flooded"), "")
	w.judges(id)
}
