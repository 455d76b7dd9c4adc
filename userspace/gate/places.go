package gate

import (
	"egress-guard/userspace/decide"
	"egress-guard/userspace/linux/sockets"
)

// awaiting keeps the places that a connection's calls hold in a concurrent budget, while the
// gate keeps nothing else of that connection. The places cannot be kept in the slot, because
// the slot outlives the agent that counts them.
type awaiting struct {
	places        decide.Places
	socket, netns uint64
	swept         bool // a sweep has seen these calls wait
}

// parkPlaces keeps a connection's places until its next record.
func (g *Gate) parkPlaces(c *connection) {
	if c.Places.Len() > 0 {
		g.awaiting[c.latest.Slot] = awaiting{places: c.Places.Take(), socket: c.latest.Socket, netns: c.latest.Netns}
	}
}

// unparkPlaces hands out the places that a slot has, if any.
func (g *Gate) unparkPlaces(index uint32) decide.Places {
	parked, ok := g.awaiting[index]
	if ok {
		delete(g.awaiting, index)
	}
	return parked.places
}

// returnPlaces gives back the places that a slot has, if any.
func (g *Gate) returnPlaces(index uint32) {
	places := g.unparkPlaces(index)
	places.ReturnAll()
	if c := g.busy[index]; c != nil {
		c.Places.ReturnAll()
	}
}

// sweepPlaces returns the places of calls that have ended without a record. The kernel
// has given their connection up, or the server has closed or reset it and the function
// keeps the socket. A call whose socket cannot be looked for counts as ended too.
func (g *Gate) sweepPlaces() {
	for netns, slots := range g.longWaits() {
		open, _ := g.socketsIn(netns, sockets.Established)
		g.mu.Lock()
		for index, socket := range slots {
			slot := g.Datapath.Slot(index)
			if slot.Socket() == socket && (!open[socket] || !slot.Mode().Holds()) {
				g.returnPlaces(index)
			}
		}
		g.mu.Unlock()
	}
}

// longWaits returns, by namespace and slot, the sockets with places that have had no
// record since the last sweep, and those that are busy.
func (g *Gate) longWaits() map[uint64]map[uint32]uint64 {
	found := map[uint64]map[uint32]uint64{}
	add := func(netns uint64, index uint32, socket uint64) {
		if found[netns] == nil {
			found[netns] = map[uint32]uint64{}
		}
		found[netns][index] = socket
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	for index, parked := range g.awaiting {
		if parked.swept {
			add(parked.netns, index, parked.socket)
		}
		parked.swept = true
		g.awaiting[index] = parked
	}
	for index, c := range g.busy {
		if c.Places.Len() > 0 {
			add(c.latest.Netns, index, c.latest.Socket)
		}
	}
	return found
}
