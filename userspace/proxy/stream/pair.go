// Package stream moves bytes between the two sockets of a relayed connection.
// It knows no protocol but TCP, and that TLS may lie over it.
//
// A [Pair] owns the sockets. A [Leg] is the byte stream to one end, and
// [Leg.Pump] feeds what comes from there to a [Consumer], which looks at the
// bytes where they were read and writes them on. A [Duplex] runs one pump for
// each direction, and passes half-closes and resets on.
//
// Busy pumps that are ready together take their turns in rounds, and a message then
// costs one read and one write. It costs no allocation, and long runs that the
// consumer need not see are spliced. An idle connection holds no buffer.
// Whatever a slow or stalled one holds is taken from an [Allowance]. The price
// is that a consumer runs while its socket is locked: it never closes a socket,
// and it waits by returning [ErrPause] until [Leg.Wake] is called.
package stream

import (
	"net"
	"sync/atomic"
	"time"

	"egress-guard/userspace/linux/turns"
)

// An Allowance bounds the memory that a group of connections may hold.
type Allowance interface {
	// Reserve takes bytes. It reports false, and takes nothing, if they are not there.
	Reserve(bytes int) bool
	Release(bytes int)
	// Occupied is told of a change in the memory that is in use without being reserved.
	Occupied(bytes int)
}

// A Pair is the two sockets of one connection. It must not be copied after Init.
type Pair struct {
	// Client and Upstream are the legs that lie directly on the sockets.
	Client, Upstream Leg

	client, upstream socket
	allowance        Allowance
	held             atomic.Int64 // what the legs hold of the allowance
	gauge            gauge
	line             *turns.Line // not nil during InTurns
	turn             turns.Turn
	maxLoan          time.Duration
}

// Init gives p its sockets. The caller must call [Pair.Close] in the end.
func (p *Pair) Init(client, upstream *net.TCPConn, allowance Allowance) {
	p.allowance, p.maxLoan = allowance, maxLoan
	p.client.init(p, client, &p.upstream)
	p.upstream.init(p, upstream, &p.client)
	p.Client = Leg{Conn: &p.client, sock: &p.client}
	p.Upstream = Leg{Conn: &p.upstream, sock: &p.upstream}
}

// SetDeadline sets the deadlines of both sockets. A pump clears the one for reading.
func (p *Pair) SetDeadline(t time.Time) {
	// These fail only on a closed socket, as its next read or write will.
	_ = p.client.SetDeadline(t)
	_ = p.upstream.SetDeadline(t)
}

// InTurns runs costly work that reads and writes the legs, such as a handshake. It
// has a turn at the CPU except while it does that. No pump may be running.
func (p *Pair) InTurns(line *turns.Line, work func()) {
	p.line, p.turn = line, line.Take()
	work()
	p.turn.End()
	p.line = nil
}

func (p *Pair) takeTurn() { p.turn = p.line.Take() }

// Abort resets both sockets. Closing a socket waits for its pump, so a
// consumer must not call this: it returns an error instead.
func (p *Pair) Abort() {
	// Either pump may be blocked writing to the other's socket.
	_ = p.client.SetWriteDeadline(longAgo)
	_ = p.upstream.SetWriteDeadline(longAgo)
	p.client.reset()
	p.upstream.reset()
}

// PassReset aborts the connection after one end has failed, once the other has
// been sent what came before.
func (p *Pair) PassReset() {
	deadline := time.Now().Add(StallTime)
	p.client.flush(deadline)
	p.upstream.flush(deadline)
	p.Abort()
}

// Close closes both sockets, with a reset if a write has failed, and gives back
// what the legs hold. If flush is set, or much was written to the client, it first
// waits until the kernel has sent it all: a closed socket's queue cannot be measured.
func (p *Pair) Close(flush bool) {
	switch {
	case p.client.broken.Load() || p.upstream.broken.Load():
		p.PassReset()
	case flush || p.client.carriedMuch.Load():
		p.client.flush(time.Time{})
	}
	_ = p.client.Close()
	_ = p.upstream.Close()
	p.closeGauge()
	if n := p.held.Swap(0); n > 0 {
		p.allowance.Release(int(n))
	}
}
