package direct

import (
	"errors"

	"egress-guard/userspace/decide"
	"egress-guard/userspace/wire/hello"
	"egress-guard/userspace/wire/http1"
)

// pending is what is needed of the call at Next once it has been decided. With it a
// late decision takes effect even if the call's segments have been dropped.
type pending struct {
	tls      bool
	headSize int
	body     http1.Body
	asked    http1.Asked
	last     bool // no takeover is to be expected after it
}

// read moves Next forward by allowed bytes, and then over the held bytes until it has to
// wait. It releases all that Next has passed.
func (c *Conn) read(h Host, allowed int) {
	began := c.Next
	c.Next += uint32(allowed)
	data := c.held.from(c.Next)
	for len(data) > 0 && c.Phase == Following {
		n := c.step(h, data)
		c.Next += uint32(n)
		data = data[n:]
	}
	if c.Next == began {
		return
	}
	// The kernel can pass the rest of a body or a chunk by itself.
	if run := min(c.body.Opaque(), maxRun); len(data) == 0 {
		c.body.Skip(run)
		c.Next += uint32(run)
	}
	c.held.release(h, c.Next)
}

// step returns how many bytes at the start of data may pass. If none, it has
// changed the phase.
func (c *Conn) step(h Host, data []byte) int {
	switch {
	case !c.body.Done():
		body := c.body
		n, err := body.Scan(data)
		if err != nil {
			c.leaveToProxy()
			return 0
		}
		c.body = body
		return n
	case c.responses.endless():
		c.leave(h, Free) // the server takes no more requests here
		return 0
	case c.responses.mustWait():
		c.leaveToProxy()
		return 0
	}
	if c.flags&(established|adopted) == 0 && hello.Starts(data) {
		c.onHello(h, data)
		return 0
	}
	return c.onHead(h, data)
}

func (c *Conn) onHead(h Host, data []byte) int {
	var (
		parser http1.RequestParser
		req    http1.Request
	)
	switch err := parser.Parse(data, &req); {
	case err == nil && c.isOrdinary(&req):
		return c.onRequest(h, &req, len(data))
	case errors.Is(err, http1.ErrIncomplete) && parser.Blank() && c.flags&established != 0 && c.answers == nil:
		return len(data) // empty lines between requests belong to none
	case errors.Is(err, http1.ErrIncomplete), c.flags&established == 0 && hello.MayStart(data):
		c.Phase = Gathering
	case errors.Is(err, http1.ErrNotHTTP) && c.flags&(established|adopted) == 0:
		c.leave(h, Free)
	case errors.Is(err, http1.ErrNotHTTP):
		c.leave(h, Lost)
	default:
		c.leaveToProxy()
	}
	return 0
}

// isOrdinary reports whether the connection can stay direct after a request. What
// follows an accepted CONNECT or h2c is read by the proxy.
func (c *Conn) isOrdinary(req *http1.Request) bool {
	return !req.Simple && req.Asked() != http1.AskedConnect && (!req.H2C || c.flags&adopted != 0)
}

// onRequest charges the request at the start of so many held bytes.
func (c *Conn) onRequest(h Host, req *http1.Request, held int) int {
	if c.flags&established == 0 {
		c.flags |= established
		h.Count(decide.HTTP1)
	}
	c.pending = pending{headSize: req.Len, body: req.Body, asked: req.Asked()}
	// A client that says "close" must send no further request (RFC 9112, section 9.6).
	c.pending.last = req.Close && !req.Upgrade && !req.Body.Chunked() && int64(held-req.Len) <= req.Body.Opaque()
	return c.charge(h, Call{Host: req.Host, Target: req.Target, Trace: req.Trace, Fields: req.Fields})
}

// onHello charges a TLS connection that is not inspected, unless it is not for HTTP.
func (c *Conn) onHello(h Host, data []byte) {
	offer, err := hello.Parse(data)
	if errors.Is(err, hello.ErrIncomplete) {
		c.Phase = Gathering
		return
	}
	h.OffersTLS(offer.ServerName, offer.MayBeHTTP())
	switch {
	case !offer.MayBeHTTP():
		c.leave(h, Free)
	case err == nil && h.Inspects(offer.ServerName):
		c.leaveToProxy()
	default:
		c.pending = pending{tls: true}
		c.charge(h, Call{TLS: true, Host: []byte(offer.ServerName)})
	}
}

// charge has the pending call decided, and returns how many bytes may pass.
func (c *Conn) charge(h Host, call Call) int {
	d, ok := h.Decide(call)
	if !ok {
		c.Phase = Deciding
		c.keepHeader() // the held segments may be gone when the answer comes
		return 0
	}
	return c.obey(h, d)
}

// obey acts on the decision on the pending call, and returns how many bytes may pass.
func (c *Conn) obey(h Host, d decide.Decision) int {
	switch {
	case c.answers != nil:
		if d.Forward() {
			c.Places.Add(d.Place)
			d.Place = decide.Place{}
		}
		c.answers.decision, c.decided = d, &c.answers.decision
		c.beginSettling()
		return 0
	case !d.Forward():
		c.decided = new(d)
		c.beginSettling()
		return 0
	case c.pending.tls:
		h.Count(decide.TLS)
		c.Phase = Free
		return 0
	}
	if c.withheld != nil { // the server has greeted in HTTP/2, and the function does not speak it
		c.withheld = nil
		h.Thaw()
	}
	c.body = c.pending.body
	c.Places.Add(d.Place)
	c.responses.expect(c.pending.asked, c.view.Received)
	if c.pending.last && c.Places.Len() == 0 {
		c.responses.ignore()
	}
	return c.pending.headSize
}
