package arrivals

import (
	"slices"
	"time"

	"egress-guard/userspace/wire/trace"
)

const (
	// Retention is how long an id counts as received after it last arrived or
	// was last used. It is also how long an unread request can matter.
	Retention = 5 * time.Minute

	// MaxIDs is how many ids are remembered for one function.
	MaxIDs = 1 << 18

	generationSpan = time.Minute
	generationSize = MaxIDs / 16
)

// A generation holds ids that are forgotten together. Dropping a whole map
// needs no sweep and no time per id, and gives its memory back.
type generation struct {
	ids     map[trace.ID]struct{}
	expires time.Time
}

// idSet remembers each id for Retention, and for up to generationSpan more.
type idSet struct {
	generations []generation // oldest first
	// missingUntil is when the last of the ids dropped for room would have
	// been forgotten anyway.
	missingUntil time.Time
}

func (s *idSet) add(id trace.ID, now time.Time) {
	last := len(s.generations) - 1
	if last < 0 || len(s.generations[last].ids) >= generationSize ||
		s.generations[last].expires.Before(now.Add(Retention)) {
		s.insert(generation{map[trace.ID]struct{}{}, now.Add(Retention + generationSpan)})
	}
	s.generations[len(s.generations)-1].ids[id] = struct{}{}
}

// insert adds a generation, and drops the oldest ones to leave it room to fill.
func (s *idSet) insert(g generation) {
	for len(s.generations) > 0 && s.len()+generationSize > MaxIDs {
		if dropped := s.generations[0]; len(dropped.ids) > 0 && dropped.expires.After(s.missingUntil) {
			s.missingUntil = dropped.expires
		}
		s.generations = slices.Delete(s.generations, 0, 1)
	}
	at := len(s.generations)
	for at > 0 && s.generations[at-1].expires.After(g.expires) {
		at--
	}
	s.generations = slices.Insert(s.generations, at, g)
}

// renew reports whether id is remembered, and if so starts its time anew.
func (s *idSet) renew(id trace.ID, now time.Time) bool {
	for _, g := range slices.Backward(s.generations) {
		if _, ok := g.ids[id]; !ok || !now.Before(g.expires) {
			continue
		}
		if g.expires.Before(now.Add(Retention)) {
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
		n += len(g.ids)
	}
	return n
}
