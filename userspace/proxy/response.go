package proxy

import (
	"bytes"

	"egress-guard/userspace/proxy/stream"
	"egress-guard/userspace/wire/http1"
)

// respond is the consumer of the upstream's bytes. It passes all of them on,
// and follows the framing only to know whose turn it is.
func (s *session) respond(data []byte) (int, error) {
	if s.Stopped() {
		return 0, stream.ErrStop
	}
	if len(data) == 0 {
		return 0, nil
	}
	asked, ok := s.queue.oldest()
	if !ok {
		return s.unasked(data)
	}
	n, last := len(data), false
	if !s.response.Started() && s.conn.proxy.isDraining() && !s.unsure.Load() {
		n, last = s.nextHead(data, asked)
		if n == 0 {
			return 0, nil
		}
	}

	n, progress := s.follow(data[:n], asked)
	var err error
	if last {
		err = s.sendClosing(data[:n])
	} else {
		_, err = s.Client.Write(data[:n])
	}
	switch {
	case err != nil:
		return n, err
	case progress == http1.Switched:
		s.switched = true
		return n, stream.ErrStop
	case progress == http1.Ended:
		s.pop(asked)
	}
	return n, nil
}

// follow returns how much of data belongs to the oldest open response. It must
// come before those bytes are written, since the client may act on them at once.
func (s *session) follow(data []byte, asked http1.Asked) (int, http1.Progress) {
	inBody := !s.response.Body.Done()
	n, progress, err := s.response.Scan(data, asked)
	if !inBody && (progress != http1.More || !s.response.Body.Done()) {
		s.queue.headCame()
	}
	switch {
	case err != nil, progress == http1.Switched && !asked.MaySwitch():
		s.loseTrack()
		return len(data), http1.More
	case progress == http1.Ended && s.unsure.Load():
		s.lost = s.lost || s.queue.pipelined()
		s.unsure.Store(s.lost)
	case !inBody && !s.response.Body.Done():
		s.beginBody(asked)
	}
	return n, progress
}

// loseTrack gives up on the open responses. The client may still make sense of
// them, and its requests are charged as before.
func (s *session) loseTrack() {
	s.unsure.Store(true)
	s.lost = s.lost || s.queue.pipelined()
	for asked, ok := s.queue.oldest(); ok; asked, ok = s.queue.oldest() {
		s.queue.headCame()
		s.pop(asked)
	}
}

// beginBody lets go the client's bytes that need not wait for the body's end.
func (s *session) beginBody(asked http1.Asked) {
	if asked.MaySwitch() {
		s.queue.decline()
		s.Client.Wake()
	}
	if s.response.Body.Endless() {
		s.endless.Store(true)
		s.Client.Wake()
	}
}

func (s *session) pop(asked http1.Asked) {
	if s.queue.pop(asked) {
		s.Client.Wake()
	}
}

// unasked passes on bytes that answer no request: a greeting, a 408, another
// protocol, or more of a response whose end is not known.
func (s *session) unasked(data []byte) (int, error) {
	established := s.established.Load()
	if established && len(bytes.Trim(data, "\r\n")) == 0 {
		return s.Client.Write(data) // some servers put an empty line after a body
	}
	s.greeted.Store(true)
	var news bool
	switch {
	case established:
		news = !s.unsure.Swap(true)
	case !s.relayed:
		// An HTTP/2 server may speak first, but its client never waits for that. The
		// code for HTTP/2 must get these frames.
		if (s.conn.upgraded || isSettingsFrame(data)) && !s.Ended() {
			return 0, stream.ErrPause
		}
		s.relayed, news = true, true
	}
	if news && !bytes.HasPrefix(data, []byte("HTTP/")) {
		s.conn.countOpaque()
	}
	return s.Client.Write(data)
}

// isSettingsFrame looks for a short frame of type 4 with no flags on stream 0.
func isSettingsFrame(data []byte) bool {
	return len(data) >= 9 && data[0] == 0 && string(data[3:9]) == "\x04\x00\x00\x00\x00\x00"
}
