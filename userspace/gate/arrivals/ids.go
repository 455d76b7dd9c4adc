package arrivals

import (
	"encoding/binary"
	"slices"
	"time"

	"egress-guard/userspace/wire/trace"
)

const (
	// Retention is how long an id counts as received after it last arrived or
	// was last used. It is also how long an unread request can matter.
	Retention = 5 * time.Minute

	// MaxIDs is how many ids are remembered for one function.
	MaxIDs = 1 << 22

	generationSpan = time.Minute
	generationSize = 1 << 14
)

// A generation holds ids that are forgotten together, so no id needs a time of its own. Once
// it is full it keeps only a four-byte fingerprint of each. A full set therefore mistakes
// one made-up id in a thousand for a received one. It never mistakes a received id for a
// made-up one.
type generation struct {
	ids          map[trace.ID]struct{} // nil once it is closed
	fingerprints []uint32              // in order
	expires      time.Time
}

// fingerprint is part of the snapshot format.
func fingerprint(id trace.ID) uint32 {
	const odd = 0x9e3779b97f4a7c15
	return uint32((binary.BigEndian.Uint64(id[:])*odd + binary.BigEndian.Uint64(id[8:])) * odd >> 32)
}

func (g *generation) close() {
	g.fingerprints = slices.Grow(g.fingerprints, len(g.ids))
	for id := range g.ids {
		g.fingerprints = append(g.fingerprints, fingerprint(id))
	}
	slices.Sort(g.fingerprints)
	g.ids = nil
}

func (g *generation) has(id trace.ID) bool {
	_, found := g.ids[id]
	if !found {
		_, found = slices.BinarySearch(g.fingerprints, fingerprint(id))
	}
	return found
}

// idSet remembers each id for Retention, and for up to generationSpan more. Past
// MaxIDs it forgets those that have been idle for longest.
type idSet struct {
	generations []generation // oldest first
}

func (s *idSet) add(id trace.ID, now time.Time) {
	last := s.newest()
	if last == nil || last.ids == nil || len(last.ids) >= generationSize || last.expires.Before(now.Add(Retention)) {
		var ids map[trace.ID]struct{}
		if last != nil && len(last.ids) >= generationSize {
			ids = last.ids // the next is likely to fill up too
			last.close()
			clear(ids)
		} else {
			ids = map[trace.ID]struct{}{}
		}
		s.makeRoom()
		s.generations = append(s.generations, generation{ids: ids, expires: now.Add(Retention + generationSpan)})
	}
	s.newest().ids[id] = struct{}{}
}

func (s *idSet) newest() *generation {
	if s.empty() {
		return nil
	}
	return &s.generations[len(s.generations)-1]
}

// makeRoom drops the oldest generations until another one fits.
func (s *idSet) makeRoom() {
	for s.len()+generationSize > MaxIDs {
		s.generations = slices.Delete(s.generations, 0, 1)
	}
}

// insert adds a generation of another agent's.
func (s *idSet) insert(g generation) {
	s.makeRoom()
	at := len(s.generations)
	for at > 0 && s.generations[at-1].expires.After(g.expires) {
		at--
	}
	s.generations = slices.Insert(s.generations, at, g)
}

// isRecent is a quick test for an id that needs no renewing.
func (s *idSet) isRecent(id trace.ID, now time.Time) bool {
	last := s.newest()
	return last != nil && !last.expires.Before(now.Add(Retention)) && last.has(id)
}

// renew reports whether id is remembered, and if so starts its time anew.
func (s *idSet) renew(id trace.ID, now time.Time) bool {
	for i, g := range slices.Backward(s.generations) {
		if !now.Before(g.expires) || !g.has(id) {
			continue
		}
		nextToGo := i < len(s.generations)-MaxIDs/generationSize/2
		if nextToGo || g.expires.Before(now.Add(Retention)) {
			delete(g.ids, id)
			s.add(id, now)
		}
		return true
	}
	return false
}

func (s *idSet) expire(now time.Time) {
	s.generations = slices.DeleteFunc(s.generations, func(g generation) bool {
		return !now.Before(g.expires)
	})
}

func (s *idSet) empty() bool { return len(s.generations) == 0 }

func (s *idSet) len() (n int) {
	for _, g := range s.generations {
		n += len(g.ids) + len(g.fingerprints)
	}
	return n
}
