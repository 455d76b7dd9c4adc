package proxy

import (
	"crypto/tls"
	"errors"
	"net"
	"time"

	"egress-guard/userspace/logs"
	"egress-guard/userspace/proxy/ca"
	"egress-guard/userspace/proxy/stream"
	"egress-guard/userspace/wire/hello"
)

const (
	// handshakeTime bounds the two handshakes of an inspected connection. While
	// one leg shakes hands, nothing would notice that the other has gone.
	handshakeTime = time.Minute
	// handshakeCost is about the memory that they take meanwhile.
	handshakeCost = 16 << 10
	// secondThoughts is how soon after the handshake a client that closes without
	// a word is taken to have rejected the certificate.
	secondThoughts = 3 * time.Second

	limitTLSNames = "tls_names"
)

// A trouble is a reason why inspection fails, and what the operator can do.
type trouble struct{ problem, fix string }

var (
	troubleUpstreamCertificate = trouble{
		"inspected call failed: the upstream's certificate is not valid",
		"fix the server's certificate, or pass its private CA with --upstream-ca",
	}
	troubleUpstreamHandshake = trouble{
		"inspected call failed: the TLS handshake with the upstream did not complete",
		"if the call works unguarded, take the host out of tls.inspect",
	}
	troubleClientCertificate = trouble{
		"an inspected upstream asks for a client certificate, and the guard cannot present the function's",
		"if the function needs mutual TLS, take the host out of tls.inspect",
	}
	troubleNoLeaf = trouble{
		"inspected call failed: the CA cannot sign for the host",
		"make a CA for it with 'egress-guard ca init', or take the host out of tls.inspect",
	}
	troubleDistrust = trouble{
		"inspected call failed: the function hung up on seeing the certificate, most likely because it does not trust the guard's CA",
		"have the function trust ca.crt (for example with NODE_EXTRA_CA_CERTS), or take the host out of tls.inspect",
	}
)

// A trouble is logged once a minute for each function and host, and a function
// has ten such lines a minute in all.
var (
	warningsByHost     = logs.NewThrottle(1.0/60, 1)
	warningsByFunction = logs.NewThrottle(10.0/60, 10)
)

// inspect stands between the client and host with a TLS connection to each. The
// upstream comes first: the client must not get a valid certificate from us for
// a server that has none, and must be offered the protocol that the server chose.
func (c *conn) inspect(client, upstream *stream.Leg, host string, protocols []string) {
	if !c.allowance.Occupy(tlsCost) {
		c.refuseTLS(client, upstream, alertInternalError)
		return
	}
	defer c.allowance.Vacate(tlsCost)
	if !c.allowance.Reserve(handshakeCost) {
		c.refuseTLS(client, upstream, alertInternalError)
		return
	}
	c.SetDeadline(time.Now().Add(handshakeTime))
	var (
		inner *tls.Conn
		outer *upstreamTLS
		alert byte
	)
	c.InTurns(c.caller.Line(), func() {
		var leaf *tls.Certificate
		outer, leaf, alert = c.connectUpstream(upstream, host, protocols)
		if alert == 0 {
			inner = c.acceptClient(client, host, leaf, outer.ConnectionState().NegotiatedProtocol)
		}
	})
	c.SetDeadline(time.Time{})
	c.allowance.Release(handshakeCost)

	switch {
	case alert != 0:
		c.refuseTLS(client, upstream, alert)
	case inner == nil:
		_ = outer.CloseWrite()
	default:
		began, plain := time.Now(), client.Over(inner)
		c.dispatch(plain, upstream.Over(outer.Conn), &Resume{})
		// Bun looks at the certificate only after the handshake.
		if !plain.Heard() && !outer.wantsCertificate && !c.proxy.isDraining() && time.Since(began) < secondThoughts {
			c.warn(troubleDistrust, host, nil)
		}
	}
}

// upstreamTLS is the agent's connection to an inspected host.
type upstreamTLS struct {
	*tls.Conn
	wantsCertificate bool
}

// connectUpstream returns a verified connection to host and a certificate to
// stand in for it, or else the alert for the client.
func (c *conn) connectUpstream(upstream *stream.Leg, host string, protocols []string) (_ *upstreamTLS, _ *tls.Certificate, alert byte) {
	outer := new(upstreamTLS)
	outer.Conn = tls.Client(upstream, &tls.Config{
		ServerName: host,
		RootCAs:    c.proxy.roots,
		NextProtos: protocols,
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
			outer.wantsCertificate = true
			return new(tls.Certificate), nil // it may be optional
		},
		DynamicRecordSizingDisabled: true, // a write is one message, of use only when whole
	})
	err := outer.Handshake()
	if _, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		c.warn(troubleUpstreamCertificate, host, err)
		return nil, nil, alertBadCertificate
	}
	if outer.wantsCertificate { // TLS 1.3 tells only later whether it insists
		c.warn(troubleClientCertificate, host, err)
	} else if err != nil {
		c.warn(troubleUpstreamHandshake, host, err)
	}
	if err != nil {
		return nil, nil, alertHandshakeFailure
	}

	leaf, err := c.proxy.ca.Leaf(c.caller.Function(), host)
	switch {
	case err == nil:
		return outer, leaf, 0
	case errors.Is(err, ca.ErrTooManyNames):
		c.caller.CountLimit(limitTLSNames)
	default:
		c.warn(troubleNoLeaf, host, err)
	}
	return nil, nil, alertInternalError
}

// acceptClient returns nil if the handshake fails.
func (c *conn) acceptClient(client *stream.Leg, host string, leaf *tls.Certificate, protocol string) *tls.Conn {
	config := &tls.Config{
		Certificates:                []tls.Certificate{*leaf},
		SessionTicketsDisabled:      true, // no later connection has this config's keys
		DynamicRecordSizingDisabled: true,
	}
	if protocol != "" {
		config.NextProtos = []string{protocol}
	}
	inner := hello.Server(client, client.Held(), config)
	if err := inner.Handshake(); err != nil {
		// Few clients say why: many just close, and OpenSSL's alert does not decrypt.
		c.warn(troubleDistrust, host, err)
		return nil
	}
	return inner
}

func (c *conn) warn(t trouble, host string, err error) {
	if errors.Is(err, net.ErrClosed) { // by the agent
		return
	}
	function := c.caller.Function()
	// In this order, a flood of names cannot fill warningsByHost.
	if warningsByFunction.Empty(function) ||
		!warningsByHost.Allow(function+" "+host+" "+t.problem) || !warningsByFunction.Allow(function) {
		return
	}
	attrs := []any{"function", function, "host", host, "mend", t.fix}
	if err != nil {
		attrs = append(attrs, "error", err)
	}
	c.proxy.log.Warn(t.problem, attrs...)
}
