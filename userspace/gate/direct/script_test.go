package direct

import (
	"crypto/tls"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"net"
	"strings"
	"sync"

	"egress-guard/userspace/decide"
	"egress-guard/userspace/proxy"
	"egress-guard/userspace/wire/http1"
)

const (
	never    = math.MaxInt
	settings = "\x00\x00\x00\x04\x00\x00\x00\x00\x00"
	preface  = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
	// noText is a part of another protocol. No piece of it could begin a request.
	noText = "\x81\x85\xfe\xfd\xfc\xfb\xfa\xf9\xf8\xf7\xf6"
	// decoy is what bodies are made of, so that a wrong position finds a message.
	decoy = "0\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\nGET /decoy HTTP/1.1\r\n\r\n"
)

// speech is all that one end says, and when.
type speech struct {
	bytes  []byte
	writes []write
	closes bool // a FIN follows the last byte
}

// write lets the bytes before end be sent, once so many have been received.
type write struct{ end, after int }

// say adds text, and returns the offset of its end.
func (s *speech) say(text string, after int) int {
	s.bytes = append(s.bytes, text...)
	s.writes = append(s.writes, write{len(s.bytes), after})
	return len(s.bytes)
}

// exchange is a call and its answer, as offsets in the two streams.
type exchange struct {
	start, headEnd, end int
	asked               http1.Asked
	tls, refused        bool
	faultyBody          bool
	placeless           bool // it says "close" and needs no place, and yet further requests may follow

	answerStart, interimEnd, answerEnd int
	endless, switches                  bool
}

// script is a conversation. It knows where each message is because it has put it
// there, and asks no parser.
type script struct {
	function, server speech
	exchanges        []exchange
	pipelines        bool
	greeting         int // how many bytes the server says unasked
	opaqueFrom       int // the function speaks another protocol from here on
	proxyFrom        int // from here on the function's bytes are only for the proxy
}

func newScript() *script { return &script{opaqueFrom: never, proxyFrom: never} }

func randomScript(r *rand.Rand) *script {
	s := newScript()
	s.pipelines = r.IntN(2) == 0
	switch r.IntN(20) {
	case 0:
		s.addHello(r.IntN(3) == 0, r.IntN(3) == 0)
	case 1:
		s.greeting = s.server.say("220 ready\r\n", 0)
		s.addOpaque(r.IntN(2) * s.greeting)
	case 2:
		s.addOpaque(0)
	case 3:
		s.greeting = s.server.say(settings+settings, 0)
		s.proxyFrom = 0
		s.function.say(preface+settings, 0)
	case 4:
		s.greeting = s.server.say(pick(r, settings, "220 ready\r\n"), 0)
		s.pipelines = true // the request does not wait for the greeting
		s.addHTTP(r)
	default:
		s.addHTTP(r)
	}
	s.function.closes = r.IntN(3) == 0
	return s
}

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

// turn returns how much the function waits for before its next message.
func (s *script) turn(r *rand.Rand) int {
	said := len(s.server.bytes)
	switch {
	case !s.pipelines:
		return said
	case len(s.exchanges) == 0:
		return 0
	}
	return pick(r, 0, 0, said, r.IntN(said+1))
}

func (s *script) addHTTP(r *rand.Rand) {
	count := 1 + r.IntN(6)
	if r.IntN(30) == 0 {
		count = maxOpen + 4
	}
	for range count {
		s.addRequest(r, s.turn(r))
		s.addAnswer(r, pick(r, "sized", "sized", "chunked", "chunked", "empty"))
	}
	switch r.IntN(10) {
	case 0:
		s.addRequest(r, s.turn(r))
		s.addAnswer(r, "endless")
		if s.last().endless && r.IntN(2) == 0 {
			s.addOpaque(len(s.server.bytes))
		}
		s.server.closes = true
	case 1:
		s.addHead("GET", "Upgrade: websocket\r\n", http1.AskedUpgrade, s.turn(r))
		s.addAnswer(r, "switch")
		s.addOpaque(s.turn(r))
	case 2:
		s.addOpaque(s.turn(r))
	case 3:
		s.proxyFrom = len(s.function.bytes)
		s.function.say(pick(r,
			"CONNECT a.test:443 HTTP/1.1\r\n\r\n",
			"GET /h2c HTTP/1.1\r\nNo colon\r\nUpgrade: h2c\r\n\r\n",
			"GET /simple\r\n",
			"POST /faulty HTTP/1.1\r\nContent-Length: x\r\n\r\n",
		), s.turn(r))
	case 4:
		s.addHead("POST", "Transfer-Encoding: chunked\r\n", http1.AskedPlain, s.turn(r))
		chunks := randomChunks(r)
		s.proxyFrom = s.function.say(chunks[:strings.LastIndex(chunks, "0;last")], 0)
		s.last().end, s.last().faultyBody = s.function.say("no size\r\n", 0), true
		s.addAnswer(r, "sized")
	case 5:
		s.server.closes = true
		s.function.say("GET /unfinished HT", len(s.server.bytes)+r.IntN(2))
		s.proxyFrom = s.last().end
	default:
		s.addRefusals(r)
	}
}

