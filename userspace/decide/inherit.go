package decide

import (
	"math"
	"sync"

	"egress-guard/userspace/limiter"
	"egress-guard/userspace/wire/trace"
)

// Served knows the inbound requests that functions are serving.
type Served interface {
	// Inherit is told of a function's call that shows no trace. It appends the traces that
	// the call may be charged to, oldest first, and none if an untraced request could have
	// caused it. It may block briefly.
	Inherit(traces []trace.ID, function string, url []byte) []trace.ID
	// Unanswered returns how many requests a function has not begun to answer. It may block briefly.
	Unanswered(function string) int
}

// heirs counts a function's calls that have inherited a trace and are not charged yet.
// Calls that are made at once would otherwise all choose the same trace.
type heirs struct {
	mu      sync.Mutex
	pending map[trace.ID]int64
	traces  []trace.ID // for the next choice to use again
}

// inherit returns the trace with the most budget left among those that a function is
// serving, or the zero ID. Among equals it takes the oldest, because that request is likely
// to end first. Once the call is charged, [heirs.charged] must follow.
func (g *Guard) inherit(b *binding, charge limiter.Charge, url []byte) (best trace.ID) {
	if g.options.Served == nil {
		return best
	}
	h := &b.function.heirs
	h.mu.Lock()
	defer h.mu.Unlock()
	h.traces = g.options.Served.Inherit(h.traces[:0], b.Function, url)

	most, mostCharged := int64(math.MinInt64), int64(math.MinInt64)
	for _, charge.Trace = range h.traces {
		room, untouched := g.options.Limiter.Room(charge)
		pending := h.pending[charge.Trace]
		// A pending call may have been charged already, and so be subtracted twice. In a
		// tie, the trace with more room in the limiter wins.
		if room-pending > most || room-pending == most && room > mostCharged {
			best, most, mostCharged = charge.Trace, room-pending, room
		}
		if untouched && pending == 0 {
			break
		}
	}
	if best.IsZero() {
		return best
	}
	if h.pending == nil {
		h.pending = make(map[trace.ID]int64)
	}
	h.pending[best]++
	return best
}

func (h *heirs) charged(id trace.ID) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.pending[id]--
	if h.pending[id] == 0 {
		delete(h.pending, id)
	}
}
