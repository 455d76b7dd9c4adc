package proxy

import (
	"errors"
	"slices"
	"sync"
	"time"

	"egress-guard/policy"
	"egress-guard/userspace/decide"
	"egress-guard/userspace/proxy/stream"
	"egress-guard/userspace/wire/hello"
	"egress-guard/userspace/wire/http1"
)

var errCutShort = errors.New("the client ended in the middle of a request line")

// scratch holds buffers for URLs and replies.
var scratch = sync.Pool{New: func() any { return new([]byte) }}

// request is the consumer of the client's bytes.
func (s *session) request(data []byte) (int, error) {
	switch {
	case s.reply.status != 0:
		return s.answer(data)
	case !s.body.Done():
		return s.forward(data, 0)
	case s.Stopped():
		return 0, stream.ErrStop
	case s.conn.proxy.isDraining() && s.established.Load() && s.parser.Blank() && !s.unframed.Load():
		if s.answered(0) {
			return len(data), s.handOn(stepQuit)
		}
		if len(data) > 0 {
			return 0, stream.ErrPause
		}
		return 0, nil
	case len(data) == 0:
		return 0, nil
	case s.barrier && !s.answered(0):
		return 0, stream.ErrPause
	}
	s.barrier = false

	var req http1.Request
	if err := s.parser.Parse(data, &req); err != nil {
		return s.noRequest(data, err)
	}
	if !s.established.Load() && !req.Simple {
		s.establish()
	}
	s.body, s.graceEnd = req.Body, time.Time{}
	if d := s.decide(&req); !d.Forward() {
		s.refuse(&req, d)
		return req.Len, nil
	}

	// A request of HTTP/0.9 has no framed answer, and "GET /key" could as well be Redis.
	if !req.Simple {
		asked := req.Asked()
		s.offer = offer{h2c: req.H2C}
		if asked == http1.AskedConnect {
			s.offer.tunnel = string(req.Target)
		}
		// Only the answer tells whether the bytes after an offer are requests.
		s.barrier = s.queue.push(asked) || asked.MaySwitch()
	}
	return s.forward(data, req.Len)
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
	host := req.Host
	if len(host) == 0 {
		host = []byte(s.conn.authority())
	}
	url := scratch.Get().(*[]byte)
	defer scratch.Put(url)
	*url = policy.AppendURL((*url)[:0], scheme(s.Client), host, req.Target)
	return s.conn.caller.Decide(*url, req.Trace)
}

// forward sends a head of the given length and as much of the body as data holds.
func (s *session) forward(data []byte, head int) (int, error) {
	if len(data) == 0 {
		return 0, nil
	}
	n, err := s.body.Scan(data[head:])
	if err != nil {
		s.reject(statusMalformed, err)
		s.reply.queued = true
		return len(data), nil
	}
	return s.Upstream.Write(data[:head+n])
}

// noRequest deals with data that does not begin with a whole, sound head.
func (s *session) noRequest(data []byte, err error) (int, error) {
	first := !s.established.Load()
	switch {
	case first && hello.MayStart(data):
		return 0, s.undecided(data)
	case first && hello.Starts(data):
		return 0, s.handOn(stepTLS)
	case first && errors.Is(err, http1.ErrHTTP2):
		return 0, s.handOn(stepHTTP2)
	case first && errors.Is(err, http1.ErrNotHTTP):
		return 0, s.handOn(stepRelay)
	case s.parser.Blank() && (errors.Is(err, http1.ErrHeadTooLarge) || !first && errors.Is(err, http1.ErrIncomplete)):
		// Empty lines between requests belong to none.
		s.parser = http1.RequestParser{}
		return s.Upstream.Write(data[:min(len(data), http1.MaxHead)])
	case errors.Is(err, http1.ErrHeadTooLarge):
		s.conn.caller.CountLimit(limitHeadSize)
		s.reject(statusHeadTooLarge, err)
		return len(data), nil
	case !errors.Is(err, http1.ErrIncomplete):
		s.reject(statusMalformed, err)
		return len(data), nil
	case first && !s.parser.Certain(data):
		return 0, s.undecided(data)
	case s.Client.EOF() && s.Upstream.Ahead():
		return 0, errCutShort
	}
	// A head that never ends is never sent: some servers would act on it.
	return 0, nil
}

// undecided deals with first bytes that may begin a request line, or be all
// that another protocol says before it waits. After the grace they are sent
// ahead, and still parsed as more come. No server acts on a request line before
// its end, which is held back like any head.
func (s *session) undecided(data []byte) error {
	if s.Client.EOF() {
		// To some servers the end of the stream ends a line.
		var p http1.RequestParser
		if err := p.Parse(append(slices.Clone(data), '\n'), new(http1.Request)); errors.Is(err, http1.ErrNotHTTP) || p.Blank() {
			return s.handOn(stepRelay)
		}
		if s.Upstream.Ahead() {
			return errCutShort
		}
		return nil
	}
	if !s.greeted.Load() && !s.graceOver() {
		return nil
	}
	return s.Upstream.WriteAhead(data)
}
