package http2

import (
	"encoding/binary"
	"errors"
	"io"
	"os"

	"golang.org/x/net/http2"
)

// requestSide is the direction from the client to the server.
type requestSide struct {
	*Relay
	pipe pipe
	head head
	// diverged is set once a stream has been kept from the server.
	diverged bool
	// serverErr is the error of a write to the server.
	serverErr error
}

func (r *Relay) relayRequests() error {
	s := &requestSide{Relay: r}
	s.pipe.init(r.client, r.guard, s.flush)
	s.head.init(r.guard)
	defer s.pipe.releaseLarge()
	defer s.head.reset()

	err := s.relay()
	if v, ok := s.asViolation(err); ok {
		r.fail(v)
		// Earlier requests have been charged, so they go on. Closing with input
		// unread would reset the connection, and the GOAWAY might be lost.
		if err = errors.Join(r.server.SetWriteDeadline(lingerDeadline()), s.pipe.send(r.server)); err == nil {
			_, err = io.Copy(io.Discard, r.client)
		}
	}
	r.mu.Lock()
	ending := r.ending
	r.mu.Unlock()
	switch {
	case err == nil || errors.Is(err, io.EOF) || ending && errors.Is(err, os.ErrDeadlineExceeded):
		// If this fails the server has gone, which the response side reports.
		_ = r.server.CloseWrite()
		return nil
	case s.serverErr == nil:
		// After a failed write, the server's last frames are still to be relayed.
		r.abort()
	}
	return err
}

func (s *requestSide) asViolation(err error) (violation, bool) {
	if code, ok := errors.AsType[http2.ConnectionError](err); ok {
		return violation{http2.ErrCode(code), "malformed or misplaced frame"}, true
	}
	if stream, ok := errors.AsType[http2.StreamError](err); ok {
		return violation{stream.Code, "malformed frame"}, true
	}
	if errors.Is(err, http2.ErrFrameTooLarge) {
		return violation{http2.ErrCodeFrameSize, "frame too large"}, true
	}
	return errors.AsType[violation](err)
}

