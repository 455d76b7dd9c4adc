package e2e

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"egress-guard/tests/pki"
	"egress-guard/tests/rig"
)

// unfinished is a connection on which a request or its response is half sent.
type unfinished struct {
	name                          string
	client, server                *wireEnd
	restOfRequest, restOfResponse string
}

// beginMessages stops a sized and a chunked request and response half way.
func (w *wiretap) beginMessages() (all []unfinished) {
	w.t.Helper()
	body := decoys(rig.Scale(200<<10, 20<<10))
	for name, frame := range framings {
		client, server := w.connect()
		first, second := halves(frame.request(body, body, body))
		client.say(server, first)
		all = append(all, unfinished{name + " request", client, server, second, plainOK})

		client, server = w.connect()
		first, second = halves(frame.response(body, body, body))
		client.say(server, tracedGet(rig.NewTrace()))
		server.say(client, first)
		all = append(all, unfinished{name + " response", client, server, "", second})
	}
	return all
}

func (u unfinished) finish() {
	u.client.t.Helper()
	u.client.t.Log("finishing a", u.name)
	u.client.renew(u.server)
	u.client.say(u.server, u.restOfRequest)
	u.server.say(u.client, u.restOfResponse)
}

// openStreams opens a WebSocket, an HTTPS event stream and a pooled HTTPS
// connection. It returns a function that checks that each of them still works.
func (w *wiretap) openStreams() (wantAlive func()) {
	t := w.t
	t.Helper()
	client, server := w.connect()
	client.say(server, tracedRequest("GET", rig.NewTrace(), "Connection: Upgrade\r\nUpgrade: websocket\r\n"))
	server.say(client, "HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\n\r\n")

	events := make(chan string, 1)
	issuer := pki.New(t)
	api := w.remote.ServeHTTPS(0, issuer.Issue("unread.test"), http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		for r.URL.Path == "/events" {
			w.(http.Flusher).Flush()
			select {
			case event := <-events:
				io.WriteString(w, event)
			case <-r.Context().Done():
				return
			}
		}
	}))
	pool := w.function.Client()
	pool.Timeout = 0 // which would end the stream
	pool.Transport.(*http.Transport).TLSClientConfig = &tls.Config{ServerName: "unread.test", RootCAs: issuer.Pool}
	dials := countDials(pool)
	stream, err := pool.Get(api.URL + "/events")
	rig.Check(t, err)
	t.Cleanup(func() { stream.Body.Close() })
	pool = &http.Client{Transport: pool.Transport, Timeout: rig.Patience}

	wantAlive = func() {
		t.Helper()
		client.renew(server)
		client.say(server, "\x81\x82\x00\x00\x00\x00hi")
		server.say(client, "\x81\x02hi")

		const event = "data: tick\n\n"
		events <- event
		defer time.AfterFunc(rig.Patience, func() { stream.Body.Close() }).Stop()
		got, err := io.ReadAll(io.LimitReader(stream.Body, int64(len(event))))
		rig.Check(t, err)
		rig.Equal(t, "the next event", string(got), event)

		_, err = rig.Fetch(pool, api.URL, rig.Untraced)
		rig.Check(t, err)
		rig.Equal(t, "HTTPS connections made", dials.Load(), 2)
	}
	wantAlive()
	return wantAlive
}

// countDials counts the connections that a client makes from now on.
func countDials(client *http.Client) *atomic.Int32 {
	transport, dials := client.Transport.(*http.Transport), new(atomic.Int32)
	dial := transport.DialContext
	transport.DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
		dials.Add(1)
		return dial(ctx, network, address)
	}
	return dials
}

func TestDirectConnectionsOutliveTheAgent(t *testing.T) {
	t.Parallel()
	// A drain that waited for a direct connection would never end.
	w := newWiretap(t, "--drain-timeout", "1h")
	wantStreamsAlive := w.openStreams()
	// The new agent knows where each message ends, so it can refuse the very next request.
	wantFollowed := func(messages []unfinished) {
		t.Helper()
		spent := w.spentTrace()
		for _, u := range messages {
			u.finish()
			u.client.wantRefused(u.server, spent)
			u.client.Close()
			u.server.Close()
		}
		w.wantRequests(2+len(messages), len(messages))
		wantStreamsAlive()
	}

	t.Log("an upgrade")
	messages := w.beginMessages()
	w.agent = w.agent.Upgrade()
	wantFollowed(messages)

	t.Log("a crash and a restart")
	messages = w.beginMessages()
	// A crash loses the copies that the agent has taken from the ring and not yet read. It reads
	// a function's records in order, so it has none left once a later call has passed.
	client, server := w.connect()
	client.call(server, rig.NewTrace())
	w.agent.Kill()
	w.agent = w.node.Start()
	wantFollowed(messages)

	t.Log("a crash, after which the connections go on alone")
	messages = w.beginMessages()
	w.agent.Kill()
	wantStreamsAlive()
	trace := rig.NewTrace()
	for _, u := range messages {
		u.finish()
		u.client.call(u.server, trace)
	}
	w.agent = w.node.Start()
	for _, u := range messages {
		u.client.renew(u.server)
		u.client.wantCharged(u.server)
	}
	w.wantRequests(3*len(messages), len(messages))
	wantStreamsAlive()
}

