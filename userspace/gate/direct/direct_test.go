package direct

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"egress-guard/userspace/decide"
	"egress-guard/userspace/wire/http1"
	"egress-guard/userspace/wire/packet"
)

const (
	get     = "GET / HTTP/1.1\r\nHost: a.test\r\n\r\n"
	refused = "GET /refused HTTP/1.1\r\nHost: a.test\r\n\r\n"
	ok      = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
)

// story is a connection on a perfect network, and its host. Like the gate, it keeps
// only the notes of a connection that is not busy.
type story struct {
	Conn
	t            *testing.T
	sent, heard  uint32 // the next byte of the function's, and of the server's
	slow, noRoom bool
	mayAnswer    bool

	charges, released int
	counts            []decide.Protocol
}

func begin(t *testing.T, start func(function, server uint32) Conn) *story {
	const function, server = 1000, 5000
	return &story{Conn: start(function, server), t: t, sent: function, heard: server}
}

func (s *story) Decide(call Call) (decide.Decision, bool) {
	s.charges++
	if string(call.Target) == "/refused" {
		return decide.Decision{Outcome: decide.Refused}, !s.slow
	}
	return decide.Decision{Outcome: decide.Allowed}, !s.slow
}

func (s *story) OffersTLS(string, bool)      {}
func (s *story) Inspects(string) bool        { return false }
func (s *story) Count(p decide.Protocol)     { s.counts = append(s.counts, p) }
func (s *story) Release(part packet.Segment) { s.released += len(part.Payload()) }
func (s *story) Keep(int) bool               { return !s.noRoom }
func (s *story) Freeze(seq uint32) bool      { return seq == s.heard }
func (s *story) Thaw()                       {}

func (s *story) Answer(a Answer) bool {
	if s.mayAnswer {
		s.heard = a.Seq + uint32(len(a.Text))
	}
	return s.mayAnswer
}

// now returns the view of a function whose released bytes have all arrived.
func (s *story) now() View {
	view := View{Acked: s.Next, Received: s.heard}
	if packet.After(s.Next, s.sent) {
		view.Acked = s.sent
	}
	if !s.Busy() {
		s.Load(s.Next, s.Notes(), view)
	}
	return view
}

func (s *story) send(text string) {
	s.Sent(s, parse(frame(s.sent, s.heard, 0, []byte(text), false), 0), s.now())
	s.sent += uint32(len(text))
}

func (s *story) hear(text string) {
	s.Heard(s, parse(frame(s.heard, s.sent, 0, []byte(text), false), 0), s.now())
	s.heard += uint32(len(text))
}

// miss lets the function have bytes of which the machine gets no copy.
func (s *story) miss(text string) { s.heard += uint32(len(text)) }

func (s *story) expect(phase Phase, charges int) {
	s.t.Helper()
	if s.Phase != phase || s.charges != charges {
		s.t.Fatalf("phase %d after %d charges, want %d after %d", s.Phase, s.charges, phase, charges)
	}
}

// expectRefusal has a request refused, and checks what the proxy is told.
func (s *story) expectRefusal(unsure bool, open int) {
	s.t.Helper()
	s.send(refused)
	s.expect(Frozen, s.charges)
	if got := s.Takeover().Resume; got.Decided == nil || got.Unsure != unsure || len(got.Open) != open {
		s.t.Fatalf("got %+v, want a refusal, Unsure %t and %d open requests", got, unsure, open)
	}
}

var hugeSizes = []int64{1 << 30, 1<<30 + 1, 3 << 30, 1 << 32, 9<<30 + 7}

// hugeBody returns what comes before and after a body of some size, in each framing.
func hugeBody(size int64) [][2]string {
	return [][2]string{
		{fmt.Sprintf("Content-Length: %d\r\n\r\n", size), ""},
		{fmt.Sprintf("Transfer-Encoding: chunked\r\n\r\n%x\r\n", size), "\r\n0\r\n\r\n"},
	}
}

// pass moves a stream over a body. The kernel shows the machine only the byte at
// its limit, which has to be near enough to compare. It returns how many it showed.
func (s *story) pass(size int64, at *uint32, limit func() uint32, show func(string)) (shown int64) {
	for {
		run := limit() - *at
		if run > maxRun || int64(run) > size {
			s.t.Fatalf("the kernel is to pass %d bytes, with %d left", run, size)
		}
		*at, size = *at+run, size-int64(run)
		if size == 0 {
			return shown
		}
		show("x")
		size, shown = size-1, shown+1
	}
}

func TestHugeRequestBodyPassesInRuns(t *testing.T) {
	for _, size := range hugeSizes {
		for _, around := range hugeBody(size) {
			s := begin(t, Start)
			s.send("POST / HTTP/1.1\r\n" + around[0])
			if shown := s.pass(size, &s.sent, func() uint32 { return s.Next }, s.send); shown > size/maxRun {
				t.Errorf("%d segments of a body of %d bytes are held", shown, size)
			}
			s.send(around[1] + get)
			s.expect(Following, 2)
			s.expectRefusal(false, 2)
		}
	}
}

