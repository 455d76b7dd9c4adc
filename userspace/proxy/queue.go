package proxy

import (
	"slices"
	"sync"
	"sync/atomic"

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
	waiting        atomic.Bool // the client's goroutine wants to hear of the next pop

	mu     sync.Mutex
	marked []markedRequest // those that are not http1.AskedPlain, oldest first
}

type markedRequest struct {
	number uint64
	asked  http1.Asked
}

// push must come before the request is written. It reports whether the queue is full.
func (q *queue) push(asked http1.Asked) (full bool) {
	if asked != http1.AskedPlain {
		q.mu.Lock()
		q.marked = append(q.marked, markedRequest{q.sent.Load(), asked})
		full = len(q.marked) >= maxMarked
		q.mu.Unlock()
	}
	q.sent.Add(1)
	return full
}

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
