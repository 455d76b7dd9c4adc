package direct

import (
	"strings"
	"testing"
)

// answeredOnce returns a connection that has had one call, and then one answer.
func answeredOnce(t *testing.T) *story {
	s := begin(t, Start)
	s.mayAnswer = true
	s.send(get)
	s.hear(ok)
	s.send(refused)
	s.expect(Following, 2)
	return s
}

func TestOnlyPlainRefusalsAreAnswered(t *testing.T) {
	const head = "POST /refused HTTP/1.1\r\nHost: a.test\r\n"
	for request, want := range map[string]Phase{
		refused:                               Following,
		"\r\n" + refused:                      Following,
		head + "Content-Length: 3\r\n\r\npay": Following,
		head + "Content-Length: 3\r\n\r\npa":  Frozen,
		head + "Connection: close\r\n\r\n":    Frozen,
		"GET /refused HTTP/1.0\r\n\r\n":       Frozen,
		refused + refused:                     Frozen,
		get:                                   Frozen,
		head + "Transfer-Encoding: chunked\r\n\r\n0\r\n\r\n": Following,
	} {
		s := answeredOnce(t)
		limit, released := s.Limit(), s.released
		if s.send(request); s.Phase != want || s.charges != 3 || s.Limit() != limit || s.released != released {
			t.Errorf("%q: phase %d after %d charges; the limit has moved by %d, and %d bytes are released",
				request, s.Phase, s.charges, s.Limit()-limit, s.released-released)
		}
	}
}

func TestTheProxyGetsTheProbeThatBringsTheTakeover(t *testing.T) {
	s := answeredOnce(t)
	s.Sent(s, parse(frame(s.sent-1, s.heard, 0, nil, false), 0), s.now())
	s.expect(Frozen, 2)
	if held, _ := s.Backlog(); len(held) != 1 || held[0].Seq != s.sent-1 {
		t.Errorf("the proxy gets %+v", held)
	}
}

func TestAnAnswerAllocatesNothing(t *testing.T) {
	s := answeredOnce(t)
	const runs = 100
	frames, size := make([][]byte, runs+1), uint32(len(refused))
	for i := range frames {
		frames[i] = frame(s.sent+uint32(i)*size, 0, 0, []byte(refused), false)
	}
	allocations := testing.AllocsPerRun(runs, func() {
		s.Sent(s, parse(frames[0], 0), View{Acked: s.Next, Received: s.heard})
		frames = frames[1:]
	})
	if s.expect(Following, 2+runs+1); allocations > 0 || !strings.HasPrefix(string(s.answers.last), "HTTP/1.1 429 ") {
		t.Errorf("%v allocations for %q", allocations, s.answers.last)
	}
}
