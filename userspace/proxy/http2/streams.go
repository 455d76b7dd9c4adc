package http2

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

	places    map[uint32]Place // of open streams whose final head has not come
	abandoned bool             // one direction has ended, so no stream keeps a place
}

// hold keeps a stream's place, which may be nil, for as long as the stream waits.
func (t *streamTable) hold(id uint32, place Place) {
	if place == nil {
		return
	}
	if state, open := t.open[id]; !open || state&responseBegun != 0 || t.abandoned {
		place.Return()
		return
	}
	if t.places == nil {
		t.places = make(map[uint32]Place)
	}
	t.places[id] = place
}

func (t *streamTable) returnPlace(id uint32) {
	if place := t.places[id]; place != nil {
		delete(t.places, id)
		place.Return()
	}
}

// abandon returns the places of all streams, later ones included.
func (t *streamTable) abandon() {
	t.abandoned = true
	for id := range t.places {
		t.returnPlace(id)
	}
}

func (t *streamTable) close(id uint32) {
	delete(t.open, id)
	t.returnPlace(id)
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
	if add == responseEnded {
		t.returnPlace(id)
	}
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
		for id := range t.open {
			if isClients(id) && id > limit {
				t.close(id)
			}
		}
	}
}

func isClients(id uint32) bool { return id%2 == 1 }
