package proxy

import (
	"crypto/tls"
	"errors"
	"net"

	"egress-guard/userspace/wire/http1"
)

var errNoRoom = errors.New("the function holds too many unfinished requests")

// leg is the byte stream to one end: a socket, or TLS over another leg. It
// keeps what one protocol's code has read and left for the next.
type leg struct {
	net.Conn
	sock   *socket
	layers int // of TLS between Conn and sock

	held     []byte // read, and not yet consumed
	reserved int    // for held, from the function's allowance
	eof      bool   // a pump has read to the end
	heard    bool   // a pump has read some byte
	ahead    int    // how many of the next bytes to be written were sent already
}

// over returns the leg inside a TLS connection that was made directly over l.
func (l *leg) over(inner *tls.Conn) *leg {
	return &leg{Conn: inner, sock: l.sock, layers: l.layers + 1}
}

func (l *leg) scheme() string {
	if l.layers > 0 {
		return "https"
	}
	return "http"
}

func (l *leg) Read(p []byte) (int, error) {
	if len(l.held) == 0 {
		return l.Conn.Read(p)
	}
	n := copy(p, l.held)
	l.consume(n)
	return n, nil
}

func (l *leg) Write(p []byte) (int, error) {
	if l.ahead == 0 {
		return l.Conn.Write(p)
	}
	skip := min(l.ahead, len(p))
	l.ahead -= skip
	n, err := l.Conn.Write(p[skip:])
	return skip + n, err
}

// CloseWrite tells the far end that no more will come.
func (l *leg) CloseWrite() error {
	inner, ok := l.Conn.(*tls.Conn)
	if !ok {
		return l.sock.CloseWrite()
	}
	// crypto/tls gives up on close_notify after 5 s, and a slow reader may take longer.
	_ = l.sock.awaitRoom()
	err := inner.CloseWrite()
	if outer, ok := inner.NetConn().(*leg); ok {
		return errors.Join(err, outer.CloseWrite())
	}
	return errors.Join(err, l.sock.CloseWrite())
}

// hold adds a copy of data to what is held. The space doubles, so a head that
// trickles in is copied a bounded number of times.
func (l *leg) hold(data []byte) error {
	if need := len(l.held) + len(data); need > cap(l.held) {
		c := l.sock.conn
		size := max(need, l.reserved, min(2*len(l.held), http1.MaxHead))
		if !c.caller.Reserve(size - l.reserved) {
			c.caller.CountLimit(limitBuffered)
			return errNoRoom
		}
		c.held.Add(int64(size - l.reserved))
		l.held, l.reserved = append(make([]byte, 0, size), l.held...), size
	}
	l.held = append(l.held, data...)
	return nil
}

func (l *leg) consume(n int) {
	if l.held = l.held[n:]; len(l.held) == 0 {
		l.forget()
	}
}

// forget drops what is held.
func (l *leg) forget() {
	if l.reserved > 0 {
		l.sock.conn.held.Add(-int64(l.reserved))
		l.sock.conn.caller.Release(l.reserved)
	}
	l.held, l.reserved = nil, 0
}