func TestHugeResponseBodyIsFollowedToItsEnd(t *testing.T) {
	for _, size := range hugeSizes {
		for _, around := range hugeBody(size) {
			s := begin(t, Start)
			s.send(get)
			s.hear("HTTP/1.1 200 OK\r\n" + around[0])
			if shown := s.pass(size, &s.heard, func() uint32 { return s.Needs().Wanted }, s.hear); shown > size/maxRun {
				t.Errorf("%d segments of a body of %d bytes are copied", shown, size)
			}
			s.hear(around[1])
			s.expectRefusal(false, 0)
		}
	}
}

func TestDockerAttachIsSetFree(t *testing.T) {
	for request, answer := range map[string]string{
		"POST /attach HTTP/1.1\r\n\r\n":                 "HTTP/1.1 200 OK\r\nContent-Type: application/vnd.docker.raw-stream\r\n\r\n",
		"POST /attach HTTP/1.1\r\nUpgrade: tcp\r\n\r\n": "HTTP/1.1 101 UPGRADED\r\nUpgrade: tcp\r\n\r\n",
	} {
		s := begin(t, Start)
		s.send(request)
		s.hear(answer + "$ ")
		if !s.Needs().Midway && s.Phase != Free {
			t.Errorf("after %q, typing would be taken for a request if no agent ran", answer)
		}
		s.send("l") // this could begin a method, and must not wait for more
		s.expect(Free, 1)
		if s.released != len(request)+1 || !slices.Equal(s.counts, []decide.Protocol{decide.HTTP1, decide.Opaque}) {
			t.Errorf("after %q, %d bytes are released and the counts are %v", answer, s.released, s.counts)
		}
	}
}

func TestBlankLinesBetweenMessagesPassAtOnce(t *testing.T) {
	s := begin(t, Start)
	s.send("\r\n" + get + "\r")
	s.send("\n")
	s.expect(Following, 1)
	if s.Next != s.sent || s.released != len(get)+4 {
		t.Fatalf("Next is %d of %d, and %d bytes are released", s.Next, s.sent, s.released)
	}
	s.hear(ok + "\r\n")
	s.expectRefusal(false, 0)
}

func TestBlankLineBeforeAnyRequestIsLeftToTheProxy(t *testing.T) {
	s := begin(t, Start)
	s.send("\r\n")
	s.expect(Gathering, 0)
	s.GiveUp(s)
	s.expect(Frozen, 0)
}

func TestH2CUpgradeIsLeftToTheProxyUnlessAdopted(t *testing.T) {
	const request = "GET / HTTP/1.1\r\nUpgrade: h2c\r\n\r\n"
	s := begin(t, Start)
	s.send(request)
	s.expect(Frozen, 0)

	s = begin(t, Adopt)
	s.send(request)
	s.expect(Following, 1)
}

func TestTooManyOpenRequestsAreLeftToTheProxy(t *testing.T) {
	s := begin(t, Start)
	s.send(strings.Repeat(get, maxOpen-1) + "HEAD / HTTP/1.1\r\n\r\n")
	s.send(get)
	s.expect(Frozen, maxOpen)
	if open := s.Takeover().Resume.Open; len(open) != maxOpen || slices.Index(open, http1.AskedHead) != maxOpen-1 {
		t.Errorf("the open requests are %v", open)
	}
}

func TestAdoptedConnectionIsTakenOverOnlyOnceAnswered(t *testing.T) {
	s := begin(t, Adopt)
	s.send("GET key")
	s.GiveUp(s)
	s.expect(Lost, 0)
	if s.released != len("GET key") || len(s.counts) > 0 {
		t.Errorf("%d bytes are released, and the counts are %v", s.released, s.counts)
	}

	s = begin(t, Adopt)
	s.send(get)
	s.hear(ok)
	s.send("GET /")
	s.GiveUp(s)
	s.expect(Frozen, 1)
}

func TestOneWholeResponseEndsTheDoubt(t *testing.T) {
	afterMissedCopy := func() *story {
		s := begin(t, Start)
		s.send(get)
		s.miss(ok)
		return s
	}
	afterMissedCopy().expectRefusal(true, 0)

	s := afterMissedCopy()
	s.send(get)
	s.hear(ok[:len(ok)-1])
	s.expectRefusal(true, 0)

	s = afterMissedCopy()
	s.send(get)
	s.hear(ok)
	s.expectRefusal(false, 0)
}

