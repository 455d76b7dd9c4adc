package proxy

import (
	"errors"
	"sync/atomic"
	"time"

	"egress-guard/userspace/proxy/stream"
	"egress-guard/userspace/wire/http1"
)

// graceTime is how long the proxy waits for bytes that may never come: the rest
// of what could be a request line, or the small body of a refused request.
const graceTime = 200 * time.Millisecond

// session is a connection from its first byte for as long as it is, or may yet
// prove to be, HTTP/1.
type session struct {
	stream.Duplex
	conn  *conn
	queue queue

	established atomic.Bool // a request has been seen
	greeted     atomic.Bool // the server has spoken with no request open
	unsure      atomic.Bool // where the server's responses end is not known
	endless     atomic.Bool // a close-delimited response has begun

	// Only the client's goroutine uses these.
	parser   http1.RequestParser
	longHead *http1.LongHead // not nil in the middle of a head that is too large to hold
	body     http1.Body      // endless once the client's bytes are only relayed
	strict   bool            // a fault in the last request is rejected
	reply    reply           // ours, waiting for its turn
	barrier  bool            // what follows the last request must wait for the answer
	offer    offer           // what the last request would switch to
	next     continuation

	grace, quiet, pipelining alarm

	// Only the upstream's goroutine uses these.
	response http1.Response
	relayed  bool // part of the server's greeting has been passed on
	switched bool
	lost     bool // the client pipelined while the session was unsure, so it stays unsure
}

// offer is a request to leave HTTP/1.
type offer struct {
	h2c    bool
	tunnel string
}

func newSession(c *conn, client, upstream *stream.Leg) *session {
	s := &session{conn: c}
	s.Client, s.Upstream = client, upstream
	return s
}

func (s *session) run() continuation {
	s.Run(s.pumpRequests, s.pumpResponses)
	switch {
	case s.Failed():
		return thenClose
	case s.next == thenHangUp:
		return s.sendFinalReply()
	case s.switched && s.offer.tunnel != "":
		s.conn.tunnel = s.offer.tunnel
		return thenSession
	case s.switched && s.offer.h2c:
		s.conn.upgraded = true
		return thenSession
	case s.switched:
		return thenRelay
	}
	return s.next
}

func (s *session) pumpRequests() error {
	defer s.queue.abandon()
	for {
		err := s.Client.Pump(s.request, s.Upstream, requestBody{s})
		if leaving := s.Stopped() || s.next != thenClose; leaving || !errors.Is(err, stream.ErrNoRoom) {
			return err
		}
		// Bytes were lost, so no further request can be read.
		s.Client.Forget()
		if s.reply.status == 0 {
			s.reply = reply{status: statusNoRoom, problem: stream.ErrNoRoom}
		}
		s.reply.close = true
		s.queue.claim()
	}
}

func (s *session) pumpResponses() error {
	defer s.queue.abandon()
	return s.Upstream.Pump(s.respond, s.Client, &s.response.Body)
}

// requestBody keeps the body of a refused request from being spliced upstream.
type requestBody struct{ s *session }

func (b requestBody) Opaque() int64 {
	if b.s.reply.status != 0 {
		return 0
	}
	return b.s.body.Opaque()
}

func (b requestBody) Skip(n int64) { b.s.body.Skip(n) }

// handOn ends the session.
func (s *session) handOn(next continuation) error {
	s.next = next
	return stream.ErrStop
}

// answered reports whether all but n of the forwarded requests have had their
// answers, or never will. If not, the client's pump is woken when that may have changed.
func (s *session) answered(n uint64) bool {
	return s.queue.within(n) || s.Ended()
}

// alarm is a wait that a consumer starts. The zero value has not been started.
type alarm struct{ at time.Time }

// over starts the wait if need be, and reports whether it has run out. The
// leg's pump is woken when it does.
func (a *alarm) over(wait time.Duration, leg *stream.Leg) bool {
	if a.at.IsZero() {
		a.at = time.Now().Add(wait)
		time.AfterFunc(wait, leg.Wake)
	}
	return !time.Now().Before(a.at)
}
