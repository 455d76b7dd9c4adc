package stream

import (
	"errors"
	"io"
	"os"
	"runtime"
	"sync"

	"egress-guard/userspace/linux/turns"
)

const (
	bufferSize = 32 << 10

	// readsPerTurn bounds how long a pump keeps its core from other
	// connections, and its socket locked against Close.
	readsPerTurn = 16
	// messagesPerPause does the same for reads that hold many small messages.
	messagesPerPause = 16
)

var buffers = sync.Pool{New: func() any { return new([bufferSize]byte) }}

// What a [Consumer] may tell its pump.
var (
	ErrPause = errors.New("read no more until woken")
	ErrStop  = errors.New("the leg is handed on")
)

var errFailed = errors.New("the socket has failed")

// A Consumer is one direction of a protocol. It deals with the first n bytes of
// data, and is called again with the rest until n is 0. What is left then is
// offered again with the next bytes. It is also called, with or without data,
// when the leg is woken and at the end of the stream.
type Consumer func(data []byte) (n int, err error)

// A Payload is the part of a stream that its consumer need not see.
type Payload interface {
	Opaque() int64 // how many of the next bytes that is
	Skip(n int64)
}

// pump moves the bytes of one leg into a consumer.
type pump struct {
	src      *Leg
	consumer Consumer
	dst      *Leg
	payload  Payload

	bulk     bool // the last read filled the buffer
	messages int  // consumed since the socket was last dry
	err      error
}

// Pump feeds c until the stream ends (io.EOF), fails, or c returns an error. If
// c writes to dst, long runs of the payload may go there directly.
func (l *Leg) Pump(c Consumer, dst *Leg, payload Payload) error {
	p := &pump{src: l, consumer: c, dst: dst, payload: payload}
	sock, turn := l.sock, p.ownTurn
	sock.reads = 0
	defer sock.setPumping(false)
	for {
		// In this order, a wake is either seen by the consumer or ends the wait.
		sock.setPumping(true)
		err := p.offer(nil)
		switch {
		case err == nil && l.eof:
			return io.EOF
		case err == nil:
			p.err = nil
			err = sock.raw.Read(turn)
			if p.err != nil && !errors.Is(p.err, ErrPause) {
				return p.err
			}
		case errors.Is(err, ErrPause):
			sock.pair.measureSoon()
			if err = sock.raw.Read(func(uintptr) bool { return sock.failed() }); err == nil {
				return errFailed
			}
		default:
			return err
		}
		if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) { // a wake is a deadline
			return err
		}
	}
}

// ownTurn runs each time the socket may be readable. It is a syscall.RawConn
// callback that does all the work, because between two calls of RawConn.Read
// the poller forgets readiness, which would cost another read.
func (p *pump) ownTurn(fd uintptr) (done bool) {
	if done = p.turn(fd); done || p.dst == nil || p.bulk || p.src.sock.reads < readsBeforeLending {
		return done
	}
	p.lend()
	return true
}

// turn moves what there is to read. It returns false if the pump must then wait for more.
//
//nolint:errorlint // these errors are never wrapped, and this is the hot path
func (p *pump) turn(fd uintptr) (done bool) {
	sock := p.src.sock
	sock.fd, sock.polling, sock.dry = fd, true, false
	defer func() { sock.polling = false }()
	for range readsPerTurn {
		switch err := p.move(); err {
		case nil:
			if p.src.exhausted() {
				p.messages = 0
				return false
			}
		case errWouldBlock:
			p.messages = 0
			return false
		case io.EOF:
			p.src.eof = true
			return true
		default:
			p.err = err
			return true
		}
	}
	runtime.Gosched()
	return true
}

// move moves the next bytes, by splice if there are many.
func (p *pump) move() error {
	if p.bulk && p.dst != nil {
		// Waiting for a slow reader here, and not in the write, holds no buffer.
		if err := p.dst.sock.awaitRoom(); err != nil {
			return err
		}
		// The last byte is left for the consumer, so that it sees the end.
		if run := p.payload.Opaque() - 1; run >= bufferSize && p.src.layers == 0 && len(p.src.held) == 0 {
			n, err := splice(p.dst.sock, p.src.sock, run)
			if n > 0 || err != nil {
				p.payload.Skip(n)
				p.bulk = n >= bufferSize/2
				return err
			}
		}
	}

	buf := buffers.Get().(*[bufferSize]byte)
	defer buffers.Put(buf)
	n, err := p.src.Conn.Read(buf[:])
	if n > 0 {
		p.src.heard, p.bulk = true, n == bufferSize
		if err := p.offer(buf[:n]); err != nil {
			return err
		}
	}
	return err
}

// offer gives the consumer what is held and then fresh, and holds what it leaves.
func (p *pump) offer(fresh []byte) error {
	l, data := p.src, fresh
	wasHeld := len(l.held) > 0
	if wasHeld {
		if err := l.hold(fresh); err != nil {
			return err
		}
		data = l.held
	}
	var err error
	rest := data
	for n := 1; n > 0 && err == nil; {
		n, err = p.consumer(rest)
		rest = rest[n:]
		p.messages += min(n, 1)
		if p.messages == messagesPerPause {
			p.messages = 0
			turns.Pause()
		}
	}
	if wasHeld {
		l.consume(len(data) - len(rest))
	} else if len(rest) > 0 && (err == nil || errors.Is(err, ErrPause) || errors.Is(err, ErrStop)) {
		if err := l.hold(rest); err != nil {
			return err
		}
	}
	return err
}
