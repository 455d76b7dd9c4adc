// Package proxy carries a relayed connection: one in which the agent stands
// between a function and its server, with a socket to each. It has each request
// on it charged, and answers those that are refused.
//
// A connection may be handed over in the middle of a request or a response, and
// a [Resume] says where. If nothing has been said yet, the client's first bytes
// decide what it is: HTTP/1, HTTP/2, TLS, or something else, which is passed on
// unread. The server's bytes flow meanwhile, so a server that greets first is
// not delayed. The same choice is made again inside inspected TLS, a CONNECT
// tunnel and an h2c upgrade.
//
// Each direction has one goroutine, in which package stream pumps bytes into a
// consumer. HTTP/1 heads are parsed where they were read and the same bytes
// written on, with no allocation. Three rules keep the proxy from breaking what
// would work without it:
//
//   - A reply of its own goes only between two responses. If it is unsure where
//     a response ends, it resets both ends instead.
//   - Bytes that stop being HTTP pass. A faulty request is rejected only where
//     a rule is enforced.
//   - A drain announces its close in a response, or waits for a quiet time. That
//     "Connection: close" is the only change it makes to an HTTP/1 message.
package proxy

import (
	"context"
	"crypto/x509"
	"log/slog"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"egress-guard/userspace/decide"
	"egress-guard/userspace/proxy/ca"
	"egress-guard/userspace/proxy/stream"
)

// Options configures a [Proxy].
type Options struct {
	Logger        *slog.Logger
	CA            *ca.Authority // signs for inspected hosts; may be nil
	UpstreamRoots *x509.CertPool
}

// Proxy serves relayed connections.
type Proxy struct {
	log   *slog.Logger
	ca    *ca.Authority
	roots *x509.CertPool

	closingTime time.Duration // the longest that a hang-up waits for the server to close

	draining chan struct{} // closed when Drain is first called

	mu      sync.Mutex
	conns   map[*conn]struct{}
	empty   sync.Cond // signalled when the last connection ends
	expired bool      // the time for draining is over
}

// New returns a proxy that is ready to serve.
func New(opts Options) *Proxy {
	stream.Prepare()
	p := &Proxy{
		log:         opts.Logger,
		ca:          opts.CA,
		roots:       opts.UpstreamRoots,
		closingTime: time.Second,
		draining:    make(chan struct{}),
		conns:       make(map[*conn]struct{}),
	}
	p.empty.L = &p.mu
	if p.log == nil {
		p.log = slog.New(slog.DiscardHandler)
	}
	return p
}

// Serve carries one connection from the given point to its end, and closes both
// sockets. The client dialled dst, and upstream is connected to it. Either
// socket may have SO_LINGER 0, which Serve clears before an orderly close.
// Closing client from elsewhere ends the connection.
func (p *Proxy) Serve(client, upstream *net.TCPConn, dst netip.AddrPort, caller *decide.Caller, from Resume) {
	c := newConn(p, client, upstream, dst, caller)
	c.decided, c.catchUp = from.Decided, from.CatchUp
	c.countedOpaque.Store(from.Opaque)
	if !p.add(c) {
		from.Places.ReturnAll()
		c.Abort()
		return
	}
	defer p.remove(c)
	// The way to the client goes with the agent, so in a drain nothing may stay queued.
	defer func() { c.Close(p.isDraining()) }()
	c.dispatch(&c.Client, &c.Upstream, &from)
}

// Drain ends each HTTP connection after a response that says so, or once it has
// been idle for a while; one that has made no request yet may make its first.
// When ctx ends, it resets the connections that are left. It returns when there
// are none. Serve may be called meanwhile.
func (p *Proxy) Drain(ctx context.Context) {
	defer context.AfterFunc(ctx, p.expire)()

	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.isDraining() {
		close(p.draining)
	}
	for c := range p.conns {
		c.Client.Wake()
	}
	for len(p.conns) > 0 {
		p.empty.Wait()
	}
}

func (p *Proxy) isDraining() bool {
	select {
	case <-p.draining:
		return true
	default:
		return false
	}
}

func (p *Proxy) expire() {
	p.mu.Lock()
	p.expired = true
	left := slices.Collect(maps.Keys(p.conns))
	p.mu.Unlock()
	for _, c := range left {
		c.Abort()
	}
}

func (p *Proxy) add(c *conn) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.expired {
		p.conns[c] = struct{}{}
	}
	return !p.expired
}

func (p *Proxy) remove(c *conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.conns, c)
	if len(p.conns) == 0 {
		p.empty.Broadcast()
	}
}
