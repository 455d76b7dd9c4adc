package http2

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"sync"

	"golang.org/x/net/http2"

	"egress-guard/userspace/linux/turns"
)

const (
	frameHeaderLen = 9
	idleBufferSize = 2 << 10
	batchSize      = 64 << 10

	// framesPerPause bounds how long a flood of small frames keeps its core from other connections.
	framesPerPause = 512
)

var batches = sync.Pool{New: func() any { return new([batchSize]byte) }}

// A pipe is the buffers of one direction. It reads as many frames as have
// arrived, hands them out one by one, and collects what is to be sent on.
//
// Between batches it keeps one small buffer. The large one is charged to the
// function for as long as it is in use.
type pipe struct {
	src   io.Reader
	guard Guard
	// flush sends out. The pipe calls it before each read, which may block.
	flush func() error

	framer *http2.Framer // reads from frame
	frame  bytes.Reader
	frames int // handed out since the last read that brought little

	small [idleBufferSize]byte
	large *[batchSize]byte
	in    []byte // read and not handed out; in small or large
	full  bool   // the last read filled its buffer, so more is likely waiting

	// out is what flush is to send. While frames pass unchanged it is a slice of
	// the input. After the first change it is a copy, in edited.
	out    []byte
	edited *[batchSize]byte
}

func (p *pipe) init(src io.Reader, guard Guard, flush func() error) {
	p.src, p.guard, p.flush = src, guard, flush
	p.framer = http2.NewFramer(nil, &p.frame)
	p.framer.SetMaxReadFrameSize(maxFrameSize)
}

// peek returns the next n bytes, which stay valid until the next peek.
func (p *pipe) peek(n int) ([]byte, error) {
	for len(p.in) < n {
		if err := p.flush(); err != nil {
			return nil, err
		}
		buf, err := p.makeRoom(n)
		if err != nil {
			return nil, err
		}
		got, err := p.src.Read(buf[len(p.in):])
		p.in = buf[:len(p.in)+got]
		p.full = len(p.in) == len(buf)
		if !p.full && got < len(p.small) {
			p.frames = 0
		}
		if got == 0 && err != nil {
			return nil, err
		}
	}
	return p.in[:n], nil
}

// makeRoom moves the unread input to the start of a buffer that can hold n bytes.
func (p *pipe) makeRoom(n int) ([]byte, error) {
	// With nothing left over the peer may well fall silent, so go back to small.
	wantLarge := n > len(p.small) || p.full && len(p.in) > 0
	if wantLarge && p.large == nil {
		if p.guard.Reserve(batchSize) {
			p.large = batches.Get().(*[batchSize]byte)
		} else if n > len(p.small) {
			return nil, errNoMemory
		}
	}
	buf := p.small[:]
	if wantLarge && p.large != nil {
		buf = p.large[:]
	}
	p.in = buf[:copy(buf, p.in)]
	if !wantLarge {
		p.releaseLarge()
	}
	return buf, nil
}

func (p *pipe) releaseLarge() {
	if p.large != nil {
		batches.Put(p.large)
		p.large = nil
		p.guard.Release(batchSize)
	}
}

// next returns the next frame, header included. Its bytes may be edited in
// place, and stay valid until next is called again.
func (p *pipe) next() (http2.FrameHeader, []byte, error) {
	p.frames++
	if p.frames%framesPerPause == 0 {
		turns.Pause()
	}
	raw, err := p.peek(frameHeaderLen)
	if err != nil {
		return http2.FrameHeader{}, nil, err
	}
	p.frame.Reset(raw)
	h, err := p.framer.ReadFrameHeader()
	if err != nil {
		return h, nil, err
	}
	if raw, err = p.peek(frameHeaderLen + int(h.Length)); err != nil {
		return h, nil, err
	}
	p.in = p.in[len(raw):]
	return h, raw, nil
}

// parse checks and parses a frame that next returned.
func (p *pipe) parse(h http2.FrameHeader, raw []byte) (http2.Frame, error) {
	p.frame.Reset(raw[frameHeaderLen:])
	f, err := p.framer.ReadFrameForHeader(h)
	if errors.Is(err, io.ErrUnexpectedEOF) { // the frame is all there, so it is too short
		err = http2.ConnectionError(http2.ErrCodeFrameSize)
	}
	return f, err
}

// pass sends on bytes of the input. It copies only if they do not directly
// follow those passed before.
func (p *pipe) pass(raw []byte) {
	switch n := len(p.out); {
	case n == 0:
		p.out = raw
	case p.edited == nil && n < cap(p.out) && &p.out[:n+1][n] == &raw[0]:
		p.out = p.out[:n+len(raw)]
	default:
		_, _ = p.Write(raw)
	}
}

// Write sends on a copy of b. It never fails.
func (p *pipe) Write(b []byte) (int, error) {
	if p.edited == nil {
		p.edited = batches.Get().(*[batchSize]byte)
		p.out = append(p.edited[:0], p.out...)
	}
	p.out = append(p.out, b...)
	return len(b), nil
}

// send writes out to dst.
func (p *pipe) send(dst io.Writer) error {
	out, edited := p.out, p.edited
	p.out, p.edited = nil, nil
	if edited != nil {
		defer batches.Put(edited)
		if !p.guard.Reserve(batchSize) { // dst may never read
			return errNoMemory
		}
		defer p.guard.Release(batchSize)
	}
	if len(out) == 0 {
		return nil
	}
	_, err := dst.Write(out)
	return err
}

// capSettings lowers, in a SETTINGS frame, the values that decide how much the
// relay must hold. Values that are illegal stay, for the peer to reject.
func capSettings(f *http2.SettingsFrame, raw []byte, capTable bool) {
	const settingLen, idLen, largestFrame = 6, 2, 1<<24 - 1
	for i := range f.NumSettings() {
		value := raw[frameHeaderLen+i*settingLen+idLen:]
		switch s := f.Setting(i); {
		case s.ID == http2.SettingMaxFrameSize && s.Val <= largestFrame:
			binary.BigEndian.PutUint32(value, min(s.Val, maxFrameSize))
		case s.ID == http2.SettingHeaderTableSize && capTable:
			binary.BigEndian.PutUint32(value, min(s.Val, maxTableSize))
		}
	}
}
