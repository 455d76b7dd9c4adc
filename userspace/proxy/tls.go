package proxy

import (
	"errors"
	"io"
	"net"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"egress-guard/policy"
	"egress-guard/userspace/decide"
	"egress-guard/userspace/proxy/stream"
	"egress-guard/userspace/wire/hello"
)

// helloTime bounds the wait for a ClientHello. What is not a whole one by then is
// still charged and relayed. It may be another protocol, which waits for the server.
const helloTime = 10 * time.Second

// TLS alerts, from RFC 8446 section 6.
const (
	alertHandshakeFailure = 40
	alertBadCertificate   = 42
	alertAccessDenied     = 49
	alertInternalError    = 80
)

// serveTLS serves a connection whose client has begun a TLS handshake.
func (c *conn) serveTLS(client, upstream *stream.Leg) {
	offered, err := peekHello(client)
	if err != nil {
		c.PassReset()
		return
	}
	if c.decided != nil {
		c.caller.CountConnection(decide.TLS)
		c.refuseTLS(client, upstream, alertAccessDenied)
		return
	}
	host, port, _ := net.SplitHostPort(c.authority())
	host = strings.TrimSuffix(host, ".") // a CONNECT may have named it so
	if offered != nil && offered.ServerName != "" {
		host = offered.ServerName
	}
	authority, mayBeHTTP := net.JoinHostPort(host, port), offered == nil || offered.MayBeHTTP()
	c.caller.OffersTLS(authority, mayBeHTTP)
	if !mayBeHTTP {
		c.countOpaque()
		if c.caller.Blocked() {
			c.Abort()
			return
		}
		stream.Relay(client, upstream)
		return
	}
	if offered != nil && c.proxy.ca != nil && c.caller.Inspects(host) {
		c.inspect(client, upstream, host, offered.Protocols)
		return
	}

	c.caller.CountConnection(decide.TLS)
	url := policy.AppendURL(nil, "https", []byte(authority), nil)
	var ended atomic.Bool
	defer ended.Store(true)
	if !c.caller.DecideUnread(url, func() bool { return !ended.Load() }).Forward() {
		c.refuseTLS(client, upstream, alertAccessDenied)
		return
	}
	stream.Relay(client, upstream)
}

// refuseTLS answers a ClientHello with a fatal alert.
func (c *conn) refuseTLS(client, upstream *stream.Leg, alert byte) {
	const recordAlert, fatal = 21, 2
	_, _ = client.Write([]byte{recordAlert, 3, 3, 0, 2, fatal, alert}) // hangUp meets the same error
	c.hangUp(client, upstream)
}

// peekHello returns the ClientHello, or nil if there is none. Either way the leg
// still holds every byte. An error means that the connection has failed.
func peekHello(client *stream.Leg) (*hello.Hello, error) {
	if err := client.SetReadDeadline(time.Now().Add(helloTime)); err != nil {
		return nil, err
	}
	peek := &peeker{leg: client}
	var found *hello.Hello
	if h, err := hello.Read(peek); err == nil {
		found = &h
	}
	if peek.err != nil && !errors.Is(peek.err, io.EOF) && !errors.Is(peek.err, os.ErrDeadlineExceeded) {
		return nil, peek.err
	}
	return found, client.SetReadDeadline(time.Time{})
}

// peeker reads a leg without consuming anything.
type peeker struct {
	leg    *stream.Leg
	offset int
	err    error
}

func (p *peeker) Read(buf []byte) (int, error) {
	if p.offset == len(p.leg.Held()) && p.err == nil {
		p.err = p.leg.Fill()
	}
	n := copy(buf, p.leg.Held()[p.offset:])
	p.offset += n
	if n == 0 {
		return 0, p.err
	}
	return n, nil
}
