package e2e

import (
	"fmt"
	"io"
	"strings"
	"syscall"
	"testing"

	"egress-guard/tests/rig"
)

func TestHTTP1BytesPassUnchanged(t *testing.T) {
	t.Parallel()
	w := newWiretap(t)
	client, server := w.connect()
	client.say(server, "GET /a//b%2Fc?x=1;y=2 HTTP/1.1\r\nhost: API\r\nSOAPAction: \"\"\r\nA: 1\r\nx-lower:2\r\nA: 3\r\n\r\n")
	server.say(client, "HTTP/1.1 200 Fine\r\nb: 1\r\nETAG:x\r\nb: 2\r\ncontent-length:  1\r\n\r\nx")
	rig.Check(t, client.CloseWrite())
	server.wantEnd(io.EOF)
	server.Close()
	client.wantEnd(io.EOF)
	w.wantRequests(1, 0)
}

func TestAPipelinedRefusalTakesItsTurn(t *testing.T) {
	t.Parallel()
	w := newWiretap(t)
	client, server := w.connect()
	traced := "GET / HTTP/1.1\r\nHost: api\r\ntraceparent: " + rig.NewTrace().Parent() + "\r\n\r\n"
	client.send(plainGet + plainGet + plainGet + traced)
	server.want(plainGet + plainGet)
	server.say(client, plainOK+plainOK)
	rig.Equal(t, "announces a close", client.wantStatus(429), false)
	server.want(traced)
	server.say(client, plainOK)
	w.wantRequests(3, 1)
}

func TestAServerThatReadsAPOSTAndClosesGetsItOnce(t *testing.T) {
	t.Parallel()
	w := newWiretap(t)
	client, server := w.connect()
	client.say(server, "POST / HTTP/1.1\r\nHost: api\r\nContent-Length: 3\r\n\r\npay")
	server.Close()
	client.wantEnd(io.EOF)

	// A retry would be the next to be accepted.
	client, server = w.connect()
	client.say(server, "\x00next")
	w.wantRequests(1, 0)
}

func TestExpectContinue(t *testing.T) {
	t.Parallel()
	const head = "PUT / HTTP/1.1\r\nHost: api\r\nExpect: 100-continue\r\nContent-Length: 4\r\n\r\n"
	w := newWiretap(t)
	client, server := w.connect()
	client.say(server, head)
	server.say(client, "HTTP/1.1 100 Continue\r\n\r\n")
	client.say(server, "body")
	server.say(client, plainOK)

	client.say(server, head)
	server.say(client, "HTTP/1.1 417 Expectation Failed\r\nConnection: close\r\nContent-Length: 0\r\n\r\n")

	client, server = w.connect()
	client.send(head)
	client.wantLast(429)
	server.wantEnd(io.EOF)
}

func TestARefusedUploadGetsItsReply(t *testing.T) {
	t.Parallel()
	const size = 20 << 20
	head := fmt.Sprintf("POST / HTTP/1.1\r\nHost: api\r\nContent-Length: %d\r\n\r\n", size)
	w := newWiretap(t)
	w.spend()

	// One kind of client reads nothing until it has written all.
	client, server := w.connect()
	client.send(head + strings.Repeat("x", size))
	client.wantLast(429)
	server.wantEnd(io.EOF)

	// Another stops writing, and waits for the connection to end.
	client, _ = w.connect()
	client.send(head + "x")
	client.wantLast(429)
	w.wantRequests(2, 2)
}

func TestRequestsAfterADeclinedUpgradeAreCharged(t *testing.T) {
	t.Parallel()
	const offer = "GET / HTTP/1.1\r\nHost: api\r\nConnection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: \r\n\r\n"
	w := newWiretap(t)
	client, server := w.connect()
	client.send(offer + offer + offer)
	for range 2 {
		server.want(offer)
		server.say(client, plainOK)
	}
	client.wantStatus(429)
	w.wantRequests(2, 1)
}

func TestAWebSocketIsChargedOnce(t *testing.T) {
	t.Parallel()
	w := newWiretap(t)
	client, server := w.connect()
	client.say(server, "GET / HTTP/1.1\r\nHost: api\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
	server.say(client, "HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\n\r\n\x81\x02hi")
	for range 3 {
		client.say(server, "\x81\x82\x00\x00\x00\x00hi")
		server.say(client, "\x81\x02hi")
	}
	w.wantRequests(1, 0)
	rig.Equal(t, "uninspected", w.agent.Metric("egress_guard_connections_total", "protocol=opaque"), 1)
}

func TestServerSentEventsArriveAsTheyAreWritten(t *testing.T) {
	t.Parallel()
	client, server := newWiretap(t).connect()
	client.say(server, plainGet)
	server.say(client, "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
	for i := range 10 {
		server.say(client, fmt.Sprintf("9\r\ndata: %d\n\n\r\n", i))
	}
}

func TestAmbiguousFramingAndHugeHeadsAreRejected(t *testing.T) {
	t.Parallel()
	const post = "POST / HTTP/1.1\r\nHost: api\r\n"
	w := newWiretap(t)
	for fields, status := range map[string]int{
		"Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n": 400,
		"Content-Length: 0\r\nContent-Length: 29\r\n\r\n":                  400,
		"X: " + strings.Repeat("x", 64<<10) + "\r\n\r\n":                   431,
	} {
		client, server := w.connect()
		client.send(post + fields + plainGet)
		client.wantLast(status)
		server.wantEnd(io.EOF)
	}
	w.wantRequests(0, 0)

	client, server := w.connect()
	client.say(server, post+"Transfer-Encoding: chunked\r\n\r\n")
	client.send("-1\r\n\r\n" + plainGet)
	client.wantLast(400)
	server.wantEnd(syscall.ECONNRESET)
	w.wantRequests(1, 0)
}

func TestLargeBodiesPassBothWays(t *testing.T) {
	t.Parallel()
	var body strings.Builder
	for i := 0; body.Len() < rig.Scale(64<<20, 4<<20); i++ {
		fmt.Fprintf(&body, "%1000d", i)
	}
	rest := fmt.Sprintf("Content-Length: %d\r\n\r\n%s", body.Len(), &body)
	w := newWiretap(t)
	client, server := w.connect()
	for range 2 {
		client.say(server, "PUT / HTTP/1.1\r\nHost: api\r\n"+rest)
		server.say(client, "HTTP/1.1 200 OK\r\n"+rest)
	}
	client.send(plainGet)
	client.wantStatus(429)
}
