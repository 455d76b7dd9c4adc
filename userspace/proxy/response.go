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
	n, progress, err := s.response.Scan(data, asked)
	if err != nil || progress == http1.Switched && !asked.MaySwitch() {
		// The client may make sense of it. Its requests are charged as before.
		s.unframed.Store(true)
		for ; ok; asked, ok = s.queue.oldest() {
			s.pop(asked)
		}
		return s.Client.Write(data)
	}
	if n, err := s.Client.Write(data[:n]); err != nil {
		return n, err
	}
	switch progress {
	case http1.Ended:
		if s.unframed.Load() {
			s.unframed.Store(false)
		}
		s.pop(asked)
	case http1.Switched:
		s.switched = true
		return n, stream.ErrStop
	case http1.More:
	}
	return n, nil
}

func (s *session) pop(asked http1.Asked) {
	if s.queue.pop(asked) {
		s.Client.Wake()
	}
}

// unasked passes on bytes that answer no request: a greeting, or a 408.
func (s *session) unasked(data []byte) (int, error) {
	s.greeted.Store(true)
	if !s.established.Load() && !s.relayed {
		// An HTTP/2 server may speak first, but its client never waits for that. The
		// code for HTTP/2 must get these frames.
		if (s.conn.upgraded || isSettingsFrame(data)) && !s.Ended() {
			return 0, stream.ErrPause
		}
		s.relayed = true
		if !bytes.HasPrefix(data, []byte("HTTP/")) {
			s.conn.countOpaque()
		}
	}
	return s.Client.Write(data)
}

// isSettingsFrame looks for a short frame of type 4 with no flags on stream 0.
func isSettingsFrame(data []byte) bool {
	return len(data) >= 9 && data[0] == 0 && string(data[3:9]) == "\x04\x00\x00\x00\x00\x00"
}
