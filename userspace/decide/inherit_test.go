package decide

import (
	"sync"
	"sync/atomic"
	"testing"

	"egress-guard/userspace/wire/trace"
)

// served implements Served with the same traces for every call.
type served []trace.ID

func (s served) Inherit(traces []trace.ID, _ string, _ []byte) []trace.ID {
	return append(traces, s...)
}

func (s served) Unanswered(string) int { return len(s) }

func heir(t *testing.T, budget string, serving served, more ...string) *Caller {
	w := newWorld(t, 10)
	w.options.Served = serving
	return w.caller("a", budget, append(more, "traces: inherited")...)
}

func TestACallInheritsTheTraceWithMostRoom(t *testing.T) {
	c := heir(t, "local: 3, global: 50", served{{1}, {2}})
	equal(t, "calls that carry the first trace", forwarded(c, 2, trace.ID{1}), 2)
	for _, want := range []trace.ID{{2}, {2}, {1}, {2}} {
		d := c.Decide(anyURL, trace.ID{})
		equal(t, "decision", []any{d.Outcome, d.Trace, d.Inherited}, []any{Allowed, want, true})
	}
	equal(t, "what refuses an unread connection", c.DecideUnread(anyURL, staysOpen).Budget, Local)
	equal(t, "a made-up trace", c.Decide(anyURL, trace.ID{3}).MadeUp, true)
}

func TestACallWithNothingToInheritIsChargedToGlobal(t *testing.T) {
	equal(t, "forwarded", forwarded(heir(t, "local: 3, global: 5", nil), 9, trace.ID{}), 5)
}

func TestInheritingHeedsLifetimeAndObserveMode(t *testing.T) {
	c := heir(t, "local: 9, global: 50, lifetime: 1", served{{1}, {2}}, "mode: observe")
	for _, want := range []Outcome{Allowed, Allowed, WouldRefuse} {
		equal(t, "outcome", c.Decide(anyURL, trace.ID{}).Outcome, want)
	}
}

func TestCallsAtOnceInheritDifferentTraces(t *testing.T) {
	for range 200 {
		serving := served{{1}, {2}, {3}, {4}}
		c := heir(t, "local: 1, global: 0", serving)
		var calls sync.WaitGroup
		var passed atomic.Int64
		for range serving {
			calls.Go(func() { passed.Add(int64(forwarded(c, 1, trace.ID{}))) })
		}
		calls.Wait()
		equal(t, "forwarded", int(passed.Load()), len(serving))
	}
}
