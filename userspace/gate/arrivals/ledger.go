package arrivals

import (
	"math"
	"time"

	"egress-guard/loader"
	"egress-guard/userspace/decide"
	"egress-guard/userspace/wire/http1"
)

const (
	// maxFlows is how many connections are followed for one function.
	maxFlows = 1 << 14
	// maxBuffered bounds one function's partial heads, and the segments that wait.
	maxBuffered = 4 << 20
	// worthOmitting is the least number of unwanted bytes for which it is cheaper to tell
	// the kernel to skip them than to have them copied.
	worthOmitting = 64 << 10
	// closedLinger keeps a closed connection's retransmissions from looking
	// like a connection that we never saw open.
	closedLinger = 30 * time.Second
	// shedPause is the wait before all flows are searched again, after a search that freed
	// too little memory.
	shedPause = 100 * time.Millisecond
	// evictionSample is how many flows are compared to choose one to drop.
	evictionSample = 8
)

type flow struct {
	stream
	hold
	responses  responses
	unanswered bool // it is in the ledger's count

	// These are for `traces: inherited`.
	served  []*service
	endings endings
	opened  bool // it has been followed, with its responses, from its SYN
	spoke   bool // endings has had the function's first segment

	key     loader.InboundFlow
	seen    time.Time
	closed  bool
	counted int // its part of the ledger's buffered bytes
	weighed int // its part of the ledger's weight
	order   loader.Order
	// omitted is the position up to which the kernel leaves payload out.
	omitted int64
	// replied is how much the function has sent since HTTP ended.
	replied int64
}

// ledger follows one function's connections. It knows which trace ids the function has
// received, and whether it may have received others unseen. It reads no clock, and does all
// its I/O through its host.
type ledger struct {
	host     host
	keepsIDs bool
	ids      idSet
	doubts   doubts
	serving  *serving // nil unless the function has `traces: inherited`
	links    *links

	flows    map[loader.InboundFlow]*flow
	buffered int
	weight   int // about all the memory of its flows
	nextShed time.Time
	requests uint64
	// unanswered counts the flows on which a request waits for its response to begin.
	unanswered int

	// These describe the segment that is being read, for the methods of [findings].
	current *flow
	segment *loader.InboundSegment
	now     time.Time
}

func newLedger(h host) *ledger {
	return &ledger{host: h, doubts: newDoubts(), flows: map[loader.InboundFlow]*flow{}}
}

// observe takes a segment that a client has sent.
func (l *ledger) observe(segment *loader.InboundSegment, now time.Time) {
	key := segment.Flow
	f := l.flows[key]
	switch {
	case segment.Opens && (f == nil || f.origin != segment.Seq || f.closed):
		f = l.follow(key, stream{origin: segment.Seq})
		f.responses.sure = true
		f.opened = l.serving != nil
	case f != nil && (f.refusal != nil || f.covers(segment.Seq)):
	case segment.Length > 0:
		f = l.follow(key, stream{origin: segment.Seq, reader: reader{why: reasonOlder}})
	default:
		return
	}
	f.seen = now
	f.closed = f.closed || segment.Closes || segment.Resets
	if f.refusal != nil {
		l.observeRefused(f, segment)
		return
	}

	l.current, l.segment, l.now = f, segment, now
	if l.buffered > maxBuffered-2*http1.MaxHead && !now.Before(l.nextShed) {
		l.shed()
	}
	if segment.Held && !l.take(f, segment) {
		return
	}
	f.add(segment, max(maxBuffered-l.buffered, 0), l)
	l.release(f)
	if segment.Held {
		f.detach(segment)
	}
	l.settle(f)
}

// observeResponse takes a segment that the function has sent.
func (l *ledger) observeResponse(segment *loader.InboundSegment, now time.Time) {
	f := l.flows[segment.Flow]
	if f == nil || f.refusal != nil && f.refusal.speaking {
		return
	}
	f.responses.add(segment)
	if f.refusal != nil {
		l.refuseIfDue(f)
	} else if f.reader.finished() {
		f.replied += int64(segment.Length)
		l.settle(f)
	}
	l.countUnanswered(f)
	l.now = now
	if l.serving != nil {
		l.followFrames(f, segment)
		l.reviewServices(f)
	}
}

