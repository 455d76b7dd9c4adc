package limiter

import (
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"time"

	"egress-guard/userspace/trace"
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

	t.mu.Lock()
	if t.successor != nil {
		t.mu.Unlock()
		return errors.New("hand over counts: another agent is taking them over")
	}
	hello, counts := greeting{handOverVersion, t.now(), time.Now()}, t.snapshot()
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

func (t *Table) snapshot() parcel {
	ts := &t.traces
	p := parcel{
		Counters: slices.Clone(ts.counters.keys),
		Owners:   slices.Clone(ts.owners.keys),
		Users:    slices.Clone(ts.users.keys),
		Traces:   make([]savedTrace, 0, ts.len),
	}
	for key, a := range t.accounts {
		p.Accounts = append(p.Accounts, savedAccount{key, *a})
	}
	for _, q := range ts.queues {
		for s := q.head; s != 0; s = ts.entries.at(s).next {
			e := ts.entries.at(s)
			p.Traces = append(p.Traces, savedTrace{e.key.id, e.key.counter, e.owner, e.user, e.lifetime, e.expires, e.local})
		}
	}
	return p
}

func (t *Table) sendCounts(next *successor, hello greeting, counts parcel) error {
	next.mu.Lock() // requests follow the last parcel
	defer next.mu.Unlock()
	saved := counts.Traces
	counts.Traces = nil
	if err := errors.Join(next.send(hello), next.send(counts)); err != nil {
		return err
	}
	for part := range slices.Chunk(saved, parcelLen) {
		if err := next.send(parcel{Traces: part}); err != nil {
			return err
		}
	}
	for last := false; !last; {
		t.mu.Lock()
		journal := next.journal
		last = len(journal) <= parcelLen
		next.journal, next.caughtUp = nil, last
		t.mu.Unlock()
		if err := next.send(parcel{Journal: journal, Last: last}); err != nil {
			return err
		}
	}
	return nil
}

// send writes one message. After a failure conn is closed, and so are all later
// sends failed.
func (n *successor) send(message any) error {
	err := n.conn.SetWriteDeadline(time.Now().Add(handOverTimeout))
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
	if n.send(r) != nil {
		return v, false
	}
	select {
	case v, ok = <-n.verdicts:
	case <-time.After(handOverTimeout):
		n.conn.Close()
	}
	return v, ok
}

// settleWithSuccessor is settle during a hand-over. The caller holds the lock.
func (t *Table) settleWithSuccessor(c Charge, s Shared) Verdict {
	at, now := t.locate(&c)
	next := t.successor // locate may have let go of the lock
	if next == nil {
		return t.decide(&c, &s, at, now)
	}
	if !next.caughtUp {
		next.journal = append(next.journal, request{c, s, now})
		return t.decide(&c, &s, at, now)
	}

	t.mu.Unlock()
	v, ok := next.ask(request{Charge: c, Shared: s})
	t.mu.Lock()
	at, now = t.locate(&c)
	if !ok {
		return t.decide(&c, &s, at, now)
	}
	s.Spent, s.RetryAfter = v.Spent, v.RetryAfter
	t.decide(&c, &s, at, now) // in case the successor dies
	return v
}

// TakeOver reads the counts that HandOver sends on conn, and returns once they
// are in. It then decides the old table's charges in the background until conn
// ends. The table must not be charged before TakeOver returns. On an error,
// conn is closed and the table keeps the counts that did arrive.
func (t *Table) TakeOver(conn net.Conn) error {
	decoder := gob.NewDecoder(conn)
	if err := t.receiveCounts(conn, decoder); err != nil {
		conn.Close()
		return fmt.Errorf("take over counts: %w", err)
	}
	go func() {
		defer conn.Close()
		for encoder := gob.NewEncoder(conn); ; {
			var r request
			if decoder.Decode(&r) != nil || encoder.Encode(t.Settle(r.Charge, r.Shared)) != nil {
				return
			}
		}
	}()
	return nil
}

func (t *Table) receiveCounts(conn net.Conn, decoder *gob.Decoder) error {
	receive := func(message any) error {
		// This fails only on a closed conn, of which a read cannot hang.
		_ = conn.SetReadDeadline(time.Now().Add(handOverTimeout))
		err := decoder.Decode(message)
		if errors.Is(err, io.EOF) {
			return io.ErrUnexpectedEOF
		}
		return err
	}
	var hello greeting
	if err := receive(&hello); err != nil {
		return err
	}
	if hello.Version != handOverVersion {
		return fmt.Errorf("the running agent sends version %d, and this one reads version %d: stop it first", hello.Version, handOverVersion)
	}

	t.mu.Lock()
	defer t.mu.Unlock()
	if t.traces.len > 0 || len(t.accounts) > 0 {
		return errors.New("the table is already in use")
	}
	t.epoch = time.Now().Add(-hello.Now - max(0, time.Since(hello.Wall)))
	var names parcel
	for first := true; ; first = false {
		var p parcel
		if err := receive(&p); err != nil {
			return err
		}
		if first {
			names = p
		}
		if err := t.restore(&p, &names); err != nil {
			return err
		}
		if p.Last {
			_ = conn.SetReadDeadline(time.Time{})
			return nil
		}
	}
}

// restore applies a parcel. It keeps every trace, even past the capacity.
func (t *Table) restore(p, names *parcel) error {
	for _, a := range p.Accounts {
		t.accounts[a.Key] = &a.Counts
	}
	for _, saved := range p.Traces {
		if int(saved.Counter) >= len(names.Counters) || int(saved.Owner) >= len(names.Owners) || int(saved.User) >= len(names.Users) {
			return errors.New("a trace has an unknown counter or function")
		}
		s := t.traces.insert(saved.ID, names.Counters[saved.Counter], names.Owners[saved.Owner])
		if s == 0 {
			return errors.New("out of memory")
		}
		e := t.traces.entries.at(s)
		e.lifetime, e.expires, e.local = saved.Lifetime, saved.Expires, saved.Local
		t.traces.setUser(e, names.Users[saved.User])
		t.traces.enqueue(s)
	}
	for _, r := range p.Journal {
		at, ok := place{}, false
		for !ok {
			at, ok = t.tryLocate(&r.Charge, r.At)
		}
		t.decide(&r.Charge, &r.Shared, at, r.At)
	}
	return nil
}