// addRefusals adds refused calls, and perhaps something after them. Their answers are the
// guard's own, which the server sends only if such a call passes unguarded.
func (s *script) addRefusals(r *rand.Rand) {
	for range 1 + r.IntN(4) {
		s.addRequest(r, s.turn(r))
		e := s.last()
		var req http1.Request
		_ = new(http1.RequestParser).Parse(s.function.bytes[e.start:], &req) // it is as addRequest made it
		text, _ := proxy.AppendRefusal(nil, &decide.Decision{Limit: int64(len(s.exchanges) - 1)}, &req)
		e.refused, e.answerStart, e.interimEnd = true, len(s.server.bytes), len(s.server.bytes)
		e.answerEnd = s.server.say(string(text), e.end)
	}
	switch r.IntN(4) {
	case 0:
		s.addRequest(r, s.turn(r))
		s.addAnswer(r, "sized")
	case 1:
		s.function.say(noText, s.turn(r))
	}
}

func (s *script) last() *exchange { return &s.exchanges[len(s.exchanges)-1] }

// addHead begins an exchange, whose number is its target.
func (s *script) addHead(method, fields string, asked http1.Asked, after int) {
	e := exchange{start: len(s.function.bytes), asked: asked}
	e.headEnd = s.function.say(fmt.Sprintf("%s /%d HTTP/1.1\r\nHost: a.test\r\n%s\r\n", method, len(s.exchanges), fields), after)
	e.end = e.headEnd
	s.exchanges = append(s.exchanges, e)
}

func (s *script) addRequest(r *rand.Rand, after int) {
	if len(s.exchanges) > 0 && r.IntN(10) == 0 {
		s.function.say("\r\n", after)
	}
	switch r.IntN(12) {
	case 0, 1:
		s.addHead("HEAD", "", http1.AskedHead, after)
	case 2, 3:
		body := randomBody(r)
		s.addHead("POST", fmt.Sprintf("Content-Length: %d\r\n", len(body)), http1.AskedPlain, after)
		s.last().end = s.function.say(body, 0)
	case 4, 5:
		s.addHead("PUT", "Transfer-Encoding: chunked\r\n", http1.AskedPlain, after)
		s.last().end = s.function.say(randomChunks(r), 0)
	case 6:
		s.addHead("GET", "Upgrade: websocket\r\n", http1.AskedUpgrade, after)
	case 7:
		s.addHead("HEAD", "Upgrade: websocket\r\n", http1.AskedHeadUpgrade, after)
	case 8:
		body := pick(r, "", randomBody(r))
		s.addHead("POST", fmt.Sprintf("Connection: close\r\nContent-Length: %d\r\n", len(body)), http1.AskedPlain, after)
		s.last().end, s.last().placeless = s.function.say(body, 0), r.IntN(2) == 0
	default:
		s.addHead("GET", "", http1.AskedPlain, after)
	}
}

// addAnswer answers the last request, at times before its body has come.
func (s *script) addAnswer(r *rand.Rand, framing string) {
	e := s.last()
	e.answerStart, e.interimEnd = len(s.server.bytes), len(s.server.bytes)
	if r.IntN(5) == 0 {
		e.interimEnd = s.server.say("HTTP/1.1 100 Continue\r\n\r\n", e.headEnd)
	}
	head, body := "HTTP/1.1 200 OK\r\n", randomBody(r)
	switch framing {
	case "sized":
		head += fmt.Sprintf("Content-Length: %d\r\n", len(body))
	case "chunked":
		head, body = head+"Transfer-Encoding: chunked\r\n", randomChunks(r)
	case "empty":
		head, body = pick(r, "HTTP/1.1 204 No Content\r\n", "HTTP/1.1 304 Not Modified\r\nContent-Length: 9\r\n"), ""
	case "switch":
		head, body, e.switches = "HTTP/1.1 101 Switching Protocols\r\n", "", true
	default:
		e.endless = !e.asked.Head()
	}
	if e.asked.Head() {
		body = ""
	}
	after := pick(r, e.end, e.end, e.headEnd)
	if e.endless {
		after = e.end
	}
	e.answerEnd = s.server.say(head+"\r\n"+body, after)
}

func (s *script) addOpaque(after int) {
	s.opaqueFrom = len(s.function.bytes)
	end := s.function.say(noText, after)
	s.server.say(noText, end)
}

func (s *script) addHello(inspected, refused bool) {
	name := "unread.test"
	if inspected {
		name, s.proxyFrom = "inspected.test", 0
	}
	end := s.function.say(hellos()[name], 0)
	s.exchanges = []exchange{{headEnd: end, end: end, tls: true, refused: refused}}
	s.addOpaque(s.server.say(noText, end))
}

func randomBody(r *rand.Rand) string {
	return strings.Repeat(decoy, 10)[:1+r.IntN(pick(r, 5, len(decoy), 10*len(decoy)))]
}

func randomChunks(r *rand.Rand) (chunks string) {
	for range r.IntN(4) {
		body := randomBody(r)
		chunks += fmt.Sprintf("%x\r\n%s\r\n", len(body), body)
	}
	return chunks + "0;last\r\n" + pick(r, "", "Sum: 1\r\n") + "\r\n"
}

// hellos has a ClientHello for each server name. They are the same in every run.
var hellos = sync.OnceValue(func() map[string]string {
	all := map[string]string{}
	for _, name := range []string{"unread.test", "inspected.test"} {
		var conn firstFlight
		config := &tls.Config{ServerName: name, MaxVersion: tls.VersionTLS12, Rand: rand.NewChaCha8([32]byte{})}
		_ = tls.Client(&conn, config).Handshake() // nobody answers
		all[name] = conn.sent
	}
	return all
})

// firstFlight is a connection that keeps the first write.
type firstFlight struct {
	net.Conn
	sent string
}

func (f *firstFlight) Write(p []byte) (int, error) {
	f.sent = string(p)
	return 0, io.ErrClosedPipe
}
