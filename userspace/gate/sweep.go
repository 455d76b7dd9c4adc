package gate

import (
	"context"
	"errors"
	"maps"
	"time"

	"egress-guard/userspace/linux/sockets"
)

const sweepInterval = 2 * time.Second

// sweepSlots frees the slots whose sockets have ended without a record. That happens if the
// ring was crowded, if a closed socket timed out, or if the socket belongs to the kernel. A
// slot that is being given out can look dead, so a slot is freed only if two sweeps in a row
// find it dead.
func (g *Gate) sweepSlots(ctx context.Context) {
	var suspects map[uint32]uint64
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(sweepInterval):
		}
		g.catchUp() // records that are in no hurry have woken nobody
		g.sweepPlaces()
		g.sweepStandIns()
		dead, err := g.deadSlots()
		for index, socket := range dead {
			if suspects[index] == socket {
				err = errors.Join(err, g.freeDead(index, socket))
			}
		}
		suspects = dead
		if err != nil {
			g.warn("", "cannot free the slots of connections that have ended", err)
		}
	}
}

// deadSlots returns the socket of each slot that seems to be of no more use.
func (g *Gate) deadSlots() (map[uint32]uint64, error) {
	dead, watched := map[uint32]uint64{}, map[uint64]map[uint32]uint64{}
	for index, slot := range g.Datapath.UsedSlots() {
		switch netns := slot.Watched(); {
		case slot.Ended():
			dead[index] = slot.Socket()
		case netns != 0 && watched[netns] == nil:
			watched[netns] = map[uint32]uint64{index: slot.Socket()}
		case netns != 0:
			watched[netns][index] = slot.Socket()
		}
	}

	var errs []error
	for netns, slots := range watched {
		living, err := g.socketsIn(netns, sockets.Connected)
		errs = append(errs, err)
		if err == nil {
			maps.DeleteFunc(slots, func(_ uint32, socket uint64) bool { return living[socket] })
			maps.Copy(dead, slots)
		}
	}
	return dead, errors.Join(errs...)
}

// socketsIn returns the cookies of a namespace's sockets in some states. In one that
// has been let go nothing is held, so none of its sockets needs a slot.
func (g *Gate) socketsIn(netns uint64, states sockets.State) (map[uint64]bool, error) {
	n := g.namespaces.Hold(netns)
	if n == nil {
		return nil, nil
	}
	defer g.namespaces.Release(n)
	living := map[uint64]bool{}
	return living, n.Handle().Do(func() error {
		all, err := sockets.TCP(states)
		for _, socket := range all {
			living[socket.Cookie] = true
		}
		return err
	})
}

func (g *Gate) freeDead(index uint32, socket uint64) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.Datapath.Slot(index).Socket() != socket {
		return nil
	}
	if err := g.Datapath.Uncount(index); err != nil {
		return err
	}
	g.free(index, socket)
	return nil
}
