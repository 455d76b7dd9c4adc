package proxy

import (
	"time"

	"egress-guard/policy"
	"egress-guard/userspace/decide"
	"egress-guard/userspace/logs"
	"egress-guard/userspace/proxy/http2"
	"egress-guard/userspace/proxy/stream"
	"egress-guard/userspace/wire/header"
)

// resets bounds how fast a function may open streams only to cancel them, which
// costs the server much and escapes its limit on concurrent streams.
var resets = logs.NewThrottle(1000, 10_000)

// serveHTTP2 serves a connection whose client has begun the HTTP/2 preface.
func (c *conn) serveHTTP2(client, upstream *stream.Leg) {
	if client.Layers() > 0 {
		c.caller.CountConnection(decide.HTTPS2)
	} else {
		c.caller.CountConnection(decide.HTTP2)
	}
	c.allowance.Occupied(http2Cost)
	defer c.allowance.Occupied(-http2Cost)
	server := &serverLeg{Leg: upstream, clientDone: make(chan struct{})}
	relay := http2.New(client, server, &streamGuard{allowance: &c.allowance, conn: c, scheme: scheme(client), authority: c.authority()}, c.upgraded)
	done := make(chan error, 1)
	go func() { done <- relay.Run() }()

	draining, clientDone := c.proxy.draining, server.clientDone
	var check <-chan time.Time
	for {
		select {
		case <-draining:
			draining = nil
			relay.Drain()
		case <-clientDone:
			// Nothing reads the client any more, but it can still fail or be closed.
			clientDone, check = nil, time.Tick(stream.StallTime)
		case <-check:
			if client.Failed() {
				c.Abort()
			}
		case err := <-done:
			if err != nil {
				c.PassReset()
			}
			return
		}
	}
}

// serverLeg tells when the relay has passed on the end of the client's stream.
type serverLeg struct {
	*stream.Leg
	clientDone chan struct{}
}

func (s *serverLeg) CloseWrite() error {
	close(s.clientDone)
	return s.Leg.CloseWrite()
}

// streamGuard is a function as an HTTP/2 relay sees it.
type streamGuard struct {
	*allowance
	conn              *conn
	scheme, authority string
}

func (g *streamGuard) Charge(req http2.Request, fields header.Fields) (http2.Place, *http2.Refusal) {
	if req.Authority == "" {
		req.Authority = g.authority
	}
	url := scratch.Get().(*[]byte)
	defer scratch.Put(url)
	*url = policy.AppendURL((*url)[:0], g.scheme, []byte(req.Authority), []byte(req.Path))
	g.conn.refreshPlaces()
	d := g.DecideRequest(*url, g.TraceOf(req.Trace, fields), fields)
	switch {
	case d.Place != decide.Place{}:
		return d.Place, nil
	case d.Forward():
		return nil, nil
	}
	return nil, streamRefusal(d)
}

func streamRefusal(d decide.Decision) *http2.Refusal {
	return &http2.Refusal{
		Problem:    d.AppendProblem(make([]byte, 0, 384)),
		Detail:     d.Detail(),
		RetryAfter: time.Duration(d.RetryAfterMillis()) * time.Millisecond,
		TraceSpent: d.Budget == decide.Local || d.Budget == decide.Lifetime,
	}
}

func (g *streamGuard) AllowReset() bool { return resets.Allow(g.Function()) }
