package http2

import (
	"time"

	"golang.org/x/net/http2"
)

// A drain takes the two steps of RFC 9113 section 6.8, so that no request is
// lost on its way: a GOAWAY that only warns, and after one round trip the real one.
type drainState struct {
	wanted  bool
	warned  *time.Timer // gives up on the round trip
	stopped bool        // no new streams
}

// roundTripWait is for clients that do not read an idle connection.
const roundTripWait = 2 * time.Second

var drainPing = [8]byte([]byte("eg-drain"))

func (d *drainState) stopTimer() {
	if d.warned != nil {
		d.warned.Stop()
	}
}

// Drain asks the client to go elsewhere, and ends the connection once the
// streams in flight have finished. A connection that has had no request yet
// gets to make its first. Drain does not block.
func (r *Relay) Drain() {
	r.update(func() {
		r.drain.wanted = true
		r.beginDrainLocked()
	})
}

func (r *Relay) beginDrainLocked() {
	if !r.drain.wanted || r.drain.warned != nil || r.streams.last == 0 {
		return
	}
	r.own.goAway(r.streams.limit, http2.ErrCodeNo, "")
	r.own.ping(drainPing)
	r.drain.warned = time.AfterFunc(roundTripWait, func() { r.update(r.stopNewStreamsLocked) })
}

func (r *Relay) stopNewStreamsLocked() {
	if r.drain.warned == nil || r.drain.stopped {
		return
	}
	r.drain.stopped = true
	r.streams.limit = min(r.streams.limit, r.streams.last)
	r.own.goAway(r.streams.limit, http2.ErrCodeNo, "")
}

func (r *Relay) endIfDrainedLocked() {
	if r.drain.stopped && !r.ending && len(r.streams.open) == 0 && len(r.refused.waiting) == 0 {
		r.endLocked()
	}
}