func TestTheResponseToALastRequestIsNotCopied(t *testing.T) {
	const closing = "POST / HTTP/1.1\r\nConnection: close\r\n"
	for request, copied := range map[string]bool{
		"GET / HTTP/1.0\r\n\r\n":                           false,
		closing + "\r\n":                                   false,
		closing + "Content-Length: 4\r\n\r\nbo":            false,
		closing + "Content-Length: 4\r\n\r\nbody":          false,
		get + closing + "\r\n":                             false,
		closing + "\r\n" + get:                             true,
		closing + "Upgrade: websocket\r\n\r\n":             true,
		closing + "Transfer-Encoding: chunked\r\n\r\n":     true,
		"GET / HTTP/1.0\r\nConnection: keep-alive\r\n\r\n": true,
	} {
		s := begin(t, Start)
		s.send(request)
		if s.Needs().Copies != copied || s.released != len(request) {
			t.Errorf("after %q, %d bytes are released and Copies is %t", request, s.released, !copied)
		}
	}
}

func TestARequestAfterTheLastIsChargedAndProvesNothing(t *testing.T) {
	s := begin(t, Start)
	s.send("GET / HTTP/1.0\r\n\r\n")
	s.send(get)
	s.expect(Following, 2)
	s.hear(ok) // this answers the first, and the second is still open
	s.expectRefusal(true, 0)
}

func TestPipeliningKeepsTheDoubt(t *testing.T) {
	s := begin(t, Adopt)
	s.send(get + get)
	s.hear(ok + ok) // these may answer requests from before the adoption
	s.expectRefusal(true, 0)

	s = begin(t, Start)
	s.send(get + get)
	s.miss(ok)
	s.send(get)
	s.hear(ok) // this answers the second request
	s.expectRefusal(true, 0)
}

func TestResponseThatNobodyAskedForBringsDoubt(t *testing.T) {
	s := begin(t, Start)
	s.send(get)
	s.hear(ok + "HTTP/1.1 408 Request Timeout\r\n")
	s.expectRefusal(true, 0)
}

func TestSwitchThatNobodyAskedForSetsNothingFree(t *testing.T) {
	s := begin(t, Start)
	s.send(get)
	s.hear("HTTP/1.1 101 Switching Protocols\r\n\r\n")
	s.expectRefusal(true, 0)
}

func TestLateDecisionNeedsNoSegments(t *testing.T) {
	s := begin(t, Start)
	s.slow, s.noRoom = true, true
	s.send(get)
	s.Decided(s, decide.Decision{Outcome: decide.Allowed})
	if s.Busy() || s.Next != s.sent {
		t.Errorf("Next is %d, so a retransmission up to %d would be charged again", s.Next, s.sent)
	}

	s = begin(t, Adopt)
	s.slow, s.noRoom = true, true
	s.send(refused)
	s.Decided(s, decide.Decision{Outcome: decide.Refused})
	s.expect(Frozen, 1)
	if takeover := s.Takeover(); takeover.Resume.Decided == nil || takeover.Header.Size() != headersSize {
		t.Errorf("the takeover is %+v", takeover)
	}
}

func TestOrdinaryExchangeAllocatesNothing(t *testing.T) {
	s := begin(t, Start)
	request, response := parse(frame(0, 0, 0, []byte(get), false), 0), parse(frame(0, 0, 0, []byte(ok), false), 0)
	const runs = 100
	allocations := testing.AllocsPerRun(runs, func() {
		request.Seq, response.Seq = s.sent, s.heard
		s.Sent(s, request, s.now())
		s.sent = request.End()
		s.Heard(s, response, s.now())
		s.heard = response.End()
	})
	s.expect(Following, runs+1)
	if allocations > 0 || s.Busy() {
		t.Errorf("%v allocations, and busy is %t", allocations, s.Busy())
	}
	s.expectRefusal(false, 0)
}

func TestRefusalAfterTheServersFINResets(t *testing.T) {
	s := begin(t, Start)
	view := View{Acked: s.sent, Received: s.heard + 1, ServerDone: true}
	for _, text := range []string{refused, refused + get} { // the second is a retransmission
		s.Sent(s, parse(frame(s.sent, s.heard, 0, []byte(text), false), 0), view)
		s.expect(Doomed, 1)
	}
	if s.released > 0 {
		t.Errorf("%d bytes are released", s.released)
	}
}

func TestAWholeWindowMayOvertakeALostSegment(t *testing.T) {
	const chunk, overtaking = "1\r\nx\r\n", 20 * maxEarly
	s := begin(t, Start)
	s.send(get)
	s.hear("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
	for i := range uint32(overtaking) {
		s.Heard(s, parse(frame(s.heard+(1+i)*uint32(len(chunk)), s.sent, 0, []byte(chunk), false), 0), s.now())
	}
	s.hear(chunk)
	s.heard += overtaking * uint32(len(chunk))
	s.hear("0\r\n\r\n")
	s.expectRefusal(false, 0)
}
