//go:build !race

// Under the race detector, sync.Pool drops items at random, so allocations cannot be counted.

package decide

import (
	"testing"

	"egress-guard/userspace/wire/trace"
)

func TestDecideDoesNotAllocate(t *testing.T) {
	c := newWorld(t, 10_000).caller("a", "local: 100, global: 0, total: 1000000")
	n, body := 0, make([]byte, 0, 1024)
	equal(t, "allocations when allowed", testing.AllocsPerRun(1000, func() {
		n++
		c.Decide(anyURL, trace.ID{1, byte(n), byte(n >> 8)})
	}), 0)
	equal(t, "allocations when refused", testing.AllocsPerRun(1000, func() {
		c.Decide(anyURL, trace.ID{}).AppendProblem(body)
	}), 0)
}

func TestAPlaceCostsNoAllocation(t *testing.T) {
	c := newWorld(t, 10).caller("a", "local: 9, global: 1000000, concurrent: 9")
	var places Places
	equal(t, "allocations", testing.AllocsPerRun(1000, func() {
		places.Add(c.Decide(anyURL, trace.ID{}).Place)
		places.ReturnAll()
	}), 0)
}

func TestAKnownValueTakesNoAllocation(t *testing.T) {
	fields := fieldsOf("x-tenant: blue", "baggage: tenant=blue")
	for _, per := range []string{"header: x-tenant", "baggage: tenant"} {
		a := newWorld(t, 10).function("a", `rules: [{matches: gw, ttl: 3600, budget: {local: 1, global: 100000}, per: {`+per+`}}]`)
		equal(t, per, testing.AllocsPerRun(100, func() { a.DecideRequest(gatewayURL, trace.ID{}, fields) }), 0)
	}
}

func TestANotedArrivalDoesNotAllocate(t *testing.T) {
	a, n := newWorld(t, 10).function("a", fiveEach), 0
	arrival := Arrival{Host: []byte("gw"), Target: []byte("/a")}
	note := func() {
		n++
		arrival.Trace = numbered(n)
		a.Arrive(arrival)
		a.SentUnread("gw:443", 1)
	}
	for range maxSightings {
		note()
	}
	equal(t, "allocations", testing.AllocsPerRun(10_000, note), 0)
}

func TestAChargedArrivalDoesNotAllocate(t *testing.T) {
	a := newWorld(t, 10).function("a", "rules: [{matches: gw, ttl: 3600, budget: {local: 100000, global: 1}}]")
	arrival := Arrival{Trace: numbered(1), Host: []byte("gw"), Target: []byte("/a"), Held: true}
	a.Arrive(arrival)
	a.SentUnread("gw:443", 1)
	equal(t, "allocations", testing.AllocsPerRun(1000, func() {
		if d := a.Arrive(arrival); d.Outcome != Allowed {
			t.Fatalf("the arrival is %v", d.Outcome)
		}
	}), 0)
}
