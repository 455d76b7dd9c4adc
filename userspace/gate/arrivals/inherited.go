package arrivals

import (
	"slices"

	"egress-guard/loader"
	"egress-guard/userspace/wire/trace"
)

// maxServedOnFlow bounds the requests of one connection that count as being served.
const maxServedOnFlow = 1024

// setInherited says whether a cgroup's policy has `traces: inherited`. What a function
// serves is followed while one of its cgroups has.
func (o *Observer) setInherited(s *selection, inherited bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	s.inherited = inherited
	for _, other := range s.function.cgroups {
		inherited = inherited || other.inherited
	}
	switch l := s.function.ledger; {
	case inherited && l.serving == nil:
		o.drain() // the responses to what came before were not copied
		l.serving, l.links = new(serving), &o.links
	case !inherited && l.serving != nil:
		l.serving = nil
		for _, f := range l.flows {
			f.served, f.opened = nil, false // its responses may not be copied from now on
		}
	}
}

// Inherit implements [decide.Served]. A request that the function has read is in the ring
// by now, and so is each response that it has sent.
func (o *Observer) Inherit(traces []trace.ID, function string, url []byte) []trace.ID {
	o.mu.Lock()
	defer o.mu.Unlock()
	f := o.functions[function]
	if f == nil || f.ledger.serving == nil {
		return traces
	}
	now := o.drain()
	return f.ledger.serving.inherit(traces, o.links.called(url, now), now)
}

// beginService notes a request that the function is about to read.
func (l *ledger) beginService(f *flow, r *request, turn int) {
	if r.http2 {
		turn = r.stream
	}
	// In HTTP/1, a client that asks again has most likely had the answers that were missed.
	f.served = slices.DeleteFunc(f.served, func(s *service) bool {
		over := s.over(l.now) || !r.http2 && !s.until.IsZero()
		if over {
			l.serving.end(s)
		}
		return over
	})
	if len(f.served) == maxServedOnFlow {
		l.serving.end(f.served[0])
		f.served = slices.Delete(f.served, 0, 1)
	}
	if s := l.serving.begin(r, l.links, l.now); s != nil {
		s.turn = turn
		f.served = append(f.served, s)
	}
}

// followFrames reads a segment of the function's as HTTP/2. A server may send its
// settings before the client has shown that it speaks that.
func (l *ledger) followFrames(f *flow, segment *loader.InboundSegment) {
	if f.reader.frames == nil && f.highest > 0 && f.reader.head == nil {
		return
	}
	if !f.spoke && f.opened {
		f.endings = endings{followed: true, next: segment.Seq}
	}
	f.spoke = true
	f.endings.add(segment, func(stream int) {
		if at := slices.IndexFunc(f.served, func(s *service) bool { return s.turn == stream }); at >= 0 {
			l.serving.answered(f.served[at], l.now)
			f.served = slices.Delete(f.served, at, at+1)
		}
	})
}

// reviewServices ends those of a connection's requests that are no longer being served.
func (l *ledger) reviewServices(f *flow) {
	if len(f.served) == 0 {
		return
	}
	r, isHTTP2 := &f.responses, f.reader.frames != nil
	followed := r.followed
	if isHTTP2 {
		followed = f.endings.followed || f.opened && !f.spoke
	}
	f.served = slices.DeleteFunc(f.served, func(s *service) bool {
		switch {
		case !isHTTP2 && s.turn < r.ended && s.until.IsZero():
			l.serving.answered(s, l.now)
		case f.refusal != nil, f.closed && (!followed || r.scanner.Started()):
			l.serving.end(s)
		case f.closed, !followed: // the function may work on for a client that has given up
			l.serving.loseSight(s, l.now)
		}
		return s.entry == nil
	})
}

// endServices is for a connection that is followed no more.
func (l *ledger) endServices(f *flow) {
	for _, s := range f.served {
		l.serving.end(s)
	}
	f.served = nil
}
