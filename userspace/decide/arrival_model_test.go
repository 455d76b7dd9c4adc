package decide

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"egress-guard/userspace/wire/trace"
)

// A modelFunction is the rule for unread calls, written as plainly as it can be.
type modelFunction struct {
	name, tenant string
	ignores      bool
	// received is when each trace last came, and sentOn whether a send has followed.
	received map[trace.ID]time.Time
	sentOn   map[trace.ID]bool
}

const modelTTL = time.Minute

func (f *modelFunction) couldHaveSent(id trace.ID, to *modelFunction) bool {
	return !f.ignores && !to.ignores && f.tenant == to.tenant && f.sentOn[id] && time.Since(f.received[id]) < modelTTL
}

func TestTheCallerIsTheOneThatTheRuleNames(t *testing.T) {
	rapid.Check(t, func(r *rapid.T) {
		rapid.SyncTest(r, func(r *rapid.T) {
			var functions []*modelFunction
			for n := range 4 {
				tenant := rapid.SampledFrom([]string{"blue", "blue", "green"}).Draw(r, "tenant")
				functions = append(functions, &modelFunction{
					name: fmt.Sprint(tenant, "/", n), tenant: tenant, ignores: rapid.IntRange(0, 5).Draw(r, "ignores") == 5,
					received: map[trace.ID]time.Time{}, sentOn: map[trace.ID]bool{},
				})
			}
			var w *world
			callers := map[*modelFunction]*Caller{}
			start := func() {
				w = newWorld(t, 10)
				for _, f := range functions {
					callers[f] = w.function(f.name, `rules: [{matches: "//gw", ttl: 60, budget: {local: unlimited, global: 0}}]`,
						map[bool]string{true: "arrivals: ignore"}[f.ignores])
				}
			}
			start()
			receivers := map[trace.ID][]*modelFunction{} // the last first
			anyFunction := rapid.Map(rapid.IntRange(0, len(functions)-1), func(i int) *modelFunction { return functions[i] })

			arrive := func(r *rapid.T) {
				to, id := anyFunction.Draw(r, "callee"), trace.ID{rapid.ByteRange(0, 2).Draw(r, "trace")}
				var got, want string
				if i := slices.IndexFunc(receivers[id], func(f *modelFunction) bool { return f.couldHaveSent(id, to) }); i >= 0 {
					want = receivers[id][i].name
				}
				expected := w.ExpectsUnreadCalls()
				if d := deliver(callers[to], id); d.Outcome != Unmatched {
					got = d.Function
				}
				if got != want || want != "" && !expected {
					r.Fatalf("charged to %q, want %q; it was expected: %v", got, want, expected)
				}
				if !id.IsZero() {
					to.sentOn[id] = to.sentOn[id] && time.Since(to.received[id]) < modelTTL
					to.received[id], receivers[id] = time.Now(), slices.Insert(receivers[id], 0, to)
				}
			}
			r.Repeat(map[string]func(*rapid.T){
				"arrive": arrive, "arrive again": arrive,
				"send": func(r *rapid.T) {
					f := anyFunction.Draw(r, "sender")
					callers[f].SentUnread("gw:443", 1)
					for id := range f.received {
						f.sentOn[id] = true
					}
				},
				"send where no rule matches": func(r *rapid.T) { callers[anyFunction.Draw(r, "sender")].SentUnread("other:443", 1) },
				"wait":                       func(r *rapid.T) { time.Sleep(time.Duration(rapid.IntRange(0, 3).Draw(r, "quarters")) * modelTTL / 4) },
				"upgrade": func(r *rapid.T) {
					saved, err := w.SaveArrivals()
					if err != nil {
						r.Fatal(err)
					}
					start()
					if err := w.RestoreArrivals(saved); err != nil {
						r.Fatal(err)
					}
				},
			})
		})
	})
}