func (s *requestSide) flush() error {
	s.serverErr = s.pipe.send(s.server)
	if s.serverErr != nil {
		return s.serverErr
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.kickLocked()
	for s.own.pending() >= maxBacklog {
		s.changed.Wait()
	}
	return nil
}

func (s *requestSide) relay() error {
	preface, err := s.pipe.peek(len(http2.ClientPreface))
	if err != nil {
		return err
	}
	if string(preface) != http2.ClientPreface {
		return violation{http2.ErrCodeProtocol, "no HTTP/2 preface"}
	}
	s.pipe.pass(preface)
	s.pipe.in = s.pipe.in[len(preface):]

	for {
		h, raw, err := s.pipe.next()
		if err != nil {
			return err
		}
		switch h.Type {
		case http2.FrameHeaders:
			err = s.headers(h, raw)
		case http2.FramePushPromise:
			err = violation{http2.ErrCodeProtocol, "a client cannot push"}
		default:
			err = s.other(h, raw)
		}
		if err != nil {
			return err
		}
	}
}

// other handles the frames that hold no header block. Judging them is left to
// the server wherever the relay need not understand them.
func (s *requestSide) other(h http2.FrameHeader, raw []byte) (err error) {
	var f http2.Frame
	if h.StreamID == 0 && (h.Type == http2.FrameSettings || h.Type == http2.FrameWindowUpdate || h.Type == http2.FramePing) {
		if f, err = s.pipe.parse(h, raw); err != nil {
			return err
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	switch f := f.(type) {
	case *http2.SettingsFrame:
		s.settings(f, raw)
	case *http2.WindowUpdateFrame:
		s.credit(f, raw)
	case *http2.PingFrame:
		if f.IsAck() && f.Data == drainPing {
			s.stopNewStreamsLocked()
		} else {
			s.pipe.pass(raw)
		}
	default:
		return s.streamFrame(h, raw)
	}
	return nil
}

func (s *requestSide) settings(f *http2.SettingsFrame, raw []byte) {
	for i := range f.NumSettings() {
		switch setting := f.Setting(i); setting.ID {
		case http2.SettingHeaderTableSize:
			s.own.tableSize = setting.Val
		case http2.SettingInitialWindowSize:
			s.refused.streamWindow = int(setting.Val)
		}
	}
	capSettings(f, raw, false)
	s.pipe.pass(raw)
}

// credit passes on the client's credit for the connection, less what the relay's
// own answers have used.
func (s *requestSide) credit(f *http2.WindowUpdateFrame, raw []byte) {
	increment := int64(f.Increment)
	s.window += increment
	s.sendBodiesLocked()
	repaid := min(s.debt, increment)
	s.debt -= repaid
	if repaid < increment {
		binary.BigEndian.PutUint32(raw[frameHeaderLen:], uint32(increment-repaid))
		s.pipe.pass(raw)
	}
	s.changed.Broadcast()
}

func (s *requestSide) streamFrame(h http2.FrameHeader, raw []byte) error {
	state, open := s.streams.open[h.StreamID]
	if !open && s.withheld(h.StreamID) {
		s.refusedFrameLocked(h)
		return nil
	}
	s.pipe.pass(raw)
	switch {
	case h.Type == http2.FrameData && h.Flags.Has(http2.FlagDataEndStream):
		s.streams.advance(h.StreamID, requestEnded)
	case h.Type == http2.FrameRSTStream && open:
		s.streams.close(h.StreamID)
		if state&responseBegun == 0 && !s.guard.AllowReset() {
			s.guard.CountLimit(LimitResets)
			return violation{http2.ErrCodeEnhanceYourCalm, "too many streams were reset before their answer"}
		}
	}
	return nil
}

// withheld reports whether the server may never have seen a stream that is not open. A frame
// for such a stream would make the server end the connection, so it is dropped. A stream
// that has closed normally counts too, because dropping its frames does no harm.
func (s *requestSide) withheld(id uint32) bool {
	return s.diverged && isClients(id) && id <= s.streams.last
}

func (s *requestSide) headers(h http2.FrameHeader, raw []byte) error {
	defer s.head.reset()
	if err := s.head.read(&s.pipe, h, raw); err != nil {
		return err
	}
	forward, err := s.admit(h.StreamID)
	if err != nil {
		return err
	}
	if !forward {
		s.diverged = true
		s.mu.Lock()
		backlog := s.own.pending()
		s.mu.Unlock()
		if backlog < maxBacklog {
			return nil
		}
		return s.flush()
	}
	s.head.forward(&s.pipe, s.diverged)
	// Small input can make large output, and a large head is only paid for until reset.
	if s.pipe.edited != nil && len(s.pipe.out) >= maxFrameSize {
		return s.flush()
	}
	return nil
}

// admit decides whether the header block just read goes to the server.
func (s *requestSide) admit(id uint32) (bool, error) {
	if !isClients(id) {
		return false, violation{http2.ErrCodeProtocol, "a client's stream must have an odd id"}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if id <= s.streams.last {
		return s.admitTrailers(id)
	}
	if id > s.streams.limit || s.ending || !s.streams.makeRoom(s.guard) {
		s.streams.last = id
		s.own.reset(id, http2.ErrCodeRefusedStream) // safe to retry, so not charged
		return false, nil
	}

	// The stream counts as open meanwhile, so that a drain waits for it.
	s.streams.last = id
	s.streams.open[id] = 0
	s.mu.Unlock()
	place, refusal := s.guard.Charge(s.head.request, s.head.view()) // may wait for the shared store
	s.mu.Lock()

	if refusal != nil {
		delete(s.streams.open, id)
		return false, s.refuseLocked(id, &s.head, refusal)
	}
	s.streams.hold(id, place)
	if s.head.endStream {
		s.streams.advance(id, requestEnded)
	}
	s.beginDrainLocked()
	return true, nil
}

func (s *requestSide) admitTrailers(id uint32) (bool, error) {
	state, open := s.streams.open[id]
	if s.head.hasPseudo {
		// A lenient server might take this for a request, which was not charged.
		if state&requestEnded != 0 || !open && id == s.streams.last {
			return false, violation{http2.ErrCodeStreamClosed, "a request on a closed stream"}
		}
		return false, violation{http2.ErrCodeProtocol, "a request on a stream id that is not new"}
	}
	if !open && s.withheld(id) {
		s.uploadEndedLocked(id)
		return false, nil
	}
	if s.head.endStream {
		s.streams.advance(id, requestEnded)
	}
	return true, nil
}