func TestDenyStopsOnlyNewRequestsOnOpenConnections(t *testing.T) {
	t.Parallel()
	for name, end := range map[string]func(*rig.Agent){"crash": (*rig.Agent).Kill, "exit": (*rig.Agent).Stop} {
		t.Run(name, func(t *testing.T) {
			w := newUnguardedWiretap(t)
			w.node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach, "onAgentDown: deny"))
			w.agent = w.node.Start()
			wantStreamsAlive, messages := w.openStreams(), w.beginMessages()
			unused, unusedServer := w.connect()
			unusedTLS, unusedTLSServer := w.connect()
			// The server gets no byte of a request that is denied.
			wantDenied := func(client, server *wireEnd) {
				t.Helper()
				client.send(tracedGet(rig.NewTrace()))
				client.wantEnd(syscall.ECONNRESET)
				wantNothingArrived(t, server)
			}

			end(w.agent)

			wantStreamsAlive()
			wantDenied(unused, unusedServer)
			if err := tls.Client(unusedTLS.TCPConn, &tls.Config{ServerName: "unread.test"}).Handshake(); !errors.Is(err, syscall.ECONNRESET) {
				t.Errorf("a TLS handshake met %v, want a reset", err)
			}
			wantNothingArrived(t, unusedTLSServer)
			for _, u := range messages {
				u.finish()
				wantDenied(u.client, u.server)
			}
		})
	}
}

// wantNothingArrived checks that the server of a connection whose client has been
// reset got nothing more. It writes, so that it learns of the reset too.
func wantNothingArrived(t *testing.T, server *wireEnd) {
	t.Helper()
	io.WriteString(server, "anyone there?")
	if got, err := io.ReadAll(server.in); len(got) > 0 || os.IsTimeout(err) {
		t.Errorf("the server read %.80q, and then: %v", got, err)
	}
}

// Go never repeats a POST, so each reset or close under a request is an error.
func TestKeepAlivePOSTsCrossAnUpgrade(t *testing.T) {
	t.Parallel()
	n := newHTTPSNode(t)
	plain := n.remote.Serve(80, swallowBody)
	inspected := n.remote.ServeHTTPS(443, n.Issue(inspectedHost), swallowBody, "http/1.1")
	direct, relayed, https := n.function.Client(), n.function.Client(), n.Client(n.function, inspectedHost)
	directDials := countDials(direct)
	wantTwoPass(t, relayed, plain.URL)

	ctx, stop := context.WithCancel(t.Context())
	var clients sync.WaitGroup
	defer clients.Wait()
	defer stop()
	var answered atomic.Int64
	for client, url := range map[*http.Client]string{direct: plain.URL, relayed: plain.URL, https: inspected.URL} {
		clients.Go(func() {
			for ; ctx.Err() == nil; time.Sleep(rig.Scale(time.Millisecond, 100*time.Millisecond)) {
				if err := post(client, url); err != nil {
					t.Error(err)
					return
				}
				answered.Add(1)
			}
		})
	}
	awaitProgress := func() {
		goal := answered.Load() + 15
		rig.Eventually(t, "the clients make progress", func() bool { return answered.Load() >= goal || t.Failed() })
	}

	for range rig.Scale(3, 1) {
		awaitProgress()
		n.agent = n.agent.Upgrade()
	}
	awaitProgress()
	stop()
	clients.Wait()

	rig.Equal(t, "requests upstream", plain.Requests()+inspected.Requests(), 2+int(answered.Load()))
	rig.Equal(t, "connections of the direct client", directDials.Load(), 1)
	wantTwoPass(t, direct, plain.URL)
}

// post makes a POST of a new trace, which must end in a 200.
func post(client *http.Client, url string) error {
	// A body that cannot be rewound keeps the transport from trying again.
	request, err := http.NewRequest(http.MethodPost, url, io.NopCloser(strings.NewReader("pay")))
	if err != nil {
		return err
	}
	request.ContentLength = int64(len("pay"))
	request.Header.Set("traceparent", rig.NewTrace().Parent())
	response, err := client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("POST %s: %s", url, response.Status)
	}
	_, err = io.Copy(io.Discard, response.Body)
	return err
}
