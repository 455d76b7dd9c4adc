package proxy

import (
	"bytes"
	"encoding/json"
	"errors"
	"slices"
	"strconv"

	"egress-guard/userspace/decide"
	"egress-guard/userspace/proxy/http2"
	"egress-guard/userspace/proxy/stream"
	"egress-guard/userspace/wire/header"
	"egress-guard/userspace/wire/http1"
)

// maxSkipped is the largest body of a refused request that is read and dropped
// to keep the connection.
const maxSkipped = 64 << 10

// The statuses of the proxy's own replies.
const (
	statusMalformed    = 400
	statusRefused      = 429
	statusHeadTooLarge = 431
	statusNoRoom       = 503
)

func statusText(status int) string {
	switch status {
	case statusRefused:
		return "Too Many Requests"
	case statusHeadTooLarge:
		return "Request Header Fields Too Large"
	case statusNoRoom:
		return "Service Unavailable"
	}
	return "Bad Request"
}

// reply is a response that the proxy makes itself.
type reply struct {
	status   int // 0: there is none
	decision decide.Decision
	problem  error  // in place of a decision
	skipped  int    // bytes of the request's body
	grpcWeb  string // see http2.GRPCWebType

	close  bool // the connection ends with it
	queued bool // its request was forwarded in part
	noBody bool
	http10 bool
}

// refuse prepares the 429 for req.
func (s *session) refuse(req *http1.Request, d decide.Decision) {
	s.reply = newRefusal(req, d)
	s.reply.close = s.reply.close || s.Upstream.Ahead() // the server has had the request's start
}

func newRefusal(req *http1.Request, d decide.Decision) reply {
	return reply{
		status:   statusRefused,
		decision: d,
		noBody:   req.Asked().Head(),
		http10:   req.HTTP10,
		grpcWeb:  grpcWebType(req.Fields),
		// After each of these, there is no telling where the next request begins, for us or
		// for the server.
		close: req.Close || req.Expect && !req.Body.Done() || req.Asked() == http1.AskedConnect || req.Fault != nil,
	}
}

// reject prepares the last reply of a connection that cannot be followed further.
func (s *session) reject(problem error) {
	status := statusMalformed
	if errors.Is(problem, http1.ErrHeadTooLarge) {
		status = statusHeadTooLarge
		s.conn.caller.CountLimit(limitHeadSize)
	}
	s.queue.claim() // if the queue is sealed, the reply is not sent
	s.reply = reply{status: status, problem: problem, close: true}
	s.conn.proxy.log.Debug("request rejected", "function", s.conn.caller.Function(), "status", status, "reason", problem)
}

// answer is the consumer of the client's bytes while a reply is due.
//
// A small body is read first, and the connection kept. It cannot be read after:
// some clients stop sending a body once they have an answer, and their next
// request would be taken for the rest of it.
func (s *session) answer(data []byte) (int, error) {
	r := &s.reply
	if !r.close && !s.body.Done() {
		n, err := s.body.Scan(data)
		r.skipped += n
		switch {
		case err != nil, s.body.Opaque() > int64(maxSkipped-r.skipped):
			r.close = true
		case n > 0:
			return n, nil
		case s.Client.EOF(), s.grace.over(graceTime, s.Client):
			r.close = true
		default:
			return 0, nil
		}
	}

	if r.close {
		var own uint64
		if r.queued {
			own = 1
		}
		if !s.answered(own) && !s.Stopped() {
			return len(data), stream.ErrPause
		}
		return len(data), s.handOn(thenHangUp)
	}
	if !s.answered(0) {
		return 0, stream.ErrPause
	}
	if s.Ended() || s.unsure.Load() || s.conn.proxy.isDraining() {
		r.close = true
		return len(data), s.handOn(thenHangUp)
	}
	if err := s.sendReply(); err != nil {
		return 0, err
	}
	*r = reply{}
	s.queue.release()
	return s.request(data)
}

