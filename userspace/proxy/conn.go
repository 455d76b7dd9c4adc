package proxy

import (
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"egress-guard/userspace/decide"
	"egress-guard/userspace/proxy/http2"
	"egress-guard/userspace/proxy/stream"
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
	limitHeadSize  = http2.LimitHeadSize
	limitTLSLayers = "tls_layers"
)

// conn is one relayed connection.
type conn struct {
	stream.Pair
	proxy   *Proxy
	caller  *decide.Caller
	dst     netip.AddrPort
	catchUp func() // see Resume

	tunnel   string           // the target of an accepted CONNECT
	upgraded bool             // the server accepted h2c: stream 1 is charged, and open
	decided  *decide.Decision // made already, for the next request or ClientHello

	countedOpaque atomic.Bool
	allowance     allowance
	shed          bool // it has been reset for its memory; belongs to KeepWithin
}

func newConn(p *Proxy, client, upstream *net.TCPConn, dst netip.AddrPort, caller *decide.Caller) *conn {
	c := &conn{proxy: p, caller: caller, dst: dst}
	c.allowance.Caller = caller
	c.Init(client, upstream, &c.allowance)
	return c
}

// authority names the server as host:port, for requests that do not.
func (c *conn) authority() string {
	if c.tunnel != "" {
		return c.tunnel
	}
	return netip.AddrPortFrom(c.dst.Addr().Unmap().WithZone(""), c.dst.Port()).String()
}

// refreshPlaces must come before a request is decided. The gate reads responses in no
// hurry, so it may still hold the place of a call that has been answered.
func (c *conn) refreshPlaces() {
	if c.catchUp != nil && c.caller.MayLackPlace() {
		c.catchUp()
	}
}

// scheme is that of the requests on a leg.
func scheme(client *stream.Leg) string {
	if client.Layers() > 0 {
		return "https"
	}
	return "http"
}

// A continuation is what a connection does once an HTTP/1 session is over.
type continuation uint8

const (
	thenClose   continuation = iota // both directions have ended
	thenSession                     // a tunnel or an h2c upgrade: look at the first bytes again
	thenTLS
	thenHTTP2
	thenRelay
	thenHangUp // the last response has been sent, and the client may still be sending
	thenQuit   // the proxy is draining, and no request is open
)

// dispatch serves whatever the client speaks on these legs, to its end.
func (c *conn) dispatch(client, upstream *stream.Leg, from *Resume) {
	if client.Layers() > maxTLSLayers {
		c.caller.CountLimit(limitTLSLayers)
		c.Abort()
		return
	}
	first := newSession(c, client, upstream)
	first.resume(from)
	next := first.run()
	for next == thenSession {
		next = newSession(c, client, upstream).run()
	}
	switch next {
	case thenTLS:
		c.serveTLS(client, upstream)
	case thenHTTP2:
		c.serveHTTP2(client, upstream)
	case thenRelay:
		c.countOpaque()
		stream.Relay(client, upstream)
	case thenHangUp:
		c.hangUp(client, upstream)
	case thenQuit:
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
//
// The server's side ends first. A client that has seen the close may use its port
// again at once, and a server that still has the old connection drops that SYN.
func (c *conn) hangUp(client, upstream *stream.Leg) {
	var closing sync.WaitGroup
	defer closing.Wait()
	closing.Go(func() {
		defer closeAfter(c.proxy.closingTime, &c.Upstream).Stop()
		_ = upstream.CloseWrite()
		discard(&c.Upstream)
		_ = c.Upstream.Close()
		_ = client.CloseWrite()
	})
	defer closeAfter(lingerTime, &c.Client).Stop()
	client.Forget()
	discard(&c.Client)
}

func closeAfter(wait time.Duration, leg *stream.Leg) *time.Timer {
	return time.AfterFunc(wait, func() { _ = leg.Close() })
}

// discard reads a leg until it ends or fails.
func discard(leg *stream.Leg) {
	_ = leg.Pump(func(data []byte) (int, error) { return len(data), nil }, nil, nil)
}
