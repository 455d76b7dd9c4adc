package proxy

import (
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"egress-guard/userspace/wire/http1"
)

// noise returns bytes in which a lost or repeated run would show.
func noise(n int) string {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return string(b)
}

func chunked(parts ...string) (body string) {
	for _, p := range parts {
		body += fmt.Sprintf("%x\r\n%s\r\n", len(p), p)
	}
	return body + "0\r\n\r\n"
}

const chunkedPost = "POST / HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n\r\n"

// After each exchange, a pipelined refusal must come exactly where the response ends.
func TestFramingIsFollowedBothWays(t *testing.T) {
	big := noise(3 << 20)
	for name, c := range map[string]struct{ request, response string }{
		"odd fields": {
			"GET /a//b%2Fc?x=1;y=2 HTTP/1.1\r\nhost: h\r\nSOAPAction: \"\"\r\nA: 1\r\nx-lower:2\r\nA: 3\r\n\r\n",
			"HTTP/1.1 200 Fine\r\nb: 1\r\nETAG:x\r\nb: 2\r\ncontent-length:  1\r\n\r\nx",
		},
		"lenient":      {"\r\n\nfrob  /  HTTP/1.1\nHost: h\nX: a\n b\n\n", "HTTP/1.1 200\nContent-Length: 0\n\n"},
		"HEAD":         {"HEAD / HTTP/1.1\r\nHost: h\r\n\r\n", "HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n"},
		"204":          {get("/"), "HTTP/1.1 204 No Content\r\n\r\n"},
		"304":          {get("/"), "HTTP/1.1 304 Not Modified\r\nContent-Length: 99\r\n\r\n"},
		"interim":      {get("/"), "HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\nHTTP/1.1 100 Continue\r\n\r\n" + okReply},
		"request body": {post("/", len(get("/no"))) + get("/no"), okReply},
		"huge head":    {get("/"), "HTTP/1.1 204 OK\r\nSet-Cookie: " + strings.Repeat("x", 200<<10) + "\r\n\r\n"},
		"large bodies": {post("/", len(big)) + big, fmt.Sprintf("HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s", len(big), big)},
		"chunks": {
			chunkedPost + "3;x=y\r\nabc\r\n0\r\nSum: 1\r\n\r\n",
			"HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, chunked\r\n\r\n" + chunked("a", okReply),
		},
		"large chunks": {
			chunkedPost + chunked(big, "x", big),
			"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + chunked(big, "x", big),
		},
		"declined upgrade": {"GET / HTTP/1.1\r\nHost: h\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n", okReply},
		"declined CONNECT": {"CONNECT h:443 HTTP/1.1\r\nHost: h:443\r\n\r\n", "HTTP/1.1 407 No\r\nContent-Length: 0\r\n\r\n"},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			w := f.connect()
			go func() { _, _ = io.WriteString(w.client, c.request+get("/no")+get("/after")) }()
			w.server.want(c.request)
			w.tell(c.response)
			w.client.wantStatus(429)
			w.server.want(get("/after"))
			w.tell(okReply)
			if name == "declined CONNECT" {
				f.wantCharged(1, 1)
			} else {
				f.wantCharged(2, 1)
			}
		})
	}
}

func TestRefusal(t *testing.T) {
	const id = "4bf92f3577b34da6a3ce929d0e0e4736"
	traced := func(id string) string {
		return "GET /once HTTP/1.1\r\nHost: h\r\nTraceParent: 00-" + id + "-00f067aa0ba902b7-01\r\n\r\n"
	}
	w := newFixture(t).connect()
	w.ask(traced(id))
	w.tell(okReply)

	w.client.send(traced(id))
	resp, body := w.client.wantStatus(429)
	for name, want := range map[string]string{
		"Content-Type":  "application/problem+json",
		"Cache-Control": "no-store",
		"Proxy-Status":  "egress-guard; error=http_request_error",
	} {
		if got := resp.Header.Get(name); got != want {
			t.Errorf("%s: %q, want %q", name, got, want)
		}
	}
	var problem struct {
		TraceID      string
		RetryAfterMs int
	}
	if err := json.Unmarshal([]byte(body), &problem); err != nil || problem.TraceID != id {
		t.Errorf("body %s: %v", body, err)
	}
	if got, want := resp.Header.Get("Retry-After"), fmt.Sprint((problem.RetryAfterMs+999)/1000); got != want {
		t.Errorf("Retry-After: %q, want %q", got, want)
	}
	w.ask(traced(strings.Repeat("1", 32)))
}

