package arrivals

import (
	"bytes"
	"slices"
	"testing"
	"time"

	"golang.org/x/net/http2"

	"egress-guard/loader"
	"egress-guard/userspace/wire/trace"
)

// A server is a function under `traces: inherited`.
type server struct {
	*ledger
	t     *testing.T
	clock time.Time
	ports int
}

func newServer(t *testing.T) *server {
	s := &server{ledger: testLedger(), t: t, clock: epoch}
	s.serving, s.links = new(serving), new(links)
	return s
}

// A visitor has one connection to a server.
type visitor struct {
	*server
	key           loader.InboundFlow
	sent, written uint32
}

func (s *server) visit(request string) *visitor {
	s.ports++
	v := &visitor{server: s, key: newPeer(s.ports).flow}
	return v.emit(loader.InboundSegment{Opens: true}).ask(request)
}

func (v *visitor) emit(s loader.InboundSegment) *visitor {
	s.Flow, s.Seq, s.Expected, s.Ack, s.Sent, s.Written = v.key, v.sent, v.sent, v.written, v.written, v.written
	v.observe(&s, v.clock)
	v.sent += s.Length
	return v
}

func (v *visitor) ask(text string) *visitor {
	return v.emit(loader.InboundSegment{Length: uint32(len(text)), Payload: []byte(text)})
}

func (v *visitor) answer(text string) *visitor { return v.answerInPart(text, 0) }

// answerInPart follows text with bytes that the kernel does not copy.
func (v *visitor) answerInPart(text string, more int) *visitor {
	length := uint32(len(text) + more)
	v.observeResponse(&loader.InboundSegment{Flow: v.key, Seq: v.written, Length: length, Payload: []byte(text)}, v.clock)
	v.written += length
	return v
}

func untraced(target string) string { return "GET " + target + " HTTP/1.1\r\nHost: a\r\n\r\n" }

// call checks which traces a call to a path may inherit.
func (s *server) call(path string, ids ...int) {
	s.t.Helper()
	var want []trace.ID
	for _, n := range ids {
		want = append(want, idOf(n))
	}
	if got := s.serving.inherit(nil, s.links.called([]byte("http://gateway"+path), s.clock), s.clock); !slices.Equal(got, want) {
		s.t.Errorf("a call to %s may inherit %v, want %v", path, got, want)
	}
}

func (s *server) wait(d time.Duration) { s.clock = s.clock.Add(d) }

func TestATraceIsServedUntilItsResponseEnds(t *testing.T) {
	s := newServer(t)
	s.call("/api")
	first, second := s.visit(head(1)), s.visit(head(2)+head(3))
	s.wait(time.Minute)
	s.call("/api", 1, 2, 3)
	second.answer(okResponse)
	first.answer("HTTP/1.1 200 OK\r\n\r\nuntil the close")
	s.call("/api", 1, 3)
	first.emit(loader.InboundSegment{Closes: true})
	second.answerInPart("HTTP/1.1 200 OK\r\nContent-Length: 9000\r\n\r\n", 9000)
	s.call("/api")
}

func TestATraceWhoseEndIsNotSeenIsServedForAWhile(t *testing.T) {
	const chunked = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
	s := newServer(t)
	s.visit(head(1)).emit(loader.InboundSegment{Resets: true})
	s.visit(head(2)).answerInPart(chunked, 9000)
	s.visit(head(3)).answerInPart(chunked, 9000).ask(head(4))
	s.call("/api", 1, 2, 4)
	s.wait(guessedService + 1)
	s.call("/api", 4)
	s.close()
	s.call("/api")
}

func TestAnHTTP2StreamIsServedUntilItEnds(t *testing.T) {
	var frames bytes.Buffer
	framer := http2.NewFramer(&frames, nil) // writing to a buffer cannot fail
	_ = framer.WriteSettings()
	_ = framer.WriteHeaders(http2.HeadersFrameParam{StreamID: 1, BlockFragment: []byte{indexedStatus}, EndHeaders: true})
	_ = framer.WriteData(3, true, []byte("ok"))
	_ = framer.WriteRSTStream(5, http2.ErrCodeCancel)
	for size := 1; size <= frames.Len(); size++ {
		s := newServer(t)
		v := s.visit(streams(1, 2, 3, 4))
		for part := range slices.Chunk(frames.Bytes(), size) {
			v.answer(string(part))
		}
		s.wait(time.Minute)
		s.call("/api", 1, 4)
		v.answerInPart("", 100)
		s.wait(guessedService + 1)
		s.call("/api")
	}
}

func TestAnUntracedRequestTakesAllCallsWhileItIsServed(t *testing.T) {
	s := newServer(t)
	s.visit(head(1))
	for range 2 {
		v := s.visit(untraced("/work"))
		for range 5 {
			s.call("/api")
		}
		v.answer(okResponse)
		s.call("/api", 1)
	}
}

func TestEachAnsweredUntracedRequestTakesOneCall(t *testing.T) {
	s := newServer(t)
	s.visit(head(1))
	s.visit(untraced("/one")).answer(okResponse).ask(untraced("/two")).answer(okResponse)
	s.call("/api")
	s.call("/api")
	s.call("/api", 1)

	for _, target := range []string{"/a", "/b", "/c"} {
		s.visit(untraced(target)).answer(okResponse)
	}
	s.wait(time.Minute)
	s.call("/api")
	s.call("/api", 1)

	s.visit("nonsense\x00\r\n")
	s.call("/api")
	s.call("/api", 1)
}

func TestAHealthProbeTakesOneCall(t *testing.T) {
	s := newServer(t)
	s.visit(untraced("/")).answer(okResponse)
	s.visit(head(1))
	s.call("/api")
	for _, target := range []string{"/healthz", "/"} {
		probe := s.visit(untraced(target))
		s.call("/api")
		s.call("/api", 1)
		s.wait(probeTime)
		s.call("/api")
		probe.answer(okResponse)
		s.call("/api", 1)
	}
}

func TestAnUnknownProbeIsExcusedWhileTracedRequestsExplainTheCalls(t *testing.T) {
	s := newServer(t)
	s.visit(head(1) + head(2))
	s.visit(untraced("/status"))
	s.visit(head(3))
	s.call("/api")
	s.call("/api", 1, 2, 3)
	s.call("/api", 1, 2, 3)
	s.call("/api")
}

func TestAProbeThatWaitsBehindUsersTakesOneCall(t *testing.T) {
	for _, target := range []string{"/healthz", "/status"} {
		s := newServer(t)
		s.visit(head(1) + head(2) + head(3))
		s.visit(untraced(target))
		s.call("/api")
		s.wait(2 * probeTime)
		s.call("/api", 1, 2, 3)
		s.call("/api", 1, 2, 3)
		s.call("/api") // no user explains this one
	}
}

func TestALoopInheritsNothingWhenAnHonestCallComesFirst(t *testing.T) {
	s := newServer(t)
	s.call("/functions/v1/self")
	s.visit(head(1))
	for range 3 {
		s.visit(untraced("/self")).answer(okResponse)
		s.call("/api")
		s.call("/api", 1)
		s.wait(causeTime / 2)
		s.call("/functions/v1/self")
	}
	s.wait(causeTime)
	s.call("/functions/v1/self", 1)
}
