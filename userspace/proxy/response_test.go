package proxy

import (
	"strings"
	"testing"
)

// eachDoubt runs a test on connections that are unsure where a response ends.
func eachDoubt(t *testing.T, test func(*fixture, *wire)) {
	after := func(response string) func(*fixture) *wire {
		return func(f *fixture) *wire {
			w := f.connect()
			w.ask(get("/"))
			w.tell(response)
			return w
		}
	}
	for name, connect := range map[string]func(*fixture) *wire{
		"resumed": func(f *fixture) *wire {
			w := f.resume(Resume{Established: true, Unsure: true, Open: onePlain})
			w.tell(okReply) // which may be the middle of a body
			return w
		},
		"garbled":         after("ICY 200 OK\r\n\r\n"),
		"bad chunk":       after("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nzz"),
		"too long a body": after(okReply + "and more"),
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			test(f, connect(f))
		})
	}
}

func TestUnsureResetsInPlaceOfAReply(t *testing.T) {
	for _, request := range []string{get("/no"), "GET /no HTTP/1.0\r\n\r\n", "GET / HTTP/1.1\r\nno colon\r\n\r\n"} {
		eachDoubt(t, func(_ *fixture, w *wire) {
			w.client.send(request)
			w.client.wantReset()
			w.server.wantReset()
		})
	}
}

func TestSureAgainAfterAWellFramedResponse(t *testing.T) {
	eachDoubt(t, func(_ *fixture, w *wire) {
		w.roundTrip()
		w.client.send(get("/no"))
		w.client.wantStatus(429)
		w.roundTrip()
	})
}

func TestPipeliningKeepsTheDoubt(t *testing.T) {
	eachDoubt(t, func(_ *fixture, w *wire) {
		w.ask(get("/") + get("/"))
		w.tell(strings.Repeat(okReply, 2))
		w.roundTrip()
		w.client.send(get("/no"))
		w.client.wantReset()
	})
	eachDoubt(t, func(f *fixture, w *wire) {
		w.client.send(get("/") + get("/no"))
		f.until("refused", func() bool { return f.stats().Refused == 1 })
		w.tell(okReply)
		w.client.wantReset()
	})
}

// The response to the second request could be taken for that to the third.
func TestPipeliningBeforeAGarbledResponseKeepsTheDoubt(t *testing.T) {
	w := newFixture(t).connect()
	w.ask(get("/") + get("/"))
	w.tell("ICY 200 OK\r\n\r\n")
	w.roundTrip()
	w.client.send(get("/no"))
	w.client.wantReset()
}

func TestEmptyLineAfterAResponseRaisesNoDoubt(t *testing.T) {
	f := newFixture(t)
	w := f.connect()
	w.roundTrip()
	w.tell("\r\n")
	w.client.send(get("/no"))
	w.client.wantStatus(429)
	f.wantConnections(counts{"http1": 1})
}
