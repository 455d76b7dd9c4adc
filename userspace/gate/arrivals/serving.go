package arrivals

import (
	"container/list"
	"slices"
	"time"

	"egress-guard/userspace/decide/callgraph"
	"egress-guard/userspace/wire/trace"
)

const (
	// maxServed bounds the requests that one function is known to be serving.
	maxServed = 1 << 14
	// maxHeritable is how many of the oldest traced ones a call chooses from.
	maxHeritable = 1024
	// guessedService is how long a traced request counts as served once its end cannot be seen.
	guessedService = 10 * time.Second
	// probeTime is the longest that a health probe takes, at a function that is very busy.
	probeTime = 10 * time.Second
	// causeTime is how long after an untraced request the calls that it has caused are expected.
	causeTime = 2 * time.Second
)

// probeNames are the usual ends of a health probe's path.
var probeNames = []string{
	"health", "healthz", "healthcheck", "ready", "readyz", "readiness", "live", "livez", "liveness", "ping", "metrics",
}

// A service is an inbound request that has not been answered in full.
type service struct {
	trace trace.ID
	turn  int // among the connection's responses, or its HTTP/2 stream
	began time.Time
	until time.Time     // zero while its end can be seen
	entry *list.Element // nil once it has ended

	// The rest is for one with no trace.
	target   uint32 // a checksum
	mayProbe bool   // it only reads, and is not known to be a function's call
	probe    bool   // it is known for a health probe
	// surplus is the value that serving.surplus reaches if each traced request that was
	// being served when this one began makes one more call.
	surplus int
}

func (s *service) over(now time.Time) bool {
	return s.entry == nil || !s.until.IsZero() && now.After(s.until)
}

// serving knows what a function under `traces: inherited` is serving, and so which traces
// a call that shows none may be charged to. An untraced request could have caused a call,
// which then inherits nothing, in three cases:
//
//   - It is being served. A health probe is excused for probeTime, or it would take all the
//     calls that a busy function makes meanwhile. What may be one is also excused, however
//     long it takes, while there are no more calls than traced requests.
//   - It has not had one call yet, however long ago it was answered.
//   - It was itself a call, it came within causeTime, and this call goes to a function too.
//     An honest call often comes first and settles the case above, and a loop would live on.
type serving struct {
	traced, untraced list.List // of *service, oldest first
	surplus          int       // all calls so far, less all traced requests

	owed      int       // how many of the next calls are put down to untraced requests
	owedSince time.Time // of the first of those
	calledAt  time.Time // when an untraced call from a function last arrived

	probes    [8]uint32 // targets that were answered with no call of their own
	nextProbe int
}

// begin notes a request. It returns nil if there is no room to follow it.
func (v *serving) begin(r *request, links *links, now time.Time) *service {
	s := &service{trace: r.trace, began: now}
	if r.trace.IsZero() {
		v.beginUntraced(s, r, links)
	} else {
		v.surplus--
	}
	requests := v.listOf(s)
	if requests.Len() >= maxServed && requests.Front().Value.(*service).over(now) {
		v.end(requests.Front().Value.(*service))
	}
	if requests.Len() >= maxServed {
		return nil
	}
	s.entry = requests.PushBack(s)
	return s
}

func (v *serving) beginUntraced(s *service, r *request, links *links) {
	named := r.reads && slices.Contains(probeNames, string(leafOf(r.target)))
	isCall := !named && links.arrived(r.target, s.began)
	if isCall {
		v.calledAt = s.began
	}
	s.target, s.surplus = callgraph.Checksum(r.target), v.surplus+v.traced.Len()
	s.mayProbe = r.reads && !isCall
	s.probe = named || s.mayProbe && slices.Contains(v.probes[:], s.target)
	if s.probe {
		v.oweOne(s.began)
	} else {
		v.oweAnother(s.began)
	}
}

// excuses reports whether an untraced request is taken to have made no calls.
func (v *serving) excuses(s *service, now time.Time) bool {
	return s.probe && now.Sub(s.began) < probeTime || s.mayProbe && v.surplus <= s.surplus
}

func (v *serving) listOf(s *service) *list.List {
	if s.trace.IsZero() {
		return &v.untraced
	}
	return &v.traced
}

// oweOne makes sure that the next call inherits nothing.
func (v *serving) oweOne(now time.Time) {
	if v.owed == 0 {
		v.owed, v.owedSince = 1, now
	}
}

// oweAnother adds one to the calls that inherit nothing.
func (v *serving) oweAnother(now time.Time) {
	v.mergeOldDebts(now)
	if v.owed == 0 {
		v.owedSince = now
	}
	v.owed++
}

// mergeOldDebts reduces owed to one call, once the oldest untraced request has waited longer
// than causeTime for its call. Otherwise a night of health probes would make that many calls
// count as untraced in the morning, and spend the global budget.
func (v *serving) mergeOldDebts(now time.Time) {
	if v.owed > 0 && now.Sub(v.owedSince) > causeTime {
		v.owed, v.owedSince = 1, now
	}
}

// answered ends a request whose whole response has been seen.
func (v *serving) answered(s *service, now time.Time) {
	if !s.probe && now.Sub(s.began) < probeTime && v.excuses(s, now) && !slices.Contains(v.probes[:], s.target) {
		v.probes[v.nextProbe], v.nextProbe = s.target, (v.nextProbe+1)%len(v.probes)
	}
	v.end(s)
}

func (v *serving) end(s *service) {
	if s.entry != nil {
		v.listOf(s).Remove(s.entry)
		s.entry = nil
	}
}

// loseSight deals with a request whose end will not be seen.
func (v *serving) loseSight(s *service, now time.Time) {
	if s.trace.IsZero() {
		v.end(s)
	} else if s.until.IsZero() {
		s.until = now.Add(guessedService)
	}
}

// inherit notes a call that shows no trace, and appends the traces that it may be charged to.
func (v *serving) inherit(traces []trace.ID, toFunction bool, now time.Time) []trace.ID {
	v.surplus++
	v.mergeOldDebts(now)
	if v.owed > 0 {
		v.owed--
		return traces
	}
	if toFunction && now.Sub(v.calledAt) < causeTime {
		return traces
	}
	for entry := v.untraced.Front(); entry != nil; entry = entry.Next() {
		if !v.excuses(entry.Value.(*service), now) {
			return traces
		}
	}
	for entry := v.traced.Front(); entry != nil && len(traces) < maxHeritable; {
		s := entry.Value.(*service)
		entry = entry.Next()
		if s.over(now) {
			v.end(s)
		} else {
			traces = append(traces, s.trace)
		}
	}
	return traces
}
