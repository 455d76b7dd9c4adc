package callgraph

import (
	"cmp"
	"container/list"
	"slices"
	"strings"
	"time"

	"egress-guard/userspace/wire/trace"
)

// A record is what is known of one followed trace.
type record struct {
	id       trace.ID
	steps    []step // in the order of their first calls
	listed   int64  // the calls in steps
	requests int64
	limit    int64

	last, resets time.Time
	stop         *Stop

	// waiting has a bit for each step that was taken since the caller changed.
	caller  string
	waiting uint64

	share   share
	queue   *list.List
	element *list.Element
}

// A step is the calls of one function to one URL.
type step struct {
	source *Source
	name   string // under which its calls are shown
	target string
	// merged says that the step stands for all URLs that begin with target.
	merged         bool
	requests, over int64
	// echoes and unprompted count its calls by their [Prompt].
	echoes, unprompted int64
	// turn and leaf are those of its latest call.
	turn int64
	leaf uint32
	answer
	// follower is the other function that most often made the next call. It is found by a
	// running majority vote (Boyer–Moore), and votes is its lead.
	follower string
	votes    int
}

func (r *record) add(source *Source, target []byte, call facts) {
	r.requests++
	if source.Function != r.caller {
		for i := range r.steps {
			if r.waiting&(1<<i) != 0 {
				r.steps[i].vote(source.Function)
			}
		}
		r.caller, r.waiting = source.Function, 0
	}
	i := r.stepFor(source, call.name, target)
	if i < 0 {
		return
	}
	r.listed++
	s := &r.steps[i]
	s.requests++
	s.turn, s.leaf = r.listed, Leaf(target)
	if call.over {
		s.over++
	}
	if call.callee != "" {
		s.answer = call.answer
	}
	if call.prompt == SamePath {
		s.echoes++
	}
	if call.prompt == Unprompted {
		s.unprompted++
	}
	r.waiting |= 1 << i
}

func (s *step) vote(function string) {
	switch {
	case s.votes == 0:
		s.follower, s.votes = function, 1
	case s.follower == function:
		s.votes++
	default:
		s.votes--
	}
}

// stepFor returns the index of the step that takes a call, or -1 if there is no
// room. Paths often hold ids. So once half the steps are used, a new URL joins
// the function's most similar one on that host, and the rest are kept for new
// functions and hosts.
func (r *record) stepFor(source *Source, name string, target []byte) int {
	nearest, shared := -1, 0
	for i := range r.steps {
		s := &r.steps[i]
		if s.source.Function != source.Function || s.name != name {
			continue
		}
		if s.target == string(target) || s.merged && len(target) >= len(s.target) && s.target == string(target[:len(s.target)]) {
			return i
		}
		if len(r.steps) >= maxSteps/2 {
			if n := sharedPath(s.target, target); n > shared {
				nearest, shared = i, n
			}
		}
	}
	switch {
	case nearest >= 0:
		s := &r.steps[nearest]
		s.target, s.merged = s.target[:shared], true
		return nearest
	case len(r.steps) < maxSteps:
		r.steps = append(r.steps, step{source: source, name: name, target: string(target)})
		return len(r.steps) - 1
	}
	return -1
}

// sharedPath returns the length of the longest common prefix of two URLs that
// ends in a slash, or 0 if their hosts differ.
func sharedPath(a string, b []byte) int {
	n := 0
	for n < min(len(a), len(b)) && a[n] == b[n] {
		n++
	}
	if strings.Count(a[:n], "/") < len("///") {
		return 0
	}
	return strings.LastIndexByte(a[:n], '/') + 1
}

// update takes in the counts of the latest call.
func (r *record) update(c *Call, target []byte, now time.Time) {
	r.requests, r.limit, r.last = max(r.requests, c.Requests), c.Limit, now
	if c.Reset > 0 {
		r.resets = now.Add(c.Reset)
	}
	// The stop that is kept is the first of the latest window.
	if c.Spent == "" || r.stop != nil && !c.Notable {
		return
	}
	r.stop = &Stop{
		Function: cmp.Or(c.Name, c.Source.Function), URL: escape(string(target)),
		Budget: c.Spent, Limit: c.Limit, Observed: c.Observed, Time: now,
	}
	if c.RetryAfter > 0 {
		r.stop.RetryAt = now.Add(c.RetryAfter)
	}
}

func (r *record) clone() *record {
	clone := *r
	clone.steps = slices.Clone(r.steps)
	return &clone
}
