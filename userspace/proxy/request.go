package proxy

import (
	"sync"

	"egress-guard/policy"
	"egress-guard/userspace/decide"
	"egress-guard/userspace/proxy/stream"
	"egress-guard/userspace/wire/http1"
)

// scratch holds buffers for URLs and replies.
var scratch = sync.Pool{New: func() any { return new([]byte) }}

// request is the consumer of the client's bytes.
func (s *session) request(data []byte) (int, error) {
	switch {
	case s.reply.status != 0:
		return s.answer(data)
	case s.Stopped() && (s.body.Done() || s.body.Endless()):
		return 0, stream.ErrStop
	case s.longHead != nil:
		return s.forwardLongHead(data)
	case !s.body.Done():
		return s.forward(data, 0)
	case s.conn.proxy.isDraining() && s.drained(len(data) == 0):
		return s.quit(data)
	case len(data) == 0:
		return 0, nil
	case s.endless.Load() && s.conn.decided == nil:
		return s.relayRest(data)
	case s.barrier && !s.queue.declined() && !s.answered(0):
		return 0, stream.ErrPause
	}
	s.barrier = false

	var req http1.Request
	if err := s.parser.ParseLenient(data, &req); err != nil {
		return s.noRequest(data, err)
	}
	if !s.mayTakeRequest() {
		return 0, stream.ErrPause
	}
	return s.take(&req, data)
}

// take rejects, refuses or forwards the request at the start of data.
func (s *session) take(req *http1.Request, data []byte) (int, error) {
	if req.Fault != nil || req.Body.Chunked() {
		s.strict = s.enforces(req.Host, req.Target) || req.OtherHost != nil && s.enforces(req.OtherHost, req.Target)
	}
	if req.Fault != nil && s.strict && s.conn.decided == nil {
		s.reject(req.Fault)
		return len(data), nil
	}
	if !s.established.Load() && !req.Simple {
		s.establish()
	}
	s.body, s.grace, s.quiet = req.Body, alarm{}, alarm{}
	d := s.decide(req)
	if !d.Forward() {
		s.refuse(req, d)
		return req.Len, nil
	}

	// A request of HTTP/0.9 has no framed answer, and "GET /key" could as well be Redis.
	if req.Simple {
		d.Place.Return()
		s.queue.release()
		return s.forward(data, req.Len)
	}
	asked := req.Asked()
	s.offer = offer{h2c: req.H2C}
	if asked == http1.AskedConnect {
		s.offer.tunnel = string(req.Target)
	}
	s.expect(asked, d.Place)
	switch {
	case req.Long():
		s.longHead = new(http1.LongHead)
		return s.forwardLongHead(data)
	case req.Body.Endless():
		return s.relayRest(data)
	}
	return s.forward(data, req.Len)
}

// expect notes that the server owes a response.
func (s *session) expect(asked http1.Asked, place decide.Place) {
	// Only the answer tells whether the bytes after an offer are requests.
	s.barrier = s.queue.push(asked, place) || asked.MaySwitch()
}

func (s *session) establish() {
	s.established.Store(true)
	if s.greeted.Load() {
		s.Upstream.Wake()
	}
	if s.Client.Layers() > 0 {
		s.conn.caller.CountConnection(decide.HTTPS1)
	} else {
		s.conn.caller.CountConnection(decide.HTTP1)
	}
}

func (s *session) decide(req *http1.Request) decide.Decision {
	if decided := s.conn.decided; decided != nil {
		s.conn.decided = nil
		return *decided
	}
	if s.opensReadTunnel(req) {
		return decide.Decision{Outcome: decide.Unmatched}
	}
	s.conn.refreshPlaces()
	url := s.url(req.Host, req.Target)
	defer scratch.Put(url)
	caller := s.conn.caller
	return caller.DecideRequest(*url, caller.TraceOf(req.Trace, req.Fields), req.Fields)
}

// opensReadTunnel reports whether req is a CONNECT whose tunnel will be read. That is
// no call: the calls are what goes through the tunnel, and are charged there.
func (s *session) opensReadTunnel(req *http1.Request) bool {
	return req.Asked() == http1.AskedConnect && req.Fault == nil && !s.unsure.Load()
}

func (s *session) enforces(host, target []byte) bool {
	url := s.url(host, target)
	defer scratch.Put(url)
	return s.conn.caller.Enforces(*url)
}

// url returns a request's URL in a buffer from scratch.
func (s *session) url(host, target []byte) *[]byte {
	if len(host) == 0 {
		host = []byte(s.conn.authority())
	}
	url := scratch.Get().(*[]byte)
	*url = policy.AppendURL((*url)[:0], scheme(s.Client), host, target)
	return url
}

// forward sends a head of the given length and as much of the body as data holds.
func (s *session) forward(data []byte, head int) (int, error) {
	if len(data) == 0 {
		return 0, nil
	}
	n, err := s.body.Scan(data[head:])
	switch {
	case err == nil:
		return s.Upstream.Write(data[:head+n])
	case !s.strict:
		return s.relayRest(data)
	}
	s.reject(err)
	s.reply.queued = true
	return len(data), nil
}

// forwardLongHead sends the next part of a head that is too large to hold.
func (s *session) forwardLongHead(data []byte) (int, error) {
	if len(data) == 0 {
		return 0, nil
	}
	n, body, ended := s.longHead.Scan(data)
	if ended {
		s.longHead = nil
	}
	s.body = body
	if body.Endless() {
		return s.relayRest(data)
	}
	return s.Upstream.Write(data[:n])
}

// relayRest sends data, and all that the client sends after it, unread. It does
// not stop the session, because that would wait for a write to the client, who
// may not read until its own write is done.
func (s *session) relayRest(data []byte) (int, error) {
	s.conn.countOpaque()
	s.body = http1.EndlessBody()
	return s.Upstream.Write(data)
}
