package proxy

import (
	"net"
	"net/netip"
	"sync/atomic"
	"time"

	"egress-guard/userspace/decide"
)

const (
	// lingerTime bounds how long a client that was hung up on may go on sending.
	// Many clients read no reply until their whole upload is written.
	lingerTime = 30 * time.Second

	// maxTLSLayers bounds TLS inside inspected TLS. An HTTPS proxy makes two.
	maxTLSLayers = 4
)

// The names under which limits are counted.
const (
	limitHeadSize  = "head_size"
	limitBuffered  = "buffered_bytes"
	limitTLSLayers = "tls_layers"
)

// conn is one steered connection.
type conn struct {
	proxy            *Proxy
	caller           *decide.Caller
	dst              netip.AddrPort
	client, upstream socket

	tunnel   string // the target of an accepted CONNECT
	upgraded bool   // the server accepted h2c: stream 1 is charged, and open

	countedOpaque atomic.Bool
	held          atomic.Int64 // what the legs hold of the function's allowance
}

func newConn(p *Proxy, client, upstream *net.TCPConn, dst netip.AddrPort, caller *decide.Caller) *conn {
	c := &conn{proxy: p, caller: caller, dst: dst}
	c.client.init(c, client, &c.upstream)
	c.upstream.init(c, upstream, &c.client)
	return c
}

// authority names the server as host:port, for requests that do not.
func (c *conn) authority() string {
	if c.tunnel != "" {
		return c.tunnel
	}
	return netip.AddrPortFrom(c.dst.Addr().Unmap().WithZone(""), c.dst.Port()).String()
}

// step is what a connection does once an HTTP/1 session is over.
type step uint8

const (
	stepClose   step = iota // both directions have ended
	stepSession             // a tunnel or an h2c upgrade: look at the first bytes again
	stepTLS
	stepHTTP2
	stepRelay
	stepHangUp // a final reply was sent
	stepQuit   // the proxy is draining, and no request is open
)

// dispatch serves whatever the client speaks on these legs, to its end.
func (c *conn) dispatch(client, upstream *leg) {
	if client.layers > maxTLSLayers {
		c.caller.CountLimit(limitTLSLayers)
		c.abort()
		return
	}
	next := stepSession
	for next == stepSession {
		next = newSession(client, upstream).run()
	}
	switch next {
	case stepTLS:
		c.serveTLS(client, upstream)
	case stepHTTP2:
		c.serveHTTP2(client, upstream)
	case stepRelay:
		c.countOpaque()
		c.relay(client, upstream)
	case stepHangUp:
		c.hangUp(client, upstream)
	case stepQuit:
		_ = client.CloseWrite()
		_ = upstream.CloseWrite()
	default:
	}
}

func (c *conn) countOpaque() {
	if !c.countedOpaque.Swap(true) {
		c.caller.CountConnection(decide.Opaque)
	}
}

// hangUp ends a connection whose client may still be sending. Closing at once
// would answer those bytes with a reset, and the client would never read its
// reply.
func (c *conn) hangUp(client, upstream *leg) {
	_ = client.CloseWrite()
	_ = upstream.Close()
	defer time.AfterFunc(lingerTime, func() { _ = c.client.Close() }).Stop()
	client.forget()
	raw := leg{Conn: &c.client, sock: &c.client}
	_ = raw.pump(consumerFunc(func(data []byte) (int, error) { return len(data), nil }), nil, nil)
}

// abort resets both sockets. Closing a socket waits for its pump, so a
// consumer must not call this: it returns an error instead.
func (c *conn) abort() {
	// Either pump may be blocked writing to the other's socket.
	_ = c.client.SetWriteDeadline(longAgo)
	_ = c.upstream.SetWriteDeadline(longAgo)
	c.client.reset()
	c.upstream.reset()
}

// passReset aborts the connection after one end has failed, once the other has
// been sent what came before.
func (c *conn) passReset() {
	deadline := time.Now().Add(stallTime)
	c.client.flush(deadline)
	c.upstream.flush(deadline)
	c.abort()
}

func (c *conn) close() {
	switch {
	case c.client.broken.Load() || c.upstream.broken.Load():
		c.passReset()
	case c.proxy.isDraining():
		// The way to the client goes with the agent, so nothing may stay queued.
		c.client.flush(time.Time{})
	}
	_ = c.client.Close()
	_ = c.upstream.Close()
	if n := c.held.Swap(0); n > 0 {
		c.caller.Release(int(n))
	}
}
