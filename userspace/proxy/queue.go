package proxy

import (
	"slices"
	"sync"
	"sync/atomic"

	"egress-guard/userspace/decide"
	"egress-guard/userspace/wire/http1"
)

// maxMarked bounds the unanswered requests that the queue must remember. Past
// it, the client is not read until they are answered.
const maxMarked = 256

// queue is the requests that were forwarded and are not yet answered. The
// client's goroutine pushes, and the upstream's pops. Most requests need only
// be counted, so a pipeline of any depth takes no room.
type queue struct {
	sent, answered atomic.Uint64
	lastDeclined   atomic.Uint64 // the number, from 1, of the last request whose offer to switch protocols was declined
	waiting        atomic.Bool   // the client's goroutine wants to hear of the next pop

	mu     sync.Mutex
	marked []markedRequest // those that are not http1.AskedPlain, oldest first
	// claimed says that the client has made a further request, which is being
	// decided or awaits a reply of the proxy's own.
	claimed   bool
	sealed    bool // no further request will be taken
	places    decide.Places
	abandoned bool // one direction has ended, so no request keeps a place
}

type markedRequest struct {
	number uint64
	asked  http1.Asked
}

// claim must come before a request is decided, and keeps the queue from being
// sealed until push or release. It reports false if that is too late.
func (q *queue) claim() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.claimed = !q.sealed
	return q.claimed
}

// release ends the claim of a request that the server will not answer.
func (q *queue) release() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.claimed = false
}

// push must come before the request is written. It reports whether the queue is full.
func (q *queue) push(asked http1.Asked, place decide.Place) (full bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if asked != http1.AskedPlain {
		q.marked = append(q.marked, markedRequest{q.sent.Load(), asked})
		full = len(q.marked) >= maxMarked
	}
	q.sent.Add(1)
	q.claimed = false
	q.places.Add(place)
	if q.abandoned {
		q.places.ReturnAll()
	}
	return full
}

// headCame returns the place of the oldest request.
func (q *queue) headCame() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.places.KeepNewest(q.sent.Load() - q.answered.Load() - 1)
}

// abandon returns the places of all requests, later ones included.
func (q *queue) abandon() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.abandoned = true
	q.places.ReturnAll()
}

// pipelined reports whether the client has made a request after the oldest.
func (q *queue) pipelined() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.pipelinedLocked()
}

func (q *queue) pipelinedLocked() bool { return q.claimed || q.sent.Load()-q.answered.Load() > 1 }

// seal makes the oldest request the last, and reports false if another has followed it.
func (q *queue) seal() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.sealed = !q.pipelinedLocked()
	return q.sealed
}

func (q *queue) isSealed() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.sealed
}

// decline notes that the response to the oldest request does not switch protocols.
func (q *queue) decline() { q.lastDeclined.Store(q.answered.Load() + 1) }

// declined reports whether decline was called for the newest request.
func (q *queue) declined() bool { return q.lastDeclined.Load() == q.sent.Load() }

// oldest returns the kind of the request that is to be answered next.
func (q *queue) oldest() (_ http1.Asked, ok bool) {
	number := q.answered.Load()
	if number == q.sent.Load() {
		return 0, false
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.marked) > 0 && q.marked[0].number == number {
		return q.marked[0].asked, true
	}
	return http1.AskedPlain, true
}

// pop must come after the response is written. It reports whether the client's
// goroutine is to be woken.
func (q *queue) pop(asked http1.Asked) (wake bool) {
	if asked != http1.AskedPlain {
		q.mu.Lock()
		q.marked = slices.Delete(q.marked, 0, 1)
		q.mu.Unlock()
	}
	q.answered.Add(1)
	return q.waiting.Load() && q.waiting.Swap(false)
}

// within reports whether at most n requests are unanswered. If not, the next
// pop asks for a wake.
func (q *queue) within(n uint64) bool {
	if q.sent.Load()-q.answered.Load() <= n {
		return true
	}
	q.waiting.Store(true)
	return q.sent.Load()-q.answered.Load() <= n
}
