package decide

import (
	"testing"
	"time"

	"egress-guard/policy"
	"egress-guard/userspace/wire/trace"
)

func concurrentStats(w *world) BudgetStats {
	budgets := w.Stats()[0].Budgets
	return budgets[len(budgets)-1]
}

func TestConcurrentRefusesWithoutSpendingAWindow(t *testing.T) {
	w := newWorld(t, 10)
	c := w.caller("a", "local: 9, global: 2, concurrent: 2")
	first, second := c.Decide(anyURL, trace.ID{}), c.Decide(anyURL, trace.ID{1})
	for range 5 {
		d := c.Decide(anyURL, trace.ID{})
		equal(t, "refusal", []any{d.Outcome, d.Budget.String(), d.Limit, d.RetryAfter}, []any{Refused, "concurrent", int64(2), time.Second})
	}
	equal(t, "another function", forwarded(w.caller("b", "local: 9, global: 9, concurrent: 1"), 2, trace.ID{}), 1)
	equal(t, "statistics", concurrentStats(w), BudgetStats{"concurrent", 3, 3, 2, 5})
	equal(t, "log lines", w.lines("function=a budget=concurrent"), 1)

	first.Place.Return()
	second.Place.Return()
	equal(t, "what is left of global", forwarded(c, 9, trace.ID{}), 1)
	equal(t, "places left by the calls that global refused", forwarded(c, 9, trace.ID{1}), 1)
}

func TestConcurrentInObserveModeFindsThePeak(t *testing.T) {
	w := newWorld(t, 10)
	c := w.caller("a", "local: 9, global: 9, concurrent: 2", "mode: observe")
	var places Places
	for range 5 {
		places.Add(c.Decide(anyURL, trace.ID{}).Place)
	}
	equal(t, "statistics", concurrentStats(w), BudgetStats{"concurrent", 5, 5, 2, 3})
	equal(t, "would be refused", w.Stats()[0].WouldRefuse, 3)
	places.ReturnAll()
	equal(t, "lines", len(w.waiting.lines), 0)
}

func TestPlacesOutliveAReload(t *testing.T) {
	w := newWorld(t, 10)
	c := w.caller("a", "local: 9, global: 9, concurrent: 1")
	d := c.Decide(anyURL, trace.ID{})
	c.Bind(w.selection("a", "local: 9, global: 9, concurrent: 2"))
	equal(t, "under a higher limit", forwarded(c, 9, trace.ID{}), 1)
	d.Place.Return()
	equal(t, "after the old call's end", forwarded(c, 9, trace.ID{}), 1)
}

func TestPlacesAreReturnedInTheOrderOfTheirCalls(t *testing.T) {
	c := newWorld(t, 10).caller("a", "local: 9, global: 9, concurrent: 9")
	var places Places
	for range 3 {
		places.Add(c.Decide(anyURL, trace.ID{}).Place)
		places.Add(Place{})
	}
	for answered, want := range []int{3, 2, 2, 1, 1, 0, 0} {
		places.KeepNewest(uint64(6 - answered))
		equal(t, "places", places.Len(), want)
	}
}

func TestPerSplitsConcurrent(t *testing.T) {
	w := newWorld(t, 10)
	p, err := policy.Parse("test.yaml", []byte(
		`{cgroup: /fn, rules: [{matches: "test/(?P<tenant>.*)", per: {group: tenant}, ttl: 60, budget: {local: 9, global: 9, concurrent: 1}}]}`))
	if err != nil {
		t.Fatal(err)
	}
	c := w.NewCaller("/fn")
	c.Bind(policy.Selection{Policy: p, Function: "host"})
	call := func(tenant string) Decision { return c.Decide([]byte("http://api.test/"+tenant), trace.ID{}) }

	call("blue")
	refusal := call("blue")
	equal(t, "the refusal", []any{refusal.Function, refusal.Budget}, []any{"host/blue", Concurrent})
	equal(t, "another tenant", call("green").Outcome, Allowed)
}
