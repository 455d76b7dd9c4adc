package proxy

import (
	"crypto/tls"
	"errors"
	"io"
	"net"
	"os"
	"strings"
	"time"

	"egress-guard/policy"
	"egress-guard/userspace/decide"
	"egress-guard/userspace/proxy/stream"
	"egress-guard/userspace/wire/trace"
)

const (
	// What is not a whole ClientHello within these bounds is still charged and
	// relayed. It may be another protocol, which waits for the server.
	maxHelloSize = 80 << 10
	helloTime    = 10 * time.Second
)

// TLS alerts, from RFC 8446 section 6.
const (
	alertHandshakeFailure = 40
	alertBadCertificate   = 42
	alertAccessDenied     = 49
	alertInternalError    = 80
)

// serveTLS serves a connection whose client has begun a TLS handshake.
func (c *conn) serveTLS(client, upstream *stream.Leg) {
	hello, err := peekHello(client)
	if err != nil {
		c.PassReset()
		return
	}
	host, port, _ := net.SplitHostPort(c.authority())
	if hello != nil && isHostName(hello.ServerName) {
		host = strings.ToLower(hello.ServerName)
	}
	if hello != nil && c.proxy.ca != nil && c.caller.Inspects(host) {
		c.inspect(client, upstream, host, hello.SupportedProtos)
		return
	}

	c.caller.CountConnection(decide.TLS)
	url := policy.AppendURL(nil, "https", []byte(net.JoinHostPort(host, port)), nil)
	if !c.caller.Decide(url, trace.ID{}).Forward() {
		c.refuseTLS(client, upstream, alertAccessDenied)
		return
	}
	stream.Relay(client, upstream)
}

// isHostName keeps a server name that is none from posing as a path or a port.
func isHostName(name string) bool {
	const maxLen, letters = 253, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_."
	return name != "" && len(name) <= maxLen && strings.Trim(name, letters) == ""
}

// refuseTLS answers a ClientHello with a fatal alert.
func (c *conn) refuseTLS(client, upstream *stream.Leg, alert byte) {
	const recordAlert, fatal = 21, 2
	_, _ = client.Write([]byte{recordAlert, 3, 3, 0, 2, fatal, alert}) // hangUp meets the same error
	c.hangUp(client, upstream)
}

var errHelloRead = errors.New("the ClientHello has been read")

// peekHello returns the ClientHello, or nil if crypto/tls can make nothing of
// it. Either way the leg still holds every byte. An error means that the
// connection has failed.
func peekHello(client *stream.Leg) (hello *tls.ClientHelloInfo, err error) {
	if err := client.SetReadDeadline(time.Now().Add(helloTime)); err != nil {
		return nil, err
	}
	peek := &peeker{Leg: client}
	// The handshake always fails: at the latest here, before it has cost anything.
	_ = tls.Server(peek, &tls.Config{GetConfigForClient: func(info *tls.ClientHelloInfo) (*tls.Config, error) {
		hello = &tls.ClientHelloInfo{ServerName: info.ServerName, SupportedProtos: info.SupportedProtos}
		return nil, errHelloRead
	}}).Handshake()
	if peek.err != nil && !errors.Is(peek.err, io.EOF) && !errors.Is(peek.err, os.ErrDeadlineExceeded) {
		return nil, peek.err
	}
	return hello, client.SetReadDeadline(time.Time{})
}

// peeker reads a leg without consuming anything, and swallows what is written.
type peeker struct {
	*stream.Leg
	offset int
	err    error
}

func (p *peeker) Read(buf []byte) (int, error) {
	if p.offset >= maxHelloSize {
		return 0, io.EOF
	}
	if p.offset == len(p.Held()) && p.err == nil {
		p.err = p.Fill()
	}
	n := copy(buf, p.Held()[p.offset:])
	if p.offset += n; n == 0 {
		return 0, p.err
	}
	return n, nil
}

func (*peeker) Write(buf []byte) (int, error) { return len(buf), nil }