func (l *ledger) request(r request) {
	f := l.current
	if f.refusal != nil {
		return // the function never gets it
	}
	l.requests++
	if r.trace.IsZero() {
		r.trace = l.host.otherTrace(f.key.Cgroup, r.fields)
	}
	if l.keepsIDs && !r.trace.IsZero() {
		if l.ids.empty() {
			l.doubts.dismiss(reasonUnixAndTCP)
		}
		l.ids.add(r.trace, l.now)
	}
	source := f.key.Source.Addr()
	local := source.IsLoopback() || source == f.key.Destination.Addr()
	if local {
		l.doubts.relayed[f.key.Cgroup] = l.now.Add(Retention)
	}

	c := call{
		Arrival: decide.Arrival{
			Trace: r.trace, Host: r.host, Target: r.target, Fields: r.fields,
			Local: local, Port: f.key.Destination.Port(), Held: f.held && !l.segment.Lapsed,
		},
		cut: f.next + int64(r.offset), noBody: r.asked.Head(), http2: r.http2, spoilable: r.spoilable,
	}
	if !r.http2 {
		c.turn = f.responses.expect(r.asked, l.segment)
	}
	if l.serving != nil {
		l.beginService(f, &r, c.turn)
	}
	if !r.trace.IsZero() {
		l.ask(f, c)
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
	if l.current.refusal == nil {
		l.current.responses.lose() // a request may have been missed
	}
	if l.serving != nil {
		l.serving.oweOne(l.now) // it may be an untraced request
	}
	l.doubts.raise(doubt{why, l.current.key.Cgroup}, l.now.Add(Retention))
}

// settle counts what a flow holds now, and tells the kernel which of the coming
// bytes it need neither copy nor hold.
func (l *ledger) settle(f *flow) {
	l.count(f)
	l.countUnanswered(f)
	l.reviewServices(f)
	if f.refusal != nil {
		return
	}
	order := f.order
	if f.repeats >= maxRepeats || f.reader.finished() && (f.netns != 0 || f.replied > worthOmitting) {
		order.Treatment = loader.Unheld
	}
	if f.omitted <= f.highest {
		unwanted := min(f.next-f.highest, math.MaxInt32)
		if f.reader.finished() && f.highest > worthOmitting {
			unwanted = math.MaxInt32
		}
		order.From, order.Length = 0, 0
		if unwanted >= worthOmitting {
			order.From, order.Length, f.omitted = f.sequence(f.highest), uint32(unwanted), f.highest+unwanted
		}
	}
	l.setOrder(f, order) // it only saves work
}

func (l *ledger) count(f *flow) {
	size := f.buffered() + f.bytes
	l.buffered, f.counted = l.buffered+size-f.counted, size
	l.weight, f.weighed = l.weight+f.weigh()-f.weighed, f.weigh()
}

func (l *ledger) setOrder(f *flow, order loader.Order) bool {
	if order != f.order && l.host.order(f.key, order) {
		f.order = order
	}
	return order == f.order
}

// shed gives up the other connections that keep more than the average, so that heads
// which never end leave room for those that do. Such a connection is read again
// from its next request. One that waits for the store is spared.
func (l *ledger) shed() {
	var hoarders []*flow
	total := 0
	for _, f := range l.flows {
		if f.counted > 0 && len(f.calls) == 0 && f != l.current {
			hoarders, total = append(hoarders, f), total+f.counted
		}
	}
	for _, f := range hoarders {
		if f.counted >= total/len(hoarders) {
			l.doubts.raise(doubt{reasonLost, f.key.Cgroup}, l.now.Add(Retention))
			l.drop(f.key)
		}
	}
	if l.buffered > maxBuffered-maxBuffered/8 { // looking again at once would gain as little
		l.nextShed = l.now.Add(shedPause)
	}
}

func (l *ledger) follow(key loader.InboundFlow, s stream) *flow {
	l.drop(key)
	if len(l.flows) >= maxFlows {
		l.evict()
	}
	f := &flow{stream: s, key: key}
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
	l.setOrder(f, loader.Order{})
	l.endServices(f)
	l.setUnanswered(f, false)
	l.buffered, l.weight = l.buffered-f.counted, l.weight-f.weighed
	delete(l.flows, key)
}

// close takes back all orders.
func (l *ledger) close() {
	for key := range l.flows {
		l.drop(key)
	}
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
		sampled++
		if sampled >= evictionSample && (victim.worth() < worthKeeping || sampled >= 8*evictionSample) {
			break
		}
	}
	l.drop(victimKey)
}

const (
	worthNothing = iota
	worthLittle  // its next segment will tell us as much as we know now
	worthKeeping
	worthMost // HTTP/2 cannot be picked up again
)

func (f *flow) worth() int {
	switch {
	case len(f.calls) > 0:
		return worthKeeping
	case f.closed:
		return worthNothing
	case f.reader.frames != nil:
		return worthMost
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
		if f.closed && idle > closedLinger || idle > Retention && f.reader.frames == nil {
			l.drop(key)
		}
	}
}
