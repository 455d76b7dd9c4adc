package limiter

import (
	"cmp"
	"encoding/gob"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"time"

	"egress-guard/userspace/wire/trace"
)

// A hand-over is a stream of gob values, which tolerate added fields. Any other
// change to the types in this file, or to those they hold, needs a new version,
// and TakeOver must go on reading the old ones.
//
//	old → new   greeting
//	old → new   parcel…   the counts at one instant, then the charges decided
//	                      since, up to a parcel marked Last
//	old → new   request   answered by a Verdict, any number of times
const handOverVersion = 1

// handOverTimeout is how long either agent waits for one message.
const handOverTimeout = 5 * time.Second

// SetPatience lengthens that wait for the counts themselves, which hold up no charge.
// It must come before HandOver and TakeOver.
func (t *Table) SetPatience(patience time.Duration) { t.patience = max(patience, handOverTimeout) }

const parcelLen = 4096

type greeting struct {
	Version int
	Now     instant
	Wall    time.Time // the same moment, to measure the time in transit
}

type parcel struct {
	Counters      []Counter // in the first parcel: what savedTrace's numbers mean
	Owners, Users []string
	Accounts      []savedAccount
	Traces        []savedTrace
	Journal       []request
	Last          bool
}

type savedAccount struct {
	Key    accountKey
	Counts account
}

type savedTrace struct {
	ID                   trace.ID
	Counter, Owner, User uint32
	Lifetime             tally
	Expires              instant
	Local                window
}

type request struct {
	Charge Charge
	Shared Shared
	At     instant // in a journal: when it was decided
}

// A successor is the table of the agent that takes over.
type successor struct {
	// Guarded by Table.mu. Until the successor has caught up, charges are
	// decided here and noted in the journal, so a slow one stalls nothing.
	journal  []request
	caughtUp bool

	mu       sync.Mutex // one message, or request and answer, at a time
	conn     net.Conn
	encoder  *gob.Encoder
	verdicts chan Verdict // closed when conn ends
}

// HandOver sends all counts to the table that calls TakeOver at the other end
// of conn, and from then on has that table decide its charges, so that the two
// admit one budget between them. It returns when conn ends, and closes it; the
// table then goes on from what it has itself admitted.
func (t *Table) HandOver(conn net.Conn) error {
	defer conn.Close()
	next := &successor{conn: conn, encoder: gob.NewEncoder(conn), verdicts: make(chan Verdict, 1)}
	defer close(next.verdicts)

	buffer := t.snapshotBuffer()
	t.mu.Lock()
	if t.successor != nil {
		t.mu.Unlock()
		return errors.New("hand over counts: another agent is taking them over")
	}
	hello, counts := greeting{handOverVersion, t.now(), time.Now()}, t.snapshot(buffer)
	t.successor = next
	t.mu.Unlock()
	defer func() {
		t.mu.Lock()
		t.successor = nil
		t.mu.Unlock()
	}()

	if err := t.sendCounts(next, hello, counts); err != nil {
		return fmt.Errorf("hand over counts: %w", err)
	}
	for decoder := gob.NewDecoder(conn); ; {
		var v Verdict
		if decoder.Decode(&v) != nil {
			return nil // however conn ended, the counts had been handed over
		}
		next.verdicts <- v
	}
}

// A snapshot is a copy of a table. It is a plain copy, to be put in order
// later, because charges wait while it is made.
type snapshot struct {
	first   parcel
	entries []entry // by slot
	heads   []slot  // of the queues
}

// snapshot copies the table. buffer should have room for its entries.
func (t *Table) snapshot(buffer []entry) snapshot {
	ts := &t.traces
	s := snapshot{entries: buffer[:0], first: parcel{
		Counters: slices.Clone(ts.counters.keys),
		Owners:   slices.Clone(ts.owners.keys),
		Users:    slices.Clone(ts.users.keys),
	}}
	for key, a := range t.accounts {
		s.first.Accounts = append(s.first.Accounts, savedAccount{key, *a})
	}
	for _, chunk := range ts.entries.chunks {
		s.entries = append(s.entries, chunk[:min(chunkLen, int(ts.len)+1-len(s.entries))]...)
	}
	for _, q := range ts.queues {
		s.heads = append(s.heads, q.head)
	}
	return s
}

// snapshotBuffer returns room for a snapshot, with its pages already touched.
func (t *Table) snapshotBuffer() []entry {
	buffer := make([]entry, t.Len()+chunkLen)
	for i := range buffer {
		buffer[i].next = 1
	}
	return buffer
}

func (t *Table) sendCounts(next *successor, hello greeting, counts snapshot) error {
	next.mu.Lock() // requests follow the last parcel
	defer next.mu.Unlock()
	if err := cmp.Or(next.send(hello, t.patience), next.send(counts.first, t.patience)); err != nil {
		return err
	}
	var part []savedTrace
	for _, s := range counts.heads {
		for s != 0 {
			e := &counts.entries[s]
			part = append(part, savedTrace{e.key.id, e.key.counter, e.owner, e.user, e.lifetime, e.expires, e.local})
			s = e.next
			if s == 0 || len(part) == parcelLen {
				if err := next.send(parcel{Traces: part}, t.patience); err != nil {
					return err
				}
				part = part[:0]
			}
		}
	}
	for last := false; !last; {
		t.mu.Lock()
		journal := next.journal
		last = len(journal) <= parcelLen
		next.journal, next.caughtUp = nil, last
		t.mu.Unlock()
		patience := t.patience
		if last { // charges wait for this one
			patience = handOverTimeout
		}
		if err := next.send(parcel{Journal: journal, Last: last}, patience); err != nil {
			return err
		}
	}
	return nil
}

// send writes one message. After a failure it closes conn, so all later sends fail too.
func (n *successor) send(message any, patience time.Duration) error {
	err := n.conn.SetWriteDeadline(time.Now().Add(patience))
	if err == nil {
		err = n.encoder.Encode(message)
	}
	if err != nil {
		n.conn.Close()
	}
	return err
}

func (n *successor) ask(r request) (v Verdict, ok bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.send(r, handOverTimeout) != nil {
		return v, false
	}
	select {
	case v, ok = <-n.verdicts:
	case <-time.After(handOverTimeout):
		n.conn.Close()
	}
	return v, ok
}

// askSuccessor has next decide a charge, or decides it here if next does not
// answer. The caller holds the lock, which is let go during the wait.
func (t *Table) askSuccessor(next *successor, c Charge, s Shared) Verdict {
	t.mu.Unlock()
	v, ok := next.ask(request{Charge: c, Shared: s})
	t.mu.Lock()
	at, now := t.locate(&c)
	if !ok {
		return t.decide(&c, &s, at, now)
	}
	s.Spent, s.RetryAfter = v.Spent, v.RetryAfter
	t.decide(&c, &s, at, now) // in case the successor dies
	return v
}
