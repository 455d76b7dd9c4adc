package stream

import (
	"crypto/tls"
	"errors"
	"net"
)

// maxDoubled is the size up to which the space for held bytes doubles.
const maxDoubled = 64 << 10

// ErrNoRoom says that bytes were lost, because the allowance had no room to hold them.
var ErrNoRoom = errors.New("the function holds too many unfinished requests")

// A Leg is the byte stream to one end: a socket, or TLS over another leg. It
// keeps what one protocol's code has read and left for the next.
type Leg struct {
	net.Conn
	sock   *socket
	layers int // of TLS between Conn and sock

	held     []byte // read, and not yet consumed
	reserved int    // for held, from the allowance
	eof      bool   // a pump has read to the end
	heard    bool   // a pump has read some byte
	ahead    int    // how many of the next bytes to be written were sent already
}

// Over returns the leg inside a TLS connection that was made directly over l.
func (l *Leg) Over(inner *tls.Conn) *Leg {
	l.sock.layers.Add(1)
	return &Leg{Conn: inner, sock: l.sock, layers: l.layers + 1}
}

// Layers returns how many layers of TLS lie between l and its socket.
func (l *Leg) Layers() int { return l.layers }

// EOF reports whether a pump has read to the end of the stream.
func (l *Leg) EOF() bool { return l.eof }

// Heard reports whether a pump has read any byte.
func (l *Leg) Heard() bool { return l.heard }

// Failed reports whether the socket was closed here, was reset, or timed out.
func (l *Leg) Failed() bool { return l.sock.failed() }

// Wake has the socket's pump, if it has one, call its consumer again. Any
// goroutine may call it.
func (l *Leg) Wake() { l.sock.wake() }

// Reset closes the socket with a reset.
func (l *Leg) Reset() { l.sock.reset() }

// Read returns what is held before it reads more.
func (l *Leg) Read(p []byte) (int, error) {
	if len(l.held) > 0 {
		n := copy(p, l.held)
		l.consume(n)
		return n, nil
	}
	n, err := l.Conn.Read(p)
	if err != nil || l.layers == 0 {
		return n, err
	}
	more, err := l.readBuffered(p[n:])
	return n + more, err
}

// readBuffered reads the TLS records that came with the last one, and makes no system call.
// crypto/tls returns one record at a time, and the caller would pass each on with a write of
// its own.
func (l *Leg) readBuffered(p []byte) (n int, err error) {
	polling, dry := l.sock.polling, l.sock.dry
	l.sock.polling, l.sock.dry = true, true
	for err == nil && n < len(p) {
		var more int
		more, err = l.Conn.Read(p[n:])
		n += more
	}
	l.sock.polling, l.sock.dry = polling, dry
	if errors.Is(err, errWouldBlock) {
		err = nil
	}
	return n, err
}

// exhausted reports, after a pump's read, that another would find nothing. crypto/tls returns
// one record at a time, and does not tell whether it keeps more.
func (l *Leg) exhausted() bool {
	return l.sock.dry && (l.layers == 0 || l.layers == 1 && l.sock.oneRecord)
}

// Held returns the bytes that have been read and not yet consumed.
func (l *Leg) Held() []byte { return l.held }

// Fill reads once, and adds what comes to the held bytes. No pump may be running.
func (l *Leg) Fill() error {
	buf := buffers.Get().(*[bufferSize]byte)
	defer buffers.Put(buf)
	n, err := l.Conn.Read(buf[:])
	if err := l.hold(buf[:n]); err != nil {
		return err
	}
	return err
}

// WriteAhead sends bytes that will be given to Write later, which then leaves
// them out. Each call must begin with the bytes of the call before.
func (l *Leg) WriteAhead(p []byte) error {
	_, err := l.Write(p)
	l.ahead = len(p)
	return err
}

// Ahead reports whether WriteAhead has sent bytes that Write has not been given yet.
func (l *Leg) Ahead() bool { return l.ahead > 0 }

// Write writes all of p, except what WriteAhead has sent.
func (l *Leg) Write(p []byte) (int, error) {
	if l.ahead == 0 {
		return l.Conn.Write(p)
	}
	skip := min(l.ahead, len(p))
	l.ahead -= skip
	n, err := l.Conn.Write(p[skip:])
	return skip + n, err
}

// CloseWrite tells the far end that no more will come.
func (l *Leg) CloseWrite() error {
	inner, ok := l.Conn.(*tls.Conn)
	if !ok {
		return l.sock.CloseWrite()
	}
	// crypto/tls gives up on close_notify after 5 s, and a slow reader may take longer.
	_ = l.sock.awaitRoom()
	err := inner.CloseWrite()
	if outer, ok := inner.NetConn().(*Leg); ok {
		return errors.Join(err, outer.CloseWrite())
	}
	return errors.Join(err, l.sock.CloseWrite())
}

// hold adds a copy of data to what is held. The space doubles, so a head that
// trickles in is copied a bounded number of times.
func (l *Leg) hold(data []byte) error {
	if need := len(l.held) + len(data); need > cap(l.held) {
		pair := l.sock.pair
		size := max(need, l.reserved, min(2*len(l.held), maxDoubled))
		if !pair.allowance.Reserve(size - l.reserved) {
			return ErrNoRoom
		}
		pair.held.Add(int64(size - l.reserved))
		l.held, l.reserved = append(make([]byte, 0, size), l.held...), size
	}
	l.held = append(l.held, data...)
	return nil
}

func (l *Leg) consume(n int) {
	l.held = l.held[n:]
	if len(l.held) == 0 {
		l.Forget()
	}
}

// Forget drops what is held.
func (l *Leg) Forget() {
	if l.reserved > 0 {
		l.sock.pair.held.Add(-int64(l.reserved))
		l.sock.pair.allowance.Release(l.reserved)
	}
	l.held, l.reserved = nil, 0
}
