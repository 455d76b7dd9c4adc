package arrivals

import (
	"math"
	"time"

	"egress-guard/loader"
	"egress-guard/userspace/wire/trace"
)

const (
	// maxFlows is how many connections are followed for one function.
	maxFlows = 1 << 14
	// maxBuffered bounds one function's partial heads and early segments.
	maxBuffered = 4 << 20
	// worthOmitting is how many unwanted bytes repay telling the kernel.
	worthOmitting = 64 << 10
	// closedLinger keeps a closed connection's retransmissions from looking
	// like a connection that we never saw open.
	closedLinger = 30 * time.Second
	// evictionSample is how many flows are compared to choose one to drop.
	evictionSample = 8
)

type flow struct {
	stream
	seen   time.Time
	closed bool
	// omitted is the position up to which the kernel leaves payload out, or 0.
	omitted int64
}

// ledger is what one function is known, or feared, to have received. It
// follows the function's connections; it does no I/O and reads no clock.
type ledger struct {
	ids    idSet
	doubts doubts

	flows    map[loader.InboundFlow]*flow
	buffered int
	omit     func(flow loader.InboundFlow, from, length uint32)
	requests uint64

	// The segment in hand, for the findings methods.
	current loader.InboundFlow
	now     time.Time
}

func newLedger(omit func(flow loader.InboundFlow, from, length uint32)) *ledger {
	return &ledger{doubts: newDoubts(), flows: map[loader.InboundFlow]*flow{}, omit: omit}
}

func (l *ledger) observe(segment loader.InboundSegment, now time.Time) {
	key := segment.Flow
	f := l.flows[key]
	switch {
	case segment.Opens && (f == nil || f.origin != segment.Seq || f.closed):
		f = l.follow(key, stream{origin: segment.Seq})
	case f != nil && f.covers(segment.Seq):
	case segment.Length > 0:
		f = l.follow(key, stream{origin: segment.Seq, reader: reader{why: reasonOlder}})
	default:
		return
	}
	f.seen = now
	f.closed = f.closed || segment.Closes || segment.Resets

	l.current, l.now = key, now
	before := f.buffered()
	f.add(segment, maxBuffered-l.buffered, l)
	l.buffered += f.buffered() - before
	l.spareKernel(key, f)
}

func (l *ledger) request(id trace.ID) {
	l.requests++
	if !id.IsZero() {
		if l.ids.empty() {
			l.doubts.dismiss(reasonUnixAndTCP)
		}
		l.ids.add(id, l.now)
	}
	if source := l.current.Source.Addr(); source.IsLoopback() || source == l.current.Destination.Addr() {
		l.doubts.relayed[l.current.Cgroup] = l.now.Add(Retention)
	}
}

// noteUnixAndTCP is for a cgroup with both kinds of listener. Either may be the
// one for requests, with the other for metrics or control. Only ids that come
// over TCP show that we are looking at the right one.
func (l *ledger) noteUnixAndTCP(cgroup uint64, now time.Time) {
	if l.ids.empty() {
		l.doubts.raise(doubt{reasonUnixAndTCP, cgroup}, now.Add(Retention))
	}
}

func (l *ledger) unreadable(why reason) {
	l.doubts.raise(doubt{why, l.current.Cgroup}, l.now.Add(Retention))
}

// spareKernel tells the kernel which of the coming bytes it need not copy.
func (l *ledger) spareKernel(key loader.InboundFlow, f *flow) {
	if f.omitted > f.highest {
		return
	}
	unwanted := f.next - f.highest
	if f.reader.finished() && f.highest > worthOmitting {
		unwanted = math.MaxInt32
	}
	if unwanted >= worthOmitting {
		unwanted = min(unwanted, math.MaxInt32)
		f.omitted = f.highest + unwanted
		l.omit(key, f.sequence(f.highest), uint32(unwanted))
	} else if f.omitted != 0 {
		f.omitted = 0
		l.omit(key, 0, 0)
	}
}

func (l *ledger) follow(key loader.InboundFlow, s stream) *flow {
	l.drop(key)
	if len(l.flows) >= maxFlows {
		l.evict()
	}
	f := &flow{stream: s}
	l.flows[key] = f
	return f
}

// drop forgets a connection. That is always safe: if more arrives on it, that
// either begins with a request or raises a doubt.
func (l *ledger) drop(key loader.InboundFlow) {
	f := l.flows[key]
	if f == nil {
		return
	}
	if f.omitted != 0 {
		l.omit(key, 0, 0)
	}
	l.buffered -= f.buffered()
	delete(l.flows, key)
}

// evict drops the flow that will be missed least among a random few.
func (l *ledger) evict() {
	var victim *flow
	var victimKey loader.InboundFlow
	sampled := 0
	for key, f := range l.flows {
		if victim == nil || f.worth() < victim.worth() || f.worth() == victim.worth() && f.seen.Before(victim.seen) {
			victim, victimKey = f, key
		}
		if sampled++; sampled >= evictionSample && (victim.worth() < worthKeeping || sampled >= 8*evictionSample) {
			break
		}
	}
	l.drop(victimKey)
}

const (
	worthNothing = iota
	worthLittle  // its next segment will tell us as much as we know now
	worthKeeping
)

func (f *flow) worth() int {
	switch {
	case f.closed:
		return worthNothing
	case !f.reader.following(), f.reader.betweenRequests() && f.next == f.highest:
		return worthLittle
	}
	return worthKeeping
}

// expire frees what has run out. No answer depends on when it is called.
func (l *ledger) expire(now time.Time) {
	l.ids.expire(now)
	l.doubts.expire(now)
	for key, f := range l.flows {
		idle := now.Sub(f.seen)
		if f.closed && idle > closedLinger || idle > Retention {
			l.drop(key)
		}
	}
}

// reasons returns why a call from the cgroup cannot be judged, if it cannot.
func (l *ledger) reasons(cgroup uint64, now time.Time) []reason {
	l.doubts.raise(doubt{reasonTooManyIDs, wholeFunction}, l.ids.missingUntil)
	return l.doubts.about(cgroup, now)
}
