package limiter

import (
	"context"
	"flag"
	"os"
	"testing"
	"time"

	"pgregory.net/rapid"

	"egress-guard/policy"
	"egress-guard/userspace/wire/trace"
)

func TestMain(m *testing.M) {
	_ = flag.Set("rapid.seed", "1") // the command line may still choose another
	_ = flag.Set("rapid.steps", "150")
	os.Exit(m.Run())
}

// model is the meaning of the budgets, written with no thought for cost: it
// keeps the time of every admitted request, and has no sweeper.
type model struct {
	capacity int
	windows  map[modelKey][]time.Time // of the latest window
	traces   map[modelKey]*modelTrace
}

type modelKey struct {
	counter  Counter
	budget   Budget
	function string
	trace    trace.ID
}

type modelTrace struct {
	owner   string
	used    int64
	expires time.Time
}

func keyOf(c Charge, b Budget) modelKey {
	if b == Local || b == Lifetime {
		return modelKey{c.Counter.ForTraces(), b, "", c.Trace}
	}
	return modelKey{c.Counter.ForFunctions(), b, c.Function, trace.ID{}}
}

func (m *model) expire(now time.Time) {
	for key, times := range m.windows {
		if now.Sub(times[0]) >= key.counter.TTL {
			delete(m.windows, key)
		}
	}
	for key, t := range m.traces {
		if !now.Before(t.expires) {
			delete(m.traces, key)
		}
	}
}

func (m *model) hasRoom(function string) bool {
	own, free := 0, m.capacity-len(m.traces)
	for _, t := range m.traces {
		if t.owner == function {
			own++
		}
	}
	return free > 0 && (own == 0 || own+1 <= 3*(free-1))
}

func (m *model) charge(c Charge, now time.Time) (v Verdict) {
	m.expire(now)
	known := m.traces[keyOf(c, Lifetime)]
	full := !c.Trace.IsZero() && known == nil && !m.hasRoom(c.Function)
	if full && c.Limits.Local != 0 && c.Limits.Lifetime != 0 {
		v.Overflow, c.Trace = true, trace.ID{}
	}
	seen := []Charge{c}
	if c.Counter.Observe {
		seen = append(seen, c)
		seen[1].Counter.Observe = false
	}
	budgets := []Budget{Global, Total}
	if !c.Trace.IsZero() {
		budgets[0] = Local
	}
	for _, b := range budgets {
		used, wait := 0, c.Counter.TTL
		for _, c := range seen {
			if times := m.windows[keyOf(c, b)]; times != nil {
				used, wait = used+len(times), min(wait, times[0].Add(c.Counter.TTL).Sub(now))
			}
		}
		if limit := c.Limit(b); limit >= 0 && int64(used) >= limit && wait > v.RetryAfter {
			v.Spent, v.RetryAfter = b, wait
		}
	}
	var lifetime int64
	for _, c := range seen {
		if t := m.traces[keyOf(c, Lifetime)]; t != nil {
			lifetime += t.used
		}
	}
	if !c.Trace.IsZero() && c.Limits.Lifetime >= 0 && lifetime >= c.Limits.Lifetime {
		v.Spent, v.RetryAfter = Lifetime, 0
	}
	v.Allowed = v.Spent == 0

	if known == nil && !c.Trace.IsZero() && !full && (v.Spent != Total || c.Counter.Observe) {
		known = &modelTrace{owner: c.Function}
		m.traces[keyOf(c, Lifetime)] = known
	}
	if known != nil {
		known.expires = now.Add(c.Counter.Hold(v.RetryAfter > 0 && c.Limits.Lifetime >= 0))
	}
	if v.Allowed {
		for _, b := range budgets {
			m.windows[keyOf(c, b)] = append(m.windows[keyOf(c, b)], now)
		}
		if known != nil {
			known.used++
		}
	}
	return v
}

var anyCharge = rapid.Custom(func(t *rapid.T) Charge {
	limit := rapid.SampledFrom([]int64{policy.Unlimited, 2, 1, policy.Unlimited, 3, 8, 0})
	return Charge{
		Function: rapid.SampledFrom([]string{"a", "b", "c"}).Draw(t, "function"),
		Trace:    trace.ID{rapid.ByteRange(0, 12).Draw(t, "trace")},
		Counter: rapid.SampledFrom([]Counter{
			{TTL: 5 * time.Second},
			{TTL: 5 * time.Second, Observe: true},
			{TTL: 5 * time.Second, Scope: "tenant"},
			{TTL: 2 * time.Second, Name: "api"},
			{TTL: 2 * time.Second, Name: "api", Scope: "tenant"},
		}).Draw(t, "counter"),
		Limits: policy.Budget{
			Local: limit.Draw(t, "local"), Global: limit.Draw(t, "global"),
			Total: limit.Draw(t, "total"), Lifetime: limit.Draw(t, "lifetime"),
		},
	}
})

// The table decides as the model does, whenever it is swept or handed over.
func TestTableAgainstModel(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rapid.SyncTest(t, func(t *rapid.T) {
			capacity := rapid.SampledFrom([]int{1, 4, 9, 100}).Draw(t, "capacity")
			table := NewTable(capacity)
			m := model{capacity, map[modelKey][]time.Time{}, map[modelKey]*modelTrace{}}
			t.Repeat(map[string]func(*rapid.T){
				"charge": func(t *rapid.T) {
					for _, c := range rapid.SliceOfN(anyCharge, 1, 8).Draw(t, "charges") {
						got, want := table.Charge(c), m.charge(c, time.Now())
						got.First, got.Demand, got.Reset = false, want.Demand, 0
						if got != want {
							t.Fatalf("%+v:\n got %+v\nwant %+v", c, got, want)
						}
					}
				},
				"wait": func(t *rapid.T) {
					time.Sleep(time.Duration(rapid.IntRange(1, 6).Draw(t, "halves")) * time.Second / 2)
				},
				"maintain": func(t *rapid.T) {
					if rapid.IntRange(0, 19).Draw(t, "upgrade") == 10 {
						next := NewTable(capacity)
						handOver(t, table, next)()
						table = next
						return
					}
					m.expire(time.Now())
					if table.sweep(context.Background()); table.Len() != len(m.traces) {
						t.Fatalf("%d traces after a sweep, want %d", table.Len(), len(m.traces))
					}
				},
			})
		})
	})
}
