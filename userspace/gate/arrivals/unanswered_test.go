package arrivals

import (
	"testing"

	"egress-guard/loader"
)

func TestARequestIsUnansweredUntilItsResponseBeginsOrItsClientLeaves(t *testing.T) {
	s := &server{ledger: testLedger(), t: t, clock: epoch}
	want := func(when string, n int) {
		t.Helper()
		if s.unanswered != n {
			t.Errorf("%s: %d are unanswered, want %d", when, s.unanswered, n)
		}
	}
	kept, stream, impatient := s.visit(untraced("/")), s.visit(head(1)), s.visit(head(2))
	want("at first", 3)
	kept.answer(okResponse)
	want("after a response", 2)
	stream.answer("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
	want("after a head", 1)
	impatient.emit(loader.InboundSegment{Closes: true})
	want("after a close", 0)
	kept.ask(head(3))
	want("after another request", 1)
	s.close()
	want("at the end", 0)
}
