package decide

import (
	"hash/maphash"

	"egress-guard/userspace/wire/trace"
)

// An index finds the sightings of a trace. Nearly every arrival adds one trace
// and drops another, which costs a Go map several times as much as it does
// these fixed buckets.
type index struct {
	seed maphash.Seed // secret, because outside callers choose the ids
	// Each bucket lists the first sightings of its traces.
	buckets [2 * maxSightings]*sighting
}

// link returns the pointer to a trace's first sighting, which is nil if it has none.
func (x *index) link(id trace.ID) **sighting {
	link := &x.buckets[maphash.Bytes(x.seed, id[:])%uint64(len(x.buckets))]
	for *link != nil && (*link).id != id {
		link = &(*link).nextTrace
	}
	return link
}

// first returns the head of a trace's sightings, which go on by sibling.
func (x *index) first(id trace.ID) *sighting { return *x.link(id) }

// add puts a sighting at the head of its trace's.
func (x *index) add(seen *sighting) {
	link := x.link(seen.id)
	seen.sibling, seen.nextTrace = *link, nil
	if *link != nil {
		seen.nextTrace = (*link).nextTrace
	}
	*link = seen
}

func (x *index) remove(seen *sighting) {
	link := x.link(seen.id)
	switch before := *link; {
	case before != seen:
		for before.sibling != seen {
			before = before.sibling
		}
		before.sibling = seen.sibling
	case seen.sibling != nil:
		*link, seen.sibling.nextTrace = seen.sibling, seen.nextTrace
	default:
		*link = seen.nextTrace
	}
}

func (x *index) moveFirst(seen *sighting) {
	if x.first(seen.id) != seen {
		x.remove(seen)
		x.add(seen)
	}
}
