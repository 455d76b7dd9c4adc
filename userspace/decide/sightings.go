package decide

import (
	"hash/maphash"
	"sync"
	"sync/atomic"
	"time"

	"egress-guard/userspace/decide/callgraph"
	"egress-guard/userspace/wire/trace"
)

const (
	// maxSightings bounds the node's memory of who saw which trace, to about 10 MiB.
	maxSightings = 1 << 15
	// spareBatch sightings are allocated at a time.
	spareBatch = 128
	// surveyEvery is how many evictions may pass before the longest queue is
	// looked for afresh.
	surveyEvery = 256
)

// sightings remembers which function received or sent which trace.
//
// Each function has two queues: one for traces that have been charged on
// arrival, and one for the rest. When the memory is full the longest queue gives
// up its oldest. So a flood pushes out only its own kind at its own function,
// and a function that sees no traces takes no room.
type sightings struct {
	epoch time.Time
	// expectUntil is the time after which no arrival can be a charge.
	expectUntil atomic.Int64

	mu sync.Mutex // also guards every party, sighting and unreadHost
	// turn numbers arrivals and unread sends, which a clock could not order.
	turn      uint64
	parties   map[partyKey]*party
	byTrace   index // the last to receive it first
	count     int
	spare     *sighting // linked by sibling
	longest   *queue
	evictions int
}

type partyKey struct{ function, scope string }

// A party is a function within one tenant, which is the scope of its policy: a namespace for
// pods. It exists while a Caller is bound to it.
type party struct {
	partyKey
	callers    int
	latest     *binding
	longestTTL time.Duration

	fresh, charged queue
	hasReceived    bool
	receivedAt     time.Duration

	hosts []*unreadHost
	// sentTurn is that of the last unread send that matched a rule.
	sentTurn uint64

	untraced untracedCalls
}

// A sighting records whether one party has received or sent one trace.
type sighting struct {
	id      trace.ID
	party   *party
	sibling *sighting // the next of the same trace
	// These two are nil unless it is the first of its trace.
	nextTrace *sighting  // in the same bucket of the index
	link      **sighting // what points to it there

	queue        *queue
	older, newer *sighting
	touchedAt    time.Duration

	// The turns are those of the first and the last arrival, or 0 if none came.
	firstTurn, lastTurn uint64
	receivedAt          time.Duration
	// address is that of the last arrival. paidFor counts the arrivals at that address which
	// were charged, and which the function has not passed on yet.
	address address
	paidFor uint16
	// entered counts the arrivals from outside the network namespace that no sidecar has
	// passed on yet. entry and entryPort are the cgroup and the port of the last one.
	entered   uint16
	entryPort uint16
	entry     *callgraph.Source

	vouchers vouchers
}

func (seen *sighting) received() bool { return seen.firstTurn != 0 }

func newSightings() *sightings {
	return &sightings{epoch: time.Now(), parties: map[partyKey]*party{}, byTrace: index{seed: maphash.MakeSeed()}, longest: &queue{}}
}

func (s *sightings) now() time.Duration { return time.Since(s.epoch) }

func (s *sightings) expect(until time.Duration) {
	if int64(until) > s.expectUntil.Load() {
		s.expectUntil.Store(int64(until))
	}
}

// join sets the party of a new binding, which must later part from it.
func (s *sightings) join(b *binding) {
	s.mu.Lock()
	defer s.mu.Unlock()
	key := partyKey{b.Function, b.Scope}
	p := s.parties[key]
	if p == nil {
		p = &party{partyKey: key}
		s.parties[key] = p
	}
	p.callers++
	b.party, p.latest = p, b
	for _, rule := range b.Policy.Rules {
		p.longestTTL = max(p.longestTTL, rule.TTL)
	}
}

func (s *sightings) part(p *party) {
	s.mu.Lock()
	defer s.mu.Unlock()
	p.callers--
	if p.callers > 0 {
		return
	}
	delete(s.parties, p.partyKey)
	for _, q := range p.queues() {
		for q.oldest != nil {
			s.putSpare(s.forget(q.oldest))
		}
	}
}

func (p *party) queues() [2]*queue { return [2]*queue{&p.fresh, &p.charged} }

func (s *sightings) find(p *party, id trace.ID) *sighting {
	seen := s.byTrace.first(id)
	for seen != nil && seen.party != p {
		seen = seen.sibling
	}
	return seen
}

// touch returns a party's sighting of a trace, made if need be, as the newest
// of its queue. It returns nil if the party has gone.
func (s *sightings) touch(p *party, id trace.ID, now time.Duration) *sighting {
	if p.callers == 0 {
		return nil
	}
	seen, q := s.find(p, id), &p.fresh
	if seen != nil {
		q = seen.queue
		q.remove(seen)
	} else {
		seen = s.makeRoom(p, now)
		*seen = sighting{}
		seen.id, seen.party = id, p
		s.byTrace.add(seen)
		s.count++
	}
	seen.touchedAt = now
	q.push(seen)
	return seen
}

// promote moves a sighting out of reach of a flood of new traces.
func (s *sightings) promote(seen *sighting) {
	seen.queue.remove(seen)
	seen.party.charged.push(seen)
}

// makeRoom returns a sighting to use. It prefers an expired one of the party's, and then a
// new one. If the memory is full, it takes the oldest of the longest queue.
func (s *sightings) makeRoom(p *party, now time.Duration) *sighting {
	for _, q := range p.queues() {
		if q.oldest != nil && now-q.oldest.touchedAt >= max(p.longestTTL, voucherLife) {
			return s.forget(q.oldest)
		}
	}
	if s.count < maxSightings {
		return s.takeSpare()
	}
	if s.evictions%surveyEvery == 0 || s.longest.length < maxSightings/(4*len(s.parties))+1 {
		for _, other := range s.parties {
			s.compete(other)
		}
	}
	s.evictions++
	s.compete(p)
	return s.forget(s.longest.oldest)
}

func (s *sightings) takeSpare() *sighting {
	if s.spare == nil {
		batch := make([]sighting, spareBatch)
		for i := range batch {
			s.putSpare(&batch[i])
		}
	}
	seen := s.spare
	s.spare = seen.sibling
	return seen
}

func (s *sightings) putSpare(seen *sighting) {
	*seen = sighting{sibling: s.spare}
	s.spare = seen
}

func (s *sightings) compete(p *party) {
	for _, q := range p.queues() {
		if q.length > s.longest.length {
			s.longest = q
		}
	}
}

func (s *sightings) forget(seen *sighting) *sighting {
	seen.queue.remove(seen)
	s.count--
	s.byTrace.remove(seen)
	return seen
}

// A queue holds sightings in the order of their last use. Unlike a
// container/list, it allocates nothing.
type queue struct {
	oldest, newest *sighting
	length         int
}

func (q *queue) push(seen *sighting) {
	seen.queue, seen.older, seen.newer = q, q.newest, nil
	if q.newest == nil {
		q.oldest = seen
	} else {
		q.newest.newer = seen
	}
	q.newest = seen
	q.length++
}

func (q *queue) remove(seen *sighting) {
	if seen.older == nil {
		q.oldest = seen.newer
	} else {
		seen.older.newer = seen.newer
	}
	if seen.newer == nil {
		q.newest = seen.older
	} else {
		seen.newer.older = seen.older
	}
	q.length--
}
