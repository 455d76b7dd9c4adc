package arrivals

import (
	"bytes"
	"math"
	"slices"

	"egress-guard/loader"
	"egress-guard/userspace/decide"
	"egress-guard/userspace/wire/header"
	"egress-guard/userspace/wire/packet"
	"egress-guard/userspace/wire/trace"
)

const (
	// callOverhead is what a call that waits costs besides its text.
	callOverhead = 128
	// maxRepeats is how often a segment is sent on in vain before its connection is
	// held no more. With IPsec or a transparent proxy, lo does not reach the socket.
	maxRepeats = 3
)

// A host is what a ledger needs of the world. Its methods do not wait.
type host interface {
	// otherTrace returns the trace in one of the cgroup's traceHeaders, or the zero ID.
	otherTrace(cgroup uint64, fields header.Fields) trace.ID
	mayWait(cgroup uint64, id trace.ID) bool
	decide(cgroup uint64, a decide.Arrival) decide.Decision
	// decideLater decides in the background, and passes the result to then. It does so under
	// the lock that the ledger's other events hold.
	decideLater(cgroup uint64, a decide.Arrival, then func(decide.Decision))
	order(flow loader.InboundFlow, order loader.Order) bool
	toFunction(netns uint64, s packet.Segment)
	toClient(netns uint64, s packet.Segment)
}

// A call is a request that has been read, and is to be decided.
type call struct {
	decide.Arrival
	cut              int64 // the function gets no byte from here on before the decision
	turn             int   // among the responses
	noBody           bool
	http2, spoilable bool
}

func (c *call) size() int { return callOverhead + len(c.Host) + len(c.Target) + c.Fields.Size() }

// hold is what waits on a connection. The reading runs ahead of the deciding, and
// the segments are sent on as far as the first call that is not decided.
type hold struct {
	calls    []call           // the first is waiting for the shared store
	segments []packet.Segment // as they came
	bytes    int              // the memory that calls and segments take
	netns    uint64
	spoiled  []int64 // positions of an indexedScheme to overwrite, until the function has them
	repeats  int
	refusal  *refusal
}

// ask decides a call at once if it can. Otherwise it copies the call, and queues it for the
// shared store.
func (l *ledger) ask(f *flow, c call) {
	if len(f.calls) == 0 && !l.host.mayWait(f.key.Cgroup, c.Trace) {
		l.obey(f, &c, l.host.decide(f.key.Cgroup, c.Arrival))
		return
	}
	if !c.Held && l.buffered+f.bytes > maxBuffered {
		return // there is no room to queue it, and the function has it already
	}
	c.Host, c.Target, c.Fields = bytes.Clone(c.Host), bytes.Clone(c.Target), c.Fields.Clone()
	f.calls, f.bytes = append(f.calls, c), f.bytes+c.size()
	if len(f.calls) == 1 {
		l.askStore(f)
	}
}

func (l *ledger) askStore(f *flow) {
	l.host.decideLater(f.key.Cgroup, f.calls[0].Arrival, func(d decide.Decision) {
		if l.flows[f.key] != f {
			return
		}
		for {
			c := f.calls[0]
			f.calls, f.bytes = slices.Delete(f.calls, 0, 1), f.bytes-c.size()
			l.obey(f, &c, d)
			if len(f.calls) == 0 {
				break
			}
			if l.host.mayWait(f.key.Cgroup, f.calls[0].Trace) {
				l.askStore(f)
				break
			}
			d = l.host.decide(f.key.Cgroup, f.calls[0].Arrival)
		}
		l.release(f)
		l.settle(f)
	})
}

// obey acts on a decision. A refused HTTP/2 stream cannot be removed from the connection,
// because its header block changes the server's HPACK table. So its :scheme field is
// overwritten with a :status field, which is called spoiling it. That makes the request
// malformed, and the server resets only that stream.
func (l *ledger) obey(f *flow, c *call, d decide.Decision) {
	switch {
	case d.Forward() || !c.Held:
	case c.spoilable:
		f.spoiled = append(f.spoiled, c.cut)
	default:
		for _, later := range f.calls {
			f.bytes -= later.size()
		}
		f.calls, f.refusal = nil, newRefusal(c, d)
	}
}

// take keeps a held segment, without copying it. It reports false if that has to
// wait and there is no room, which leaves it to TCP to send it again.
func (l *ledger) take(f *flow, s *loader.InboundSegment) bool {
	start, end := f.position(s.Seq), f.position(s.Seq+s.Length)
	waits := len(f.calls) > 0 || f.reader.following() && start > f.next
	if waits && (l.buffered >= maxBuffered || len(f.segments) >= maxPieces) {
		return false
	}
	received := f.position(s.Expected)
	f.spoiled = slices.DeleteFunc(f.spoiled, func(at int64) bool { return at < received })
	if end > f.highest || received > start {
		f.repeats = 0
	} else if !waits {
		f.repeats++
	}
	f.netns, f.segments, f.bytes = s.Netns, append(f.segments, s.Packet), f.bytes+s.Packet.Size()
	return true
}

// release sends on all that may pass.
func (l *ledger) release(f *flow) {
	if len(f.segments) == 0 {
		return
	}
	limit := int64(math.MaxInt64)
	switch {
	case f.refusal != nil:
		limit = f.refusal.cut
		f.refusal.latest = f.segments[len(f.segments)-1].Header()
	case len(f.calls) > 0:
		limit = f.calls[0].cut
	case f.reader.following():
		limit = f.next
	}
	f.segments = slices.DeleteFunc(f.segments, func(s packet.Segment) bool {
		start, end := f.position(s.Seq), f.position(s.End())
		for _, at := range f.spoiled {
			if start <= at && at < start+int64(len(s.Payload())) {
				s.Payload()[at-start] = indexedStatus
			}
		}
		if end <= limit {
			l.host.toFunction(f.netns, s)
		} else if start < limit {
			l.host.toFunction(f.netns, s.Before(f.sequence(limit)))
		}
		done := end <= limit || f.refusal != nil
		if done {
			f.bytes -= s.Size()
		}
		return done
	})
	if f.refusal != nil {
		l.refuseIfDue(f)
	}
}

// detach copies the segment that take has just kept, if it is still there.
func (f *flow) detach(s *loader.InboundSegment) {
	if last := len(f.segments) - 1; last >= 0 && f.segments[last].Seq == s.Seq {
		f.segments[last] = f.segments[last].Clone()
	}
}
