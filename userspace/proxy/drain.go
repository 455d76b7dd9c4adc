package proxy

import (
	"errors"
	"time"

	"egress-guard/userspace/wire/http1"
)

// quietTime is how long a session must stay idle before a drain closes it. A
// client that is not told of a close may be sending a request at that moment,
// and the longer it has been silent, the less likely that is.
const quietTime = 2 * time.Second

// nextHead is called in a drain, when data begins a response. It returns how many bytes to
// pass on next, which is 0 until the head is whole. If last is true, those bytes are the
// head of the session's last response, and must be sent with "Connection: close".
func (s *session) nextHead(data []byte, asked http1.Asked) (n int, last bool) {
	n, final, err := http1.MeasureHead(data, asked)
	switch {
	case err == nil:
		return n, final && s.queue.seal()
	case errors.Is(err, http1.ErrIncomplete) && len(data) < http1.MaxHead && !s.Upstream.EOF():
		return 0, false
	}
	return len(data), false
}

// sendClosing passes on a response head, with "Connection: close" in it.
func (s *session) sendClosing(head []byte) error {
	buf := scratch.Get().(*[]byte)
	defer scratch.Put(buf)
	*buf = http1.AppendClosing((*buf)[:0], head)
	_, err := s.Client.Write(*buf)
	return err
}

// drained reports whether a drain may end the session now, between two requests.
// The client's pump is woken when that may have changed.
func (s *session) drained(idle bool) bool {
	switch {
	case !s.established.Load() || !s.answered(0):
		return false
	case s.Ended():
		return true
	case s.unsure.Load():
		return false // a response may still be on its way
	}
	return s.queue.isSealed() || idle && s.quiet.over(quietTime, s.Client)
}

// quit ends a session that is drained.
func (s *session) quit(pipelined []byte) (int, error) {
	if len(pipelined) > 0 {
		return len(pipelined), s.handOn(thenHangUp)
	}
	return 0, s.handOn(thenQuit)
}

// mayTakeRequest reports whether the next request may be decided now. A client
// that never stops pipelining has no last open response, so after a while a
// drain makes one by holding the next request back.
func (s *session) mayTakeRequest() bool {
	if s.conn.proxy.isDraining() && !s.answered(0) && s.pipelining.over(quietTime, s.Client) {
		return false
	}
	return s.queue.claim()
}
