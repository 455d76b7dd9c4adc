package decide

import (
	"testing"

	"egress-guard/userspace/wire/trace"
)

func staysOpen() bool { return true }

func TestUnreadConnectionsWaitOnlyIfOpenAndTheFunctionHasNotAnswered(t *testing.T) {
	for name, c := range map[string]struct {
		unanswered int
		open       bool
		policy     string
		passed     int
		peak       int64
	}{
		"a loop that waits":         {unanswered: 9, open: true, passed: 3, peak: 5},
		"the same, observed":        {unanswered: 9, open: true, policy: "mode: observe", passed: 5, peak: 5},
		"slow work after each call": {unanswered: 9, passed: 5, peak: 1},
		"WebSockets, or a fan-out":  {unanswered: 3, open: true, passed: 5, peak: 3},
		"no request is seen":        {open: true, passed: 5, peak: 1},
		"its answers are not seen":  {unanswered: 9, open: true, policy: "arrivals: ignore", passed: 5, peak: 1},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, 10)
			w.options.Served = make(served, c.unanswered)
			caller, passed := w.caller("a", "local: 9, global: 9, concurrent: 3", c.policy), 0
			for range 5 {
				d := caller.DecideUnread(anyURL, func() bool { return c.open })
				equal(t, "place", d.Place, Place{})
				if d.Forward() {
					passed++
				} else {
					equal(t, "budget", d.Budget, Concurrent)
				}
			}
			equal(t, "passed", passed, c.passed)
			equal(t, "peak", concurrentStats(w).Peak, c.peak)
			equal(t, "a call that is read", caller.Decide(anyURL, trace.ID{}).Outcome, Allowed)
		})
	}
}

func TestOpenConnectionsAreRememberedWithinABound(t *testing.T) {
	var d unreadConnections
	for range maxUnreadConnections {
		d.add(lineKey{}, staysOpen)
	}
	equal(t, "open", d.add(lineKey{}, staysOpen), maxUnreadConnections)
	equal(t, "open in another line", d.add(lineKey{value: "blue"}, staysOpen), 1)
}

func TestAnUnreadConnectionAndItsFirstCallSpendOneOfAnInheritedTrace(t *testing.T) {
	id := trace.ID{1}
	c := heir(t, "local: 3, global: 0", served{id})
	arrival := Arrival{Trace: id, Host: []byte("api.test"), Target: []byte("/functions/a"), Held: true}
	c.Arrive(arrival)
	equal(t, "the connection", c.DecideUnread([]byte("https://api.test/"), staysOpen).Inherited, true)
	for _, want := range []Outcome{Unmatched, Allowed, Allowed, Refused} {
		c.SentUnread("api.test:443", 100)
		equal(t, "an arrival", c.Arrive(arrival).Outcome, want)
	}
}

func TestFieldsAreReadOnlyForPerOrToExplainAnUntracedCall(t *testing.T) {
	c := newWorld(t, 10).caller("a", "local: 9, global: 9")
	equal(t, "traced", c.ReadsFields(trace.ID{1}), false)
	equal(t, "untraced", c.ReadsFields(trace.ID{}), true)
	c = newWorld(t, 10).caller("a", "local: 9, global: 9}, per: {header: x-tenant")
	equal(t, "traced, under per", c.ReadsFields(trace.ID{1}), true)
}