func TestRefusalKeepsTheConnection(t *testing.T) {
	for name, request := range map[string]string{
		"sized body":   post("/no", len(get("/"))) + get("/"),
		"chunked body": strings.Replace(chunkedPost, "/", "/no", 1) + chunked(get("/")),
		"upgrade":      "GET /no HTTP/1.1\r\nHost: h\r\nUpgrade: websocket\r\n\r\n",
		"HTTP/1.0":     "GET /no HTTP/1.0\r\nConnection: Keep-Alive\r\n\r\n",
	} {
		t.Run(name, func(t *testing.T) {
			w := newFixture(t).connect()
			w.client.send(request)
			if resp, _ := w.client.wantStatus(429); resp.Close {
				t.Error("the reply announces a close")
			}
			w.ask(get("/next"))
		})
	}
}

func TestRefusalOfHEADHasNoBody(t *testing.T) {
	w := newFixture(t).connect()
	w.client.send("HEAD /no HTTP/1.1\r\nHost: h\r\n\r\n")
	resp, err := http.ReadResponse(w.client.in, &http.Request{Method: http.MethodHead})
	if err != nil || resp.StatusCode != http.StatusTooManyRequests {
		t.Fatal(resp, err)
	}
	_ = resp.Body.Close()
	w.roundTrip()
}

func TestLastReplies(t *testing.T) {
	for name, c := range map[string]struct {
		request string
		status  int
	}{
		"close":          {"GET /no HTTP/1.1\r\nHost: h\r\nConnection: close\r\n\r\n", 429},
		"HTTP/1.0":       {"GET /no HTTP/1.0\r\n\r\n", 429},
		"HTTP/0.9":       {"GET /no\r\n", 429},
		"expect":         {"PUT /no HTTP/1.1\r\nHost: h\r\nExpect: 100-continue\r\nContent-Length: 5\r\n\r\n", 429},
		"body withheld":  {post("/no", 5), 429},
		"large upload":   {post("/no", 20<<20) + strings.Repeat("x", 20<<20), 429},
		"chunked upload": {strings.Replace(chunkedPost, "/", "/no", 1) + strings.Repeat("1\r\nx\r\n", 1<<20), 429},
		"two framings":   {"POST / HTTP/1.1\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n", 400},
		"two lengths":    {"POST / HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n", 400},
		"huge field":     {"GET / HTTP/1.1\r\nX: " + strings.Repeat("x", http1.MaxHead) + "\r\n\r\n", 431},
		"huge target":    {get("/" + strings.Repeat("x", http1.MaxHead)), 431},
	} {
		t.Run(name, func(t *testing.T) {
			w := newFixture(t).connect()
			w.client.send(c.request) // all of it before reading, as many clients do
			w.client.wantLast(c.status)
			w.server.wantEOF()
			_ = w.client.Close()
			w.wantServed()
		})
	}
}

// Until it has seen the close, a client does not use its port again.
func TestAHangUpReachesTheClientAfterTheServerHasClosed(t *testing.T) {
	f := newFixture(t)
	f.proxy.closingTime = 2 * patience
	w := f.connect()
	w.client.send("GET /no HTTP/1.0\r\n\r\n")
	w.client.wantStatus(http.StatusTooManyRequests)
	w.server.wantEOF()

	if !holdsFor(w.accepted, func(fd int) bool {
		info, err := unix.GetsockoptTCPInfo(fd, unix.SOL_TCP, unix.TCP_INFO)
		return err == nil && info.State == unix.BPF_TCP_ESTABLISHED
	}) {
		t.Error("the client's side was closed while the server still had the connection")
	}
	_ = w.server.Close()
	w.client.wantEOF()
}

