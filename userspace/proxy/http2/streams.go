package http2

import "maps"

// streamCost is about what a map spends on one open stream.
const streamCost = 32

type streamState uint8

const (
	requestEnded streamState = 1 << iota
	responseBegun
	responseEnded
)

// A streamTable knows the streams that are open between client and server.
type streamTable struct {
	open map[uint32]streamState
	// last is the highest id that the client has used. Streams above limit come
	// after a GOAWAY.
	last, limit uint32
	// reserved covers the table at its largest, since a map never shrinks.
	reserved int
}

// makeRoom reports whether the function can afford one more stream.
func (t *streamTable) makeRoom(guard Guard) bool {
	const step = 32 * streamCost
	if len(t.open)*streamCost >= t.reserved {
		if !guard.Reserve(step) {
			return false
		}
		t.reserved += step
	}
	return true
}

// advance adds to the state of a stream, and forgets it once it has closed.
func (t *streamTable) advance(id uint32, add streamState) {
	state, ok := t.open[id]
	switch state |= add; {
	case state&requestEnded != 0 && state&responseEnded != 0:
		delete(t.open, id)
	case ok:
		t.open[id] = state
	}
}

// lowerLimit takes note of the server's GOAWAY. The streams above it end
// without any frame.
func (t *streamTable) lowerLimit(limit uint32) {
	if limit < t.limit {
		t.limit = limit
		maps.DeleteFunc(t.open, func(id uint32, _ streamState) bool { return isClients(id) && id > limit })
	}
}

func isClients(id uint32) bool { return id%2 == 1 }
