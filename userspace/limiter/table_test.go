package limiter

import (
	"encoding/binary"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"egress-guard/policy"
	"egress-guard/userspace/wire/trace"
)

// nth returns a charge of a function's nth trace, which admits one request a
// minute. Untraced requests, those of trace 0, are all refused.
func nth(function string, n int) Charge {
	var id trace.ID
	binary.BigEndian.PutUint64(id[8:], uint64(n))
	return Charge{
		Function: function,
		Trace:    id,
		Counter:  Counter{TTL: time.Minute},
		Limits:   policy.Budget{Local: 1, Global: 0, Total: policy.Unlimited, Lifetime: policy.Unlimited},
	}
}

// fill charges the traces from first on, n of them, and returns how many passed.
func fill(t *Table, function string, first, n int) (admitted int) {
	for i := range n {
		if t.Charge(nth(function, first+i)).Allowed {
			admitted++
		}
	}
	return admitted
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s = %+v, want %+v", what, got, want)
	}
}

func TestFillerKeepsToItsShare(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table := NewTable(4000)
		equal(t, "the filler's traces", fill(table, "filler", 1, 5000), 3000)
		v := table.Charge(nth("filler", 9999))
		if !v.Overflow || v.Spent != Global {
			t.Errorf("a trace with no room got %+v, want it charged as untraced", v)
		}
		equal(t, "a latecomer's traces", fill(table, "late", 10_001, 5000), 750)
		equal(t, "the next one's traces", fill(table, "later", 20_001, 5000), 187)
		equal(t, "the budget that refuses the oldest trace", table.Charge(nth("filler", 1)).Spent, Local)

		time.Sleep(time.Minute) // and no sweep
		equal(t, "traces once the others have expired", fill(table, "late", 30_001, 5000), 3000)
	})
}

func TestSweeperEmptiesTheTable(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const n = 3 * chunkLen
		table := NewTable(DefaultMaxTraces)
		go table.Sweep(t.Context(), 10*time.Second)
		fill(table, "a", 1, n)
		time.Sleep(35 * time.Second)
		fill(table, "b", n+1, n)

		time.Sleep(30 * time.Second)
		equal(t, "traces", table.Len(), n)
		equal(t, "live traces admitted again", fill(table, "b", n+1, n), 0)

		time.Sleep(2 * time.Minute)
		equal(t, "traces", table.Len(), 0)
		ts := &table.traces
		equal(t, "chunks", len(ts.entries.chunks)+len(ts.buckets.chunks), 2)
		equal(t, "other things held",
			len(table.accounts)+len(ts.queues)+len(ts.counters.numbers)+len(ts.owners.numbers)+len(ts.users.numbers), 0)
	})
}

// The filler has room only once all of its neighbour's traces are gone.
func TestCrowdedTableLeavesNoBacklogToARequest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table := NewTable(40_000)
		go table.Sweep(t.Context(), time.Hour)
		fill(table, "filler", 1, 29_000)
		for i := range 8000 {
			c := nth("neighbour", 1+i)
			c.Counter.TTL = time.Second
			table.Charge(c)
		}
		time.Sleep(time.Second + 2*crowdedInterval)
		start := time.Now()
		equal(t, "the filler's new traces", fill(table, "filler", 30_001, 2000), 1000)
		equal(t, "their wait", time.Since(start), 0)
	})
}

func TestEachWindowIsReportedOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table := NewTable(10)
		var got []ClosedWindow
		table.OnClose(func(w ClosedWindow) { got = append(got, w) })
		table.Charge(nth("a", 1))
		time.Sleep(30 * time.Second)
		table.Charge(nth("b", 1))
		time.Sleep(30 * time.Second)
		table.Charge(nth("c", 1)) // closes the first window
		untraced := nth("d", 0)
		untraced.Limits.Global = 4
		table.Charge(untraced)
		time.Sleep(time.Minute)
		table.sweep(t.Context())
		table.sweep(t.Context())
		if want := []ClosedWindow{{"b", Local, 2, 1}, {"d", Global, 1, 4}, {"c", Local, 1, 1}}; !slices.Equal(got, want) {
			t.Errorf("closed %v, want %v", got, want)
		}
	})
}

func TestSettleFollowsTheStoresWindows(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table, c := NewTable(10), nth("a", 1)
		endsIn := func(d time.Duration) Shared { return Shared{Ends: [Budgets]time.Time{Local: time.Now().Add(d)}} }

		equal(t, "late in the store's window", table.Settle(c, endsIn(time.Second)).Allowed, true)
		time.Sleep(time.Second)
		equal(t, "early in its next", table.Settle(c, endsIn(time.Minute)).Allowed, true)
		equal(t, "a slow answer from the one before", table.Settle(c, endsIn(-time.Millisecond)).Allowed, true)
		equal(t, "after the store lost its counts", table.Settle(c, endsIn(time.Minute)).Spent, Local)
		equal(t, "without the store", table.Charge(c).Spent, Local)
	})
}

func TestLateRefusalDoesNotSilenceTheNextWindow(t *testing.T) {
	table, c := NewTable(10), nth("a", 1)
	table.Settle(c, Shared{Spent: Local, RetryAfter: time.Millisecond})
	equal(t, "allowed in the next window", table.Charge(c).Allowed, true)
	equal(t, "its refusal is a first", table.Charge(c).First, true)
}

func TestChargeDoesNotAllocate(t *testing.T) {
	table, n := NewTable(DefaultMaxTraces), 0
	var l Limiter = table
	equal(t, "allocations", testing.AllocsPerRun(1000, func() {
		n++
		l.Charge(nth("a", n))
		l.Charge(nth("b", n))
		l.Charge(nth("a", 0))
	}), 0)
}