func TestLateHTTP2IsRejectedInTurn(t *testing.T) {
	w := newFixture(t).connect()
	w.client.send(get("/") + "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
	w.server.want(get("/"))
	w.tell(okReply)
	w.client.wantLast(400)
	w.server.wantEOF()
}

func TestBadChunkResetsTheServer(t *testing.T) {
	f := newFixture(t)
	w := f.connect()
	w.ask(chunkedPost + "1\r\nx\r\n")
	w.client.send("zz\r\n" + get("/hidden"))
	w.client.wantLast(400)
	w.server.wantReset()
	f.wantCharged(1, 0)
}

func TestContinueAndEventsAreStreamed(t *testing.T) {
	w := newFixture(t).connect()
	w.ask("PUT / HTTP/1.1\r\nHost: h\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n")
	w.tell("HTTP/1.1 100 Continue\r\n\r\n")
	w.ask("a")
	w.tell("HTTP/1.1 200 OK\r\nTransfer-")
	w.tell("Encoding: chunked\r\n\r\n")
	w.tell("9\r\ndata: 1\n\n\r\n")
	w.ask("b")
	w.tell("9\r\ndata: 2\n\n\r\n")
}

func TestRefusalNeverCutsIntoACloseDelimitedBody(t *testing.T) {
	f := newFixture(t)
	w := f.connect()
	w.client.send(get("/") + get("/no"))
	w.server.want(get("/"))
	// Once such a body has begun, the client's further bytes are relayed unread.
	f.until("the second request is refused", func() bool { return f.stats().Refused == 1 })
	w.tell("HTTP/1.1 200 OK\r\n\r\none")
	w.tell("two")
	_ = w.server.Close()
	w.client.wantEOF()
}

func TestRequestsAreChargedAfterAGarbledResponse(t *testing.T) {
	f := newFixture(t)
	w := f.connect()
	w.ask(get("/"))
	w.tell("ICY 200 OK\r\n\r\n")
	w.ask(get("/"))
	w.tell("HTTP/1.1 101 Nobody Asked\r\n\r\n")
	w.client.send(get("/no"))
	w.client.wantReset()
	f.wantCharged(2, 1)
}

func TestHeadThatNeverEndsIsNeitherSentNorCharged(t *testing.T) {
	for _, part := range []string{"GET / HTTP/1.1\r\nHost: h\r\n", "GET / HTTP/1.1", "GET /"} {
		f := newFixture(t)
		w := f.connect()
		w.client.send(part)
		_ = w.client.CloseWrite()
		w.server.wantEOF()
		f.wantCharged(0, 0)
	}
}

func TestURLWithoutHostNamesTheDestination(t *testing.T) {
	f := newFixture(t)
	f.bind(`{key: fn, cgroup: /fn, rules: [{matches: '^http://192\.0\.2\.1:8080/x$', ttl: 1, budget: {local: 0, global: 0}}]}`)
	w := f.connect()
	w.client.send("GET /x HTTP/1.0\r\n\r\n")
	w.client.wantLast(429)
}

// The first letters go ahead, since they may be all that some protocol says.
func TestMethodSplitBySilenceIsStillCharged(t *testing.T) {
	f := newFixture(t)
	w := f.connect()
	w.ask("GE")
	w.ask(get("/")[2:])

	w = f.connect()
	w.ask("GE")
	w.client.send(get("/no")[2:])
	w.client.wantLast(429)
	w.server.wantReset()
	f.wantCharged(1, 1)
}

func TestOtherProtocolsAreRelayedAndCounted(t *testing.T) {
	for name, words := range map[string][]string{
		"binary":         {"\x00\x01", "\x02"},
		"text line":      {"HELLO there my friend\r\n", "+OK\r\n"},
		"one word":       {"PING\n", "PONG\n"},
		"inline Redis":   {"GET key\r\n", "$-1\r\n"},
		"RTSP":           {"OPTIONS * RTSP/1.0\r\n", "RTSP/1.0 200 OK\r\n"},
		"no newline":     {"ping", "pong", "ping", "pong"},
		"empty line":     {"\r\n", "?"},
		"lone 0x16":      {"\x16", "!", "\x01", "!"},
		"server first":   {"", "220 hello\r\n", "EHLO me\r\n", "250 ok\r\n"},
		"endless word":   {strings.Repeat("a", 1<<20), "b"},
		"bulk both ways": {"\x00" + noise(8<<20), noise(8 << 20)},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			w := f.connect()
			for i := 0; i < len(words); i += 2 {
				w.ask(words[i])
				w.tell(words[i+1])
			}
			_ = w.client.CloseWrite()
			w.server.wantEOF()
			if got := f.stats().Connections; got["opaque"] != 1 || got["http1"] != 0 {
				t.Errorf("counted as %v", got)
			}
			f.wantCharged(0, 0)
		})
	}
}

func TestWebSocket(t *testing.T) {
	f := newFixture(t)
	w := f.connect()
	const request = "GET /ws HTTP/1.1\r\nHost: h\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
	w.client.send(request + "\x81early")
	w.server.want(request)
	w.tell("HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\n\r\n\x81hello")
	w.server.want("\x81early")
	w.ask(get("/no"))
	f.wantCharged(1, 0)
	if got := f.stats().Connections; got["opaque"] != 1 || got["http1"] != 1 {
		t.Errorf("counted as %v", got)
	}
}

func TestRequestsInsideATunnelAreCharged(t *testing.T) {
	f := newFixture(t)
	w := f.connect()
	w.ask("CONNECT h:80 HTTP/1.1\r\nHost: h:80\r\n\r\n")
	w.tell("HTTP/1.1 200 Connection established\r\n\r\n")
	w.roundTrip()
	w.client.send(get("/no"))
	w.client.wantStatus(429)
	f.wantCharged(1, 1)
}
