package http2

import (
	"net/http"
	"strconv"
	"time"

	"golang.org/x/net/http2"
)

// Some clients hang on an answer that comes while they upload, so a refused
// upload is discarded to its end first. Others wait for the answer before they
// end theirs, so this stops after a pause, and in any case after a while.
const (
	uploadPause = time.Second
	uploadTime  = 10 * time.Second
)

// refusalCost is about what a waiting refusal takes besides its text.
const refusalCost = 256

const proxyStatus = "egress-guard; error=http_request_error"

// A Refusal is the answer to a request that is over budget.
type Refusal struct {
	Problem []byte // the body, application/problem+json
	Detail  string // gRPC's status message
	// RetryAfter is zero if waiting will not help.
	RetryAfter time.Duration
	// TraceSpent tells gRPC clients not to retry at all.
	TraceSpent bool
}

// A refusedStream is one whose answer is not yet complete.
type refusedStream struct {
	*Refusal
	id        uint32
	omitBody  bool
	grpcWeb   string // see GRPCWebType
	uploading bool
	answered  bool // the head is sent, and the body waits for credit
	began     time.Time
	lastData  time.Time
}

func (s *refusedStream) cost() int { return refusalCost + len(s.Problem) + len(s.Detail) }

type refusals struct {
	waiting map[uint32]*refusedStream
	// bodies is the answered streams, oldest first. It may hold cancelled ones.
	bodies   []*refusedStream
	reserved int
	timer    *time.Timer // runs while an upload is being discarded
	// streamWindow is the client's SETTINGS_INITIAL_WINDOW_SIZE.
	streamWindow int
}

func (f *refusals) stopTimer() {
	if f.timer != nil {
		f.timer.Stop()
	}
}

func (r *Relay) refuseLocked(id uint32, h *head, refusal *Refusal) error {
	defer r.beginDrainLocked()
	if h.grpc {
		r.own.headers(id, true, refusal.grpcHead("application/grpc")...)
		if !h.endStream {
			r.own.reset(id, http2.ErrCodeNo)
		}
		return nil
	}

	now := time.Now()
	s := &refusedStream{Refusal: refusal, id: id, uploading: !h.endStream, began: now, lastData: now}
	s.omitBody, s.grpcWeb = h.request.Method == http.MethodHead, h.grpcWeb
	if !r.guard.Reserve(s.cost()) {
		return errNoMemory
	}
	r.refused.reserved += s.cost()
	if r.refused.waiting == nil {
		r.refused.waiting = make(map[uint32]*refusedStream)
	}
	r.refused.waiting[id] = s
	if !s.uploading || h.expectsContinue || h.request.Method == http.MethodConnect {
		r.answerLocked(s)
	} else if r.refused.timer == nil {
		r.checkUploadsLater()
	}
	return nil
}

// refusedFrameLocked stands in for the server on a stream that it never saw.
func (r *Relay) refusedFrameLocked(h http2.FrameHeader) {
	s := r.refused.waiting[h.StreamID]
	switch h.Type {
	case http2.FrameData:
		ended := h.Flags.Has(http2.FlagDataEndStream)
		if h.Length > 0 {
			r.own.credit(0, h.Length)
			if s != nil && !ended {
				r.own.credit(s.id, h.Length)
				s.lastData = time.Now()
			}
		}
		if ended {
			r.uploadEndedLocked(h.StreamID)
		}
	case http2.FrameRSTStream:
		if s != nil {
			delete(r.refused.waiting, s.id)
			if !s.answered { // else it is paid for until it leaves the queue
				r.releaseLocked(s)
			}
		}
	}
}

func (r *Relay) uploadEndedLocked(id uint32) {
	if s := r.refused.waiting[id]; s != nil {
		s.uploading = false
		if !s.answered {
			r.answerLocked(s)
		}
	}
}

func (r *Relay) checkUploadsLater() {
	r.refused.timer = time.AfterFunc(uploadPause/4, func() { r.update(r.checkUploadsLocked) })
}

func (r *Relay) checkUploadsLocked() {
	r.refused.timer = nil
	for _, s := range r.refused.waiting {
		switch {
		case s.answered:
		case time.Since(s.lastData) >= uploadPause || time.Since(s.began) >= uploadTime:
			r.answerLocked(s)
		case r.refused.timer == nil:
			r.checkUploadsLater()
		}
	}
}

func (r *Relay) answerLocked(s *refusedStream) {
	fields := append(make([]string, 0, 12),
		":status", "429", "content-type", "application/problem+json", "cache-control", "no-store", "proxy-status", proxyStatus)
	if s.RetryAfter > 0 {
		fields = append(fields, "retry-after", roundUp(s.RetryAfter, time.Second))
	}
	if s.grpcWeb != "" {
		fields = s.grpcHead(s.grpcWeb)
	}
	if s.omitBody || s.grpcWeb != "" || len(s.Problem) > min(r.refused.streamWindow, maxFrameSize) {
		r.own.headers(s.id, true, fields...)
		r.completeLocked(s)
		r.releaseLocked(s)
		return
	}
	r.own.headers(s.id, false, append(fields, "content-length", strconv.Itoa(len(s.Problem)))...)
	s.answered = true
	r.refused.bodies = append(r.refused.bodies, s)
	r.sendBodiesLocked()
}

// sendBodiesLocked sends as many bodies as the client's window has room for.
func (r *Relay) sendBodiesLocked() {
	for len(r.refused.bodies) > 0 {
		s := r.refused.bodies[0]
		if size := int64(len(s.Problem)); r.refused.waiting[s.id] != nil {
			if size > r.window {
				return
			}
			r.window -= size
			r.debt += size
			r.own.body(s.id, s.Problem)
			r.completeLocked(s)
		}
		r.releaseLocked(s)
		r.refused.bodies[0] = nil
		r.refused.bodies = r.refused.bodies[1:]
	}
}

func (r *Relay) completeLocked(s *refusedStream) {
	if s.uploading {
		r.own.reset(s.id, http2.ErrCodeNo) // RFC 9113 section 8.1: stop sending, and keep the answer
	}
	delete(r.refused.waiting, s.id)
}

func (r *Relay) releaseLocked(s *refusedStream) {
	r.refused.reserved -= s.cost()
	r.guard.Release(s.cost())
}

func roundUp(d, unit time.Duration) string {
	return strconv.FormatInt(int64((d+unit-1)/unit), 10)
}