// sendFinalReply runs when both pumps have stopped.
func (s *session) sendFinalReply() continuation {
	serverAnswered := s.reply.queued && s.queue.within(0)
	switch {
	case s.reply.status == 0, s.Ended():
	case s.unsure.Load():
		// The reply might land inside a response, and a close might pass for the end of one.
		s.conn.PassReset()
		return thenClose
	case !s.response.Started() && !serverAnswered && !s.switched && (s.reply.queued || !s.queue.isSealed()):
		_ = s.sendReply()
	}
	if s.reply.queued || s.Upstream.Ahead() {
		// The server has part of a request, and must not take a close for its end.
		s.Upstream.Reset()
	}
	return thenHangUp
}

func grpcWebType(request header.Fields) string {
	const prefix = "application/grpc-web"
	contentType := request.First("content-type")
	if len(contentType) < len(prefix) || !bytes.EqualFold(contentType[:len(prefix)], []byte(prefix)) {
		return "" // and other refusals allocate nothing
	}
	return http2.GRPCWebType(string(contentType))
}

// LastRefusal returns the whole answer to a request, for a connection that ends with it.
func LastRefusal(d decide.Decision, request header.Fields, noBody bool) []byte {
	r := reply{status: statusRefused, decision: d, grpcWeb: grpcWebType(request), close: true, noBody: noBody}
	return r.appendTo(nil)
}

// AppendRefusal appends the whole answer to a request, and reports whether the
// connection stays open after it.
func AppendRefusal(dst []byte, d *decide.Decision, req *http1.Request) (_ []byte, keepsOpen bool) {
	r := newRefusal(req, *d)
	return r.appendTo(dst), !r.close
}

func (s *session) sendReply() error {
	buf := scratch.Get().(*[]byte)
	defer scratch.Put(buf)
	*buf = s.reply.appendTo((*buf)[:0])
	_, err := s.Client.Write(*buf)
	return err
}

func (r *reply) appendTo(b []byte) []byte {
	// The body is made first, because the head gives its length.
	start := len(b)
	b = r.appendBody(b)
	head := len(b)
	if b = r.appendHead(b, head-start); !r.noBody {
		b = append(b, b[start:head]...)
	}
	return slices.Delete(b, start, head)
}

func (r *reply) appendBody(b []byte) []byte {
	if r.grpcWeb != "" {
		return b
	}
	if r.problem == nil {
		return r.decision.AppendProblem(b)
	}
	body, _ := json.Marshal(struct { // strings and numbers always encode
		Title  string `json:"title"`
		Status int    `json:"status"`
		Detail string `json:"detail"`
	}{statusText(r.status), r.status, "egress-guard: " + r.problem.Error()})
	return append(b, body...)
}

func (r *reply) appendHead(b []byte, bodyLen int) []byte {
	if r.grpcWeb != "" {
		b = append(b, "HTTP/1.1 200 OK"...)
		for field := range slices.Chunk(streamRefusal(r.decision).GRPCFields(r.grpcWeb), 2) {
			b = append(b, "\r\n"+field[0]+": "+field[1]...)
		}
		return r.endHead(b, bodyLen)
	}
	b = strconv.AppendInt(append(b, "HTTP/1.1 "...), int64(r.status), 10)
	b = append(append(b, ' '), statusText(r.status)...)
	b = append(b, "\r\nContent-Type: application/problem+json"...)
	if r.problem == nil {
		if seconds := r.decision.RetryAfterSeconds(); seconds > 0 {
			b = strconv.AppendInt(append(b, "\r\nRetry-After: "...), int64(seconds), 10)
		}
	}
	b = append(b, "\r\nCache-Control: no-store\r\nProxy-Status: egress-guard; error="...)
	if r.status == statusNoRoom {
		b = append(b, "proxy_internal_response"...)
	} else {
		b = append(b, "http_request_error"...)
	}
	return r.endHead(b, bodyLen)
}

func (r *reply) endHead(b []byte, bodyLen int) []byte {
	b = strconv.AppendInt(append(b, "\r\nContent-Length: "...), int64(bodyLen), 10)
	switch {
	case r.close:
		b = append(b, "\r\nConnection: close"...)
	case r.http10:
		b = append(b, "\r\nConnection: keep-alive"...)
	}
	return append(b, "\r\n\r\n"...)
}
