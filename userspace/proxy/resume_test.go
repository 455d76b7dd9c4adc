package proxy

import (
	"maps"
	"testing"

	"egress-guard/userspace/decide"
	"egress-guard/userspace/wire/http1"
)

var (
	onePlain = []http1.Asked{http1.AskedPlain}
	refused  = &decide.Decision{Outcome: decide.Refused, Budget: decide.Global, Function: "earlier"}
)

// responseAfter returns the scanner's state after the start of a response.
func responseAfter(t *testing.T, start string) (r http1.Response) {
	t.Helper()
	if _, progress, err := r.Scan([]byte(start), http1.AskedPlain); progress != http1.More || err != nil {
		t.Fatalf("%q: %v, %v", start, progress, err)
	}
	return r
}

// bodyAfter returns the state of a request's body after the start of that request.
func bodyAfter(t *testing.T, start string) http1.Body {
	t.Helper()
	var req http1.Request
	err := new(http1.RequestParser).Parse([]byte(start), &req)
	if err == nil {
		_, err = req.Body.Scan([]byte(start[req.Len:]))
	}
	if err != nil {
		t.Fatalf("%q: %v", start, err)
	}
	return req.Body
}

type counts = map[string]uint64

func (f *fixture) wantConnections(want counts) {
	f.t.Helper()
	if got := f.stats().Connections; !maps.Equal(got, want) {
		f.t.Errorf("counted as %v, want %v", got, want)
	}
}

func TestResumeAtEveryByteOfAResponse(t *testing.T) {
	response := "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + chunked("abc")
	for cut := range len(response) {
		f := newFixture(t)
		w := f.resume(Resume{
			Established: true,
			Open:        []http1.Asked{http1.AskedPlain, http1.AskedHead},
			Response:    responseAfter(t, response[:cut]),
			Decided:     refused,
		})
		w.client.send(get("/"))
		f.untilRead(w.accepted)
		w.tell(response[cut:] + "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n")
		w.client.wantStatus(429)
		w.roundTrip()
		f.wantCharged(1, 0)
		f.wantConnections(nil)
	}
}

func TestResumeAtEveryByteOfARequestBody(t *testing.T) {
	body := chunked(get("/no"))
	for cut := range len(body) {
		for _, open := range [][]http1.Asked{onePlain, nil} {
			f := newFixture(t)
			w := f.resume(Resume{Established: true, Open: open, Body: bodyAfter(t, chunkedPost+body[:cut])})
			w.client.send(body[cut:] + get("/no"))
			w.server.want(body[cut:])
			if open != nil {
				w.tell(okReply)
			}
			w.client.wantStatus(429)
			f.wantCharged(0, 1)
		}
	}
}

func TestResumedRefusalCountsOnlyTheConnection(t *testing.T) {
	f := newFixture(t)
	w := f.resume(Resume{Decided: refused})
	w.client.send(post("/", 2) + "ab")
	if resp, body := w.client.wantStatus(429); resp.Close || body != string(refused.AppendProblem(nil)) {
		t.Errorf("close is %v, and the body is %s", resp.Close, body)
	}
	f.wantCharged(0, 0)
	w.roundTrip()
	f.wantConnections(counts{"http1": 1})

	secure := newTLSFixture(t)
	w = secure.resume(Resume{Decided: refused})
	w.client.send(clientHello("other.test"))
	w.client.want("\x15\x03\x03\x00\x02\x02\x31")
	w.server.wantEOF()
	secure.wantCharged(0, 0)
	secure.wantConnections(counts{"tls": 1})
}

func TestResumedRefusalIsNotRelayedBehindACloseDelimitedBody(t *testing.T) {
	f := newFixture(t)
	w := f.resume(Resume{Established: true, Open: onePlain, Response: responseAfter(t, "HTTP/1.1 200 OK\r\n\r\n"), Decided: refused})
	w.client.send(get("/"))
	f.untilRead(w.accepted)
	w.tell("more")
	_ = w.server.CloseWrite()
	w.client.wantEOF()
	w.server.wantEOF()
}

func TestResumedUpgradeHoldsTheClientsBytes(t *testing.T) {
	from := Resume{Established: true, Open: []http1.Asked{http1.AskedUpgrade}}
	f := newFixture(t)
	w := f.resume(from)
	w.client.send(get("/no"))
	f.untilRead(w.accepted)
	w.tell("HTTP/1.1 101 Switching Protocols\r\n\r\n")
	w.server.want(get("/no"))
	f.wantCharged(0, 0)
	f.wantConnections(counts{"opaque": 1})

	w = f.resume(from)
	w.client.send(get("/no"))
	w.tell(okReply)
	w.client.wantStatus(429)
}

func TestResumeAfterAGreeting(t *testing.T) {
	f := newFixture(t)
	w := f.resume(Resume{Greeted: true, Opaque: true})
	w.tell(emptySettings) // which would wait, if it were the server's first word
	w.ask("EHLO me\r\n")
	f.wantConnections(nil)
}

func TestResumeInACloseDelimitedBody(t *testing.T) {
	f := newFixture(t)
	w := f.resume(Resume{Established: true, Open: onePlain, Response: responseAfter(t, "HTTP/1.1 200 OK\r\n\r\n")})
	w.ask(get("/no"))
	f.wantConnections(counts{"opaque": 1})
}
