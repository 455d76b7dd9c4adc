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
	// Each bucket lists the first sightings of its traces. Most are empty, so that a new trace
	// is seldom compared with a sighting that has left the cache.
	buckets [8 * maxSightings]*sighting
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
	seen.sibling = *link
	if head := *link; head != nil {
		head.replaceBy(seen)
	} else {
		setLink(link, seen)
	}
}

// remove need not search for a first sighting, whose bucket has mostly left the cache.
func (x *index) remove(seen *sighting) {
	switch {
	case seen.link == nil:
		before := x.first(seen.id)
		for before.sibling != seen {
			before = before.sibling
		}
		before.sibling = seen.sibling
	case seen.sibling != nil:
		seen.replaceBy(seen.sibling)
	default:
		setLink(seen.link, seen.nextTrace)
		seen.link, seen.nextTrace = nil, nil
	}
}

func (x *index) moveFirst(seen *sighting) {
	if seen.link == nil {
		x.remove(seen)
		x.add(seen)
	}
}

// replaceBy gives a first sighting's place in its bucket to another.
func (seen *sighting) replaceBy(other *sighting) {
	setLink(seen.link, other)
	setLink(&other.nextTrace, seen.nextTrace)
	seen.link, seen.nextTrace = nil, nil
}

func setLink(link **sighting, to *sighting) {
	*link = to
	if to != nil {
		to.link = link
	}
}
