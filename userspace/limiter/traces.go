package limiter

import (
	"hash/maphash"
	"math/bits"
	"time"

	"egress-guard/userspace/wire/trace"
)

// A slot is an entry's place in traces.entries, from 1; 0 is none.
type slot = uint32

type traceKey struct {
	id      trace.ID
	counter uint32 // in traces.counters
}

// An entry holds the counts of one trace under one counter, in 80 bytes.
type entry struct {
	key        traceKey
	owner      uint32 // in traces.owners: the function whose share it takes up
	user       uint32 // in traces.users: the last function to use it
	chain      slot   // the next in its bucket
	prev, next slot   // in its queue
	lifetime   tally
	expires    instant
	local      window
}

// A queue lists the entries that are held equally long after their last
// request. It is therefore in order of expiry.
type queue struct{ head, tail slot }

// traces is a hash table of entries in which every operation takes bounded time.
//
// Entries are dense: the last one fills the hole that a removal leaves, so the
// tail of the array can be given back. The index grows and shrinks by one
// bucket with each entry (linear hashing), so nothing is ever rehashed at once.
type traces struct {
	len     uint32
	entries *array[entry]
	buckets *array[slot] // len+1 of them
	seed    maphash.Seed // random: functions choose their trace ids
	queues  map[time.Duration]*queue

	counters      interner[Counter]
	owners, users interner[string]
}

func newTraces() traces {
	return traces{
		entries: newArray[entry](),
		buckets: newArray[slot](),
		seed:    maphash.MakeSeed(),
		queues:  make(map[time.Duration]*queue),
	}
}

// find returns the slot of a trace, live or expired. Any removal invalidates it.
func (ts *traces) find(id trace.ID, c Counter) slot {
	counter, ok := ts.counters.find(c)
	if !ok {
		return 0
	}
	key := traceKey{id, counter}
	s := *ts.bucket(key)
	for s != 0 && ts.entries.at(s).key != key {
		s = ts.entries.at(s).chain
	}
	return s
}

// insert adds an entry, which the caller must enqueue. It returns 0 if there is
// no memory.
func (ts *traces) insert(id trace.ID, c Counter, function string) slot {
	s := ts.len + 1
	if !ts.entries.reach(s) || !ts.buckets.reach(s) {
		return 0
	}
	ts.len = s
	*ts.buckets.at(s) = 0
	ts.rehash(parent(s))
	*ts.entries.at(s) = entry{
		key:   traceKey{id, ts.counters.acquire(c)},
		owner: ts.owners.acquire(function),
		user:  ts.users.acquire(function),
	}
	ts.link(s)
	return s
}

func (ts *traces) remove(s slot) {
	e := ts.entries.at(s)
	ts.dequeue(s)
	*ts.linkTo(s) = e.chain
	ts.counters.release(e.key.counter)
	ts.owners.release(e.owner)
	ts.users.release(e.user)

	last := ts.len
	if s != last {
		*ts.linkTo(last) = s
		*e = *ts.entries.at(last)
		q := ts.queueOf(e)
		*ts.after(q, e.prev), *ts.before(q, e.next) = s, s
	}
	ts.len--
	ts.rehash(last)
}

// expired returns an entry that has expired by now, or 0.
func (ts *traces) expired(now instant) slot {
	for hold, q := range ts.queues {
		if q.head == 0 {
			delete(ts.queues, hold)
		} else if ts.entries.at(q.head).expires <= now {
			return q.head
		}
	}
	return 0
}

// trim gives back some unused memory, and reports whether there was any.
func (ts *traces) trim() bool {
	return ts.entries.trim(ts.len) || ts.buckets.trim(ts.len)
}

func (ts *traces) setUser(e *entry, function string) {
	if ts.users.keys[e.user] != function {
		ts.users.release(e.user)
		e.user = ts.users.acquire(function)
	}
}

// parent returns the bucket that bucket b > 0 is split from.
func parent(b uint32) uint32 {
	return b &^ (1 << (bits.Len32(b) - 1))
}

func (ts *traces) bucket(key traceKey) *slot {
	b := uint32(maphash.Comparable(ts.seed, key)) & (1<<bits.Len32(ts.len) - 1)
	if b > ts.len {
		b = parent(b)
	}
	return ts.buckets.at(b)
}

// rehash moves the entries of bucket b to where they now belong.
func (ts *traces) rehash(b uint32) {
	s := *ts.buckets.at(b)
	*ts.buckets.at(b) = 0
	for s != 0 {
		next := ts.entries.at(s).chain
		ts.link(s)
		s = next
	}
}

func (ts *traces) link(s slot) {
	e := ts.entries.at(s)
	head := ts.bucket(e.key)
	e.chain, *head = *head, s
}

// linkTo returns the link in s's bucket that leads to it.
func (ts *traces) linkTo(s slot) *slot {
	link := ts.bucket(ts.entries.at(s).key)
	for *link != s {
		link = &ts.entries.at(*link).chain
	}
	return link
}

func (ts *traces) hold(e *entry) time.Duration {
	return ts.counters.keys[e.key.counter].Hold(e.local.Marks&waiting != 0)
}

func (ts *traces) queueOf(e *entry) *queue {
	hold := ts.hold(e)
	q := ts.queues[hold]
	if q == nil {
		q = new(queue)
		ts.queues[hold] = q
	}
	return q
}

// enqueue appends s to its queue. Its waiting mark must not change while there.
func (ts *traces) enqueue(s slot) {
	e := ts.entries.at(s)
	q := ts.queueOf(e)
	e.prev, e.next = q.tail, 0
	*ts.after(q, q.tail) = s
	q.tail = s
}

func (ts *traces) dequeue(s slot) {
	e := ts.entries.at(s)
	q := ts.queueOf(e)
	*ts.after(q, e.prev), *ts.before(q, e.next) = e.next, e.prev
}

// after returns the forward link of s, or the head of q for no slot.
func (ts *traces) after(q *queue, s slot) *slot {
	if s == 0 {
		return &q.head
	}
	return &ts.entries.at(s).next
}

// before returns the backward link of s, or the tail of q for no slot.
func (ts *traces) before(q *queue, s slot) *slot {
	if s == 0 {
		return &q.tail
	}
	return &ts.entries.at(s).prev
}
