package proxy

import (
	"errors"
	"slices"

	"egress-guard/userspace/wire/hello"
	"egress-guard/userspace/wire/http1"
)

var (
	errCutShort = errors.New("the client ended in the middle of a request line")
	errBlocked  = errors.New("the function is blocked")
)

// noRequest deals with data that does not begin with a whole head.
func (s *session) noRequest(data []byte, err error) (int, error) {
	first := !s.established.Load()
	switch {
	case first && hello.MayStart(data):
		return s.undecided(data)
	case first && hello.Starts(data):
		return 0, s.handOn(thenTLS)
	case first && errors.Is(err, http1.ErrHTTP2):
		return 0, s.handOn(thenHTTP2)
	case errors.Is(err, http1.ErrHTTP2) && s.enforces(nil, nil):
		// Some servers would take streams from here on, and none would be charged.
		s.reject(err)
		return len(data), nil
	case errors.Is(err, http1.ErrHTTP2), errors.Is(err, http1.ErrNotHTTP):
		return s.notHTTP(data)
	case s.parser.Blank() && (!first || errors.Is(err, http1.ErrHeadTooLarge)):
		// Empty lines between requests belong to none.
		s.parser = http1.RequestParser{}
		return s.Upstream.Write(data[:min(len(data), http1.MaxHead)])
	case !s.parser.Certain(data):
		return s.undecided(data)
	case s.Client.EOF() && s.Upstream.Ahead():
		return 0, errCutShort
	}
	// A head that never ends is never sent: some servers would act on it.
	return 0, nil
}

// notHTTP has data, and all that follows it, relayed. Only a block stops that.
func (s *session) notHTTP(data []byte) (int, error) {
	if s.conn.caller.Blocked() {
		return 0, errBlocked
	}
	if s.established.Load() {
		return s.relayRest(data)
	}
	return 0, s.handOn(thenRelay)
}

// undecided deals with bytes that may be the start of a request line, or may be a whole
// message of another protocol whose client now waits. After graceTime they are sent to the
// server, and parsing goes on as more come. That is safe, because no server acts on a
// request line before its end, and the end is held back like any head.
func (s *session) undecided(data []byte) (int, error) {
	if s.Client.EOF() {
		// To some servers the end of the stream ends a line.
		var p http1.RequestParser
		if err := p.Parse(append(slices.Clone(data), '\n'), new(http1.Request)); errors.Is(err, http1.ErrNotHTTP) || p.Blank() {
			return s.notHTTP(data)
		}
		if s.Upstream.Ahead() {
			return 0, errCutShort
		}
		return 0, nil
	}
	if s.conn.decided != nil || !s.greeted.Load() && !s.grace.over(graceTime, s.Client) {
		return 0, nil
	}
	return 0, s.Upstream.WriteAhead(data)
}
