package http2

import (
	"encoding/binary"
	"errors"
	"io"
	"os"
	"time"

	"golang.org/x/net/http2"
)

// responseSide is the direction from the server to the client.
type responseSide struct {
	*Relay
	pipe pipe
	// exclusive is set while no frame of the relay's may come next, and locked
	// while this side holds writeMu.
	exclusive, locked bool
	// endsWithBlock is the stream that the unfinished header block will end.
	endsWithBlock uint32
	interims      interims
}

func (r *Relay) relayResponses() error {
	s := &responseSide{Relay: r, exclusive: true, locked: true}
	s.pipe.init(r.server, r.guard, s.flush)
	// The client judges the order. The framer's check does not know that
	// CONTINUATION may follow PUSH_PROMISE.
	s.pipe.framer.AllowIllegalReads = true
	defer s.pipe.releaseLarge()

	err := s.relay()
	if v, ok := errors.AsType[violation](err); ok {
		r.fail(v)
		err = nil
	}
	r.mu.Lock()
	ending := r.ending
	r.streams.abandon()
	r.mu.Unlock()
	if errors.Is(err, io.EOF) || ending && errors.Is(err, os.ErrDeadlineExceeded) {
		err = nil
	}
	if err != nil {
		r.abort() // first, as it may take this to get writeMu
	}
	s.lock()
	defer r.writeMu.Unlock()
	if err == nil {
		err = s.finish(ending)
	}
	r.mu.Lock()
	r.finished = true
	r.streams.lowerLimit(r.streams.last)
	r.mu.Unlock()
	return err
}

// finish ends the direction in good order.
func (s *responseSide) finish(ending bool) error {
	if err := errors.Join(s.pipe.send(s.client), s.writeOwn()); err != nil {
		s.abort()
		return err
	}
	// If this fails the client has gone, which the request side reports.
	_ = s.client.CloseWrite()
	if ending {
		_ = s.client.SetReadDeadline(lingerDeadline())
		_ = s.server.SetWriteDeadline(lingerDeadline())
	}
	return nil
}

func lingerDeadline() time.Time { return time.Now().Add(linger) }

func (s *responseSide) lock() {
	if !s.locked {
		s.writeMu.Lock()
		s.locked = true
	}
}

func (s *responseSide) flush() error {
	s.lock()
	if err := s.pipe.send(s.client); err != nil || s.exclusive {
		return err
	}
	s.locked = false
	s.writeMu.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.endIfDrainedLocked()
	return nil
}

func (s *responseSide) relay() error {
	first, err := s.pipe.peek(frameHeaderLen)
	if err != nil {
		return err
	}
	if http2.FrameType(first[3]) != http2.FrameSettings {
		// Most likely an HTTP/1 server's complaint, which the client should see.
		s.pipe.pass(s.pipe.in)
		if err := s.flush(); err != nil {
			return err
		}
		_, err := io.Copy(s.client, s.server)
		return err
	}
	for {
		h, raw, err := s.pipe.next()
		if err != nil {
			return err
		}
		if h.Type == http2.FrameData {
			err = s.data(h)
		} else {
			err = s.control(h, raw)
		}
		if err != nil {
			return err
		}
		s.pipe.pass(raw)
	}
}

// data accounts for a DATA frame. If the relay's own answers have taken the room
// that the server counted on, it waits for the client's next credit.
func (s *responseSide) data(h http2.FrameHeader) error {
	size := int64(h.Length)
	mustWait := func() bool { return size > s.window && size <= s.window+s.debt && !s.ending && !s.clientGone }
	s.mu.Lock()
	defer s.mu.Unlock()
	if mustWait() {
		s.mu.Unlock()
		err := s.flush()
		s.mu.Lock()
		if err != nil {
			return err
		}
		for mustWait() {
			s.changed.Wait()
		}
	}
	s.window -= size
	s.streams.returnPlace(h.StreamID) // if its head may have been an interim one
	if h.Flags.Has(http2.FlagDataEndStream) {
		s.streams.advance(h.StreamID, responseEnded)
	}
	return nil
}

func (s *responseSide) control(h http2.FrameHeader, raw []byte) (err error) {
	var f http2.Frame
	if h.Type == http2.FrameSettings || h.Type == http2.FrameGoAway || h.Type == http2.FramePushPromise {
		if f, err = s.pipe.parse(h, raw); err != nil {
			return err
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	switch f := f.(type) {
	case *http2.SettingsFrame:
		capSettings(f, raw, true)
		s.exclusive = false // the preface is through
	case *http2.GoAwayFrame:
		// The id must not rise above that of a GOAWAY of ours.
		s.streams.lowerLimit(f.LastStreamID)
		binary.BigEndian.PutUint32(raw[frameHeaderLen:], s.streams.limit)
	case *http2.PushPromiseFrame:
		if !s.streams.makeRoom(s.guard) {
			return errNoMemory
		}
		if !isClients(f.PromiseID) {
			s.streams.open[f.PromiseID] = requestEnded | responseBegun
		}
	}

	switch h.Type {
	case http2.FrameRSTStream:
		s.streams.close(h.StreamID)
	case http2.FrameHeaders:
		if h.Flags.Has(http2.FlagHeadersEndStream) {
			s.endsWithBlock = h.StreamID
		}
		if !s.interims.mayBeInterim(h.Flags, raw[frameHeaderLen:]) {
			s.streams.returnPlace(h.StreamID)
		}
		s.streams.advance(h.StreamID, responseBegun)
		fallthrough
	case http2.FramePushPromise, http2.FrameContinuation:
		s.exclusive = !h.Flags.Has(http2.FlagHeadersEndHeaders) // the same bit in all three
		if !s.exclusive && s.endsWithBlock != 0 {
			s.streams.advance(s.endsWithBlock, responseEnded)
			s.endsWithBlock = 0
		}
	}
	return nil
}
