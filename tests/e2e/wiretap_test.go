package e2e

import (
	"bufio"
	"errors"
	"io"
	"net"
	"net/http"
	"testing"
	"time"

	"egress-guard/tests/rig"
)

// wiretap is a guarded function and a server, both of which a test plays byte by byte.
type wiretap struct {
	t        *testing.T
	node     *rig.Node
	agent    *rig.Agent
	function *rig.Function
	remote   *rig.Host
	listener net.Listener
}

const wiretapPort = 7311

func newWiretap(t *testing.T, flags ...string) *wiretap {
	w := newUnguardedWiretap(t)
	w.node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	w.agent = w.node.Start(flags...)
	return w
}

// newUnguardedWiretap leaves the policy and the agent to the test.
func newUnguardedWiretap(t *testing.T) *wiretap {
	node := rig.NewNode(t)
	w := &wiretap{t: t, node: node, remote: node.Remote(), function: node.Container("/fn/a")}
	w.listener = w.remote.Listen(wiretapPort)
	return w
}

// run is a subtest on the same agent, function and server.
func (w *wiretap) run(name string, test func(*testing.T, *wiretap)) {
	w.t.Run(name, func(t *testing.T) {
		inner := *w
		inner.t = t
		test(t, &inner)
	})
}

func (w *wiretap) connect(options ...rig.DialOption) (client, server *wireEnd) {
	w.t.Helper()
	return wire(w.t, w.function, w.remote.Addr(wiretapPort), w.listener, options...)
}

// connectRelayed returns a connection that the agent stands in.
func (w *wiretap) connectRelayed(options ...rig.DialOption) (client, server *wireEnd) {
	w.t.Helper()
	client, server = w.connect(options...)
	client.wantCharged(server)
	return client, server
}

// wire connects f to an address that leads to listener, and returns both ends.
func wire(t *testing.T, f *rig.Function, address string, listener net.Listener, options ...rig.DialOption) (client, server *wireEnd) {
	t.Helper()
	dialled, err := f.TryDial(rig.Context(t), "tcp", address, options...)
	rig.Check(t, err)
	t.Cleanup(func() { dialled.Close() })
	rig.Check(t, listener.(*net.TCPListener).SetDeadline(time.Now().Add(rig.Patience)))
	accepted, err := listener.Accept()
	rig.Check(t, err)
	t.Cleanup(func() { accepted.Close() })
	return newWireEnd(t, dialled.(*net.TCPConn)), newWireEnd(t, accepted.(*net.TCPConn))
}

// spentTrace returns a trace that has no budget left.
func (w *wiretap) spentTrace() rig.Trace {
	w.t.Helper()
	client, server := w.connect()
	defer client.Close()
	defer server.Close()
	trace := rig.NewTrace()
	client.call(server, trace)
	client.call(server, trace)
	return trace
}

// spend uses up the function's untraced budget.
func (w *wiretap) spend() {
	w.t.Helper()
	client, server := w.connect()
	for range 2 {
		client.say(server, plainGet)
		server.say(client, plainOK)
	}
}

func (w *wiretap) wantRequests(allowed, refused int) {
	w.t.Helper()
	rig.Equal(w.t, "allowed", w.agent.Requests("a", "allowed"), allowed)
	rig.Equal(w.t, "refused", w.agent.Requests("a", "refused"), refused)
}

const (
	plainGet = "GET / HTTP/1.1\r\nHost: api\r\n\r\n"
	plainOK  = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
)

// wireEnd is one end of a connection.
type wireEnd struct {
	*net.TCPConn
	t  *testing.T
	in *bufio.Reader
}

func newWireEnd(t *testing.T, conn *net.TCPConn) *wireEnd {
	rig.Check(t, conn.SetDeadline(time.Now().Add(rig.Patience)))
	return &wireEnd{conn, t, bufio.NewReader(conn)}
}

func (e *wireEnd) send(text string) {
	e.t.Helper()
	_, err := io.WriteString(e, text)
	rig.Check(e.t, err)
}

// say sends text, which must reach the other end as it is.
func (e *wireEnd) say(other *wireEnd, text string) {
	e.t.Helper()
	sent := make(chan error, 1)
	go func() {
		_, err := io.WriteString(e, text)
		sent <- err
	}()
	other.want(text)
	rig.Check(e.t, <-sent)
}

func (e *wireEnd) want(text string) {
	e.t.Helper()
	got := make([]byte, len(text))
	if n, err := io.ReadFull(e.in, got); err != nil || string(got) != text {
		e.t.Fatalf("read %.200q, %v; want %.200q", got[:n], err, text)
	}
}

func (e *wireEnd) wantEnd(want error) {
	e.t.Helper()
	if got, err := e.in.Peek(1); !errors.Is(err, want) {
		e.t.Fatalf("read %q, %v; want %v", got, err, want)
	}
}

// wantStatus reads a response, and returns whether it announces a close.
func (e *wireEnd) wantStatus(status int) (closes bool) {
	e.t.Helper()
	response, err := http.ReadResponse(e.in, nil)
	rig.Check(e.t, err)
	defer response.Body.Close()
	_, err = io.Copy(io.Discard, response.Body)
	rig.Check(e.t, err)
	rig.Equal(e.t, "status", response.StatusCode, status)
	return response.Close
}

func (e *wireEnd) wantLast(status int) {
	e.t.Helper()
	rig.Equal(e.t, "announces a close", e.wantStatus(status), true)
	e.wantEnd(io.EOF)
}

// tracedRequest returns a head that ends with the further fields given.
func tracedRequest(method string, trace rig.Trace, fields string) string {
	return method + " / HTTP/1.1\r\nHost: api\r\ntraceparent: " + trace.Parent() + "\r\n" + fields + "\r\n"
}

func tracedGet(trace rig.Trace) string { return tracedRequest("GET", trace, "") }

// call makes a request that must reach the server, which answers it.
func (e *wireEnd) call(server *wireEnd, trace rig.Trace) {
	e.t.Helper()
	e.say(server, tracedGet(trace))
	server.say(e, plainOK)
}

// wantRefused checks that a spent trace gets a 429, which leaves the connection
// usable. Had the refused request passed, the server would read it before the next.
func (e *wireEnd) wantRefused(server *wireEnd, spent rig.Trace) {
	e.t.Helper()
	e.send(tracedGet(spent))
	rig.Equal(e.t, "the refusal announces a close", e.wantStatus(http.StatusTooManyRequests), false)
	e.call(server, rig.NewTrace())
}

// wantCharged checks that the connection's requests meet the budget twoEach.
// Two are allowed and one is refused, after which the connection is relayed.
func (e *wireEnd) wantCharged(server *wireEnd) {
	e.t.Helper()
	trace := rig.NewTrace()
	e.call(server, trace)
	e.call(server, trace)
	e.wantRefused(server, trace)
}

// renew gives both ends the rig's whole patience again, after a long wait.
func (e *wireEnd) renew(other *wireEnd) {
	e.t.Helper()
	deadline := time.Now().Add(rig.Patience)
	rig.Check(e.t, errors.Join(e.SetDeadline(deadline), other.SetDeadline(deadline)))
}
