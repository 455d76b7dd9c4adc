package decide

import (
	"encoding/binary"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"egress-guard/policy"
	"egress-guard/userspace/decide/callgraph"
	"egress-guard/userspace/limiter"
	"egress-guard/userspace/wire/trace"
)

const (
	fiveEach = `rules: [{matches: ".*", ttl: 60, budget: {local: 5, global: 0}}]`
	// withExemption also leaves the calls to a database out of every budget.
	withExemption = `rules:
- {matches: "//db", ttl: 60, counter: db, budget: {local: unlimited, global: unlimited}}
- {matches: "//gw", ttl: 60, budget: {local: 5, global: 0}}`
	// endless is where the tests' loops give up.
	endless = 100
)

var looping = trace.ID{1}

func numbered(n int) (id trace.ID) {
	binary.BigEndian.PutUint64(id[8:], uint64(n)+1)
	return id
}

// function binds a new cgroup to a function. The name "blue/a" puts it in the tenant blue.
func (w *world) function(name string, lines ...string) *Caller {
	p, err := policy.Parse("test.yaml", []byte("cgroup: /fn\n"+strings.Join(lines, "\n")))
	if err != nil {
		w.t.Fatal(err)
	}
	s := policy.Selection{Policy: p, Function: name}
	if tenant, _, found := strings.Cut(name, "/"); found {
		s.Scope = tenant
	}
	c := w.NewCaller("/fn/" + name)
	c.Bind(s)
	return c
}

func pathTo(c *Caller) string { return "/functions/v1/" + c.Function() }

// deliver is the gateway gw passing a request to a function.
func deliver(to *Caller, id trace.ID) Decision {
	return to.Arrive(Arrival{Trace: id, Host: []byte("gw"), Target: []byte(pathTo(to) + "?token=secret"), Held: true})
}

// callUnread is a function calling another through gw, over TLS.
func callUnread(from, to *Caller, id trace.ID) Decision {
	from.SentUnread("gw:443", 100)
	return deliver(to, id)
}

// goRound has the functions call each other in a ring, and returns how many calls got through.
func goRound(call func(from, to *Caller, id trace.ID) Decision, ring ...*Caller) (calls int) {
	deliver(ring[0], looping)
	for calls < endless && call(ring[calls%len(ring)], ring[(calls+1)%len(ring)], looping).Forward() {
		calls++
	}
	return calls
}

func TestAnUnreadLoopEndsAtLocal(t *testing.T) {
	w := newWorld(t, 10)
	a, b := w.function("a", fiveEach), w.function("b", fiveEach)
	equal(t, "calls", goRound(callUnread, a, b), 5)

	d := callUnread(b, a, looping)
	equal(t, "the refusal", fmt.Sprintln(d.Outcome, d.Function, d.Budget, d.Limit, d.Trace == looping), "refused b local 5 true\n")
	equal(t, "log lines", w.lines(`chain="a → b → a, 3 times" shape=cycle retry_after_ms`), 1)
	equal(t, "lines that name the callee", w.lines("arrived_at=a"), 1)
	equal(t, "paths and queries in the log", w.lines("functions/v1")+w.lines("secret"), 0)
}

func TestOnlyLocalAndLifetimeAreCharged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, 10)
		a := w.function("a", `rules: [{matches: ".*", ttl: 60, budget: {local: 5, lifetime: 7, global: 1, total: 1}}]`)
		equal(t, "calls in the first window", goRound(callUnread, a), 5)
		equal(t, "untraced calls left", forwarded(a, 3, trace.ID{}), 1)

		time.Sleep(61 * time.Second)
		equal(t, "calls in the second", goRound(callUnread, a), 2)
		equal(t, "what is spent", callUnread(a, a, looping).Budget, Lifetime)
		w.Flush()
	})
}

func TestArrivalsThatNoFunctionCouldHaveSentAreFree(t *testing.T) {
	w := newWorld(t, 10)
	a := w.function("a", withExemption)
	a.SentUnread("gw:443", 1) // before the trace came
	for range 1000 {
		equal(t, "an outside trace", deliver(a, looping).Outcome, Unmatched)
		a.SentUnread("matches-no-rule:443", 1)
	}
	for range 1000 {
		equal(t, "no trace", callUnread(a, a, trace.ID{}).Outcome, Unmatched)
	}
	equal(t, "traces in the table", w.table.Len(), 0)
}

func TestTheCallersModeDecides(t *testing.T) {
	w := newWorld(t, 10)
	observing, enforcing := w.function("a", fiveEach, "mode: observe"), w.function("b", fiveEach)
	for i, want := range []Outcome{WouldRefuse, Refused} {
		pair := []*Caller{observing, enforcing}
		deliver(pair[i], numbered(i))
		pair[i].SentUnread("gw:443", 1)
		for range 5 {
			deliver(pair[1-i], numbered(i))
		}
		equal(t, pair[i].Function(), deliver(pair[1-i], numbered(i)).Outcome, want)
	}
	equal(t, "an arrival that is not held", observing.Arrive(Arrival{Trace: numbered(1)}).Outcome, WouldRefuse)
}

func TestARefusedArrivalMakesNoCaller(t *testing.T) {
	w := newWorld(t, 10)
	a, b := w.function("a", fiveEach), w.function("b", fiveEach, "mode: observe")
	goRound(callUnread, a)
	callUnread(a, b, looping)
	b.SentUnread("gw:443", 1)
	equal(t, "the caller", deliver(a, looping).Function, "a")
}

func TestTheHostThatArrivesChoosesTheRule(t *testing.T) {
	for _, host := range []string{"gw", "gw.", "gw.:443"} {
		a := newWorld(t, 10).function("a", withExemption)
		equal(t, "calls to "+host, goRound(func(from, to *Caller, id trace.ID) Decision {
			from.SentUnread("gw:443", 1)
			from.SentUnread("db:443", 1)
			return to.Arrive(Arrival{Trace: id, Host: []byte(host), Target: []byte(pathTo(to)), Held: true})
		}, a), 5)
	}
}

func TestTenantsShareOnlyANamedCounter(t *testing.T) {
	const shared = `rules: [{matches: ".*", ttl: 60, counter: both, budget: {local: 5, global: 0}}]`
	for _, c := range []struct {
		caller, callee string
		want           Outcome
	}{{fiveEach, fiveEach, Unmatched}, {shared, fiveEach, Unmatched}, {fiveEach, shared, Unmatched}, {shared, shared, Refused}} {
		w := newWorld(t, 10)
		goRound(callUnread, w.function("blue/a", c.caller))
		equal(t, c.caller+c.callee, deliver(w.function("green/a", c.callee), looping).Outcome, c.want)
	}
}

func TestAReloadAppliesToEarlierSends(t *testing.T) {
	w := newWorld(t, 10)
	a, b := w.function("a", fiveEach), w.function("b", fiveEach)
	goRound(callUnread, a)
	a.Bind(w.function("a", fiveEach, "arrivals: ignore").binding.Load().Selection)
	equal(t, "once the caller ignores arrivals", deliver(b, looping).Outcome, Unmatched)
}

func TestNoCallIsChargedTwice(t *testing.T) {
	read := func(from *Caller, url string, id trace.ID) bool { return from.Decide([]byte(url), id).Forward() }
	handOn := func(to *Caller, id trace.ID) Decision {
		return to.Arrive(Arrival{Trace: id, Host: []byte("gw"), Target: []byte(pathTo(to)), Local: true, Held: true})
	}
	for name, route := range map[string]func(w *world, from, to *Caller, id trace.ID) bool{
		"read as it left": func(_ *world, from, to *Caller, id trace.ID) bool {
			return read(from, "http://gw"+pathTo(to), id) && deliver(to, id).Forward()
		},
		"read as it left, and rewritten": func(_ *world, from, to *Caller, id trace.ID) bool {
			return read(from, "http://front/call", id) && deliver(to, id).Forward()
		},
		"a guarded gateway that ends TLS": func(w *world, _, to *Caller, id trace.ID) bool {
			return read(w.function("gateway", fiveEach), "http://gw"+pathTo(to), id) && deliver(to, id).Forward()
		},
		"a guarded gateway with no rule for it": func(w *world, _, to *Caller, id trace.ID) bool {
			return read(w.function("gateway", withExemption), "http://upstream"+pathTo(to), id) && deliver(to, id).Forward()
		},
		"a guarded gateway behind the end of TLS": func(w *world, _, to *Caller, id trace.ID) bool {
			gateway := w.function("gateway", `rules: [{matches: ".*", ttl: 60, budget: {local: 5, global: 0, total: 50}}]`)
			return gateway.Arrive(Arrival{Trace: id, Host: []byte("gw"), Target: []byte(pathTo(to)), Held: true}).Forward() &&
				read(gateway, "http://upstream"+pathTo(to), id) && deliver(to, id).Forward()
		},
		"a sidecar": func(w *world, _, to *Caller, id trace.ID) bool {
			sidecar := w.NewCaller("/sidecar")
			sidecar.Bind(to.binding.Load().Selection)
			return deliver(sidecar, id).Forward() && handOn(to, id).Forward()
		},
		"a sidecar in the cgroup of a busy function": func(_ *world, _, to *Caller, id trace.ID) bool {
			entered := to.Arrive(Arrival{Trace: id, Host: []byte("gw"), Target: []byte(pathTo(to)), Port: 15006, Held: true})
			to.SentUnread("gw:443", 1)
			return entered.Forward() && handOn(to, id).Forward()
		},
		"a sidecar whose own call is read": func(_ *world, _, to *Caller, id trace.ID) bool {
			return deliver(to, id).Forward() && read(to, "http://gw"+pathTo(to), id) && handOn(to, id).Forward()
		},
		"a gateway on the same host": func(_ *world, _, to *Caller, id trace.ID) bool { return handOn(to, id).Forward() },
	} {
		w := newWorld(t, 10)
		calls := goRound(func(from, to *Caller, id trace.ID) Decision {
			from.SentUnread("gw:443", 1)
			if route(w, from, to, id) {
				return Decision{Outcome: Allowed}
			}
			return Decision{}
		}, w.function("a", fiveEach), w.function("b", fiveEach))
		equal(t, name, calls, 5)
	}
}

func TestALocalArrivalAtTheSameServerIsNoHandOver(t *testing.T) {
	a := newWorld(t, 10).function("a", fiveEach)
	deliver(a, looping)
	a.SentUnread("gw:443", 1)
	calls := 0
	for calls < endless && a.Arrive(Arrival{Trace: looping, Host: []byte("gw"), Target: []byte(pathTo(a)), Local: true, Held: true}).Forward() {
		calls++
	}
	equal(t, "calls", calls, 5)
}

func TestManyReadCallsInFlightAreEachChargedOnce(t *testing.T) {
	w := newWorld(t, 10)
	a, b := w.function("a", strings.Replace(fiveEach, "5", "50", 1)), w.function("b", fiveEach)
	deliver(a, looping)
	a.SentUnread("gw:443", 1)
	for n := range 50 {
		a.Decide(fmt.Appendf(nil, "http://b/item/%d", n), looping)
	}
	for n := range 50 {
		equal(t, "an arrival", b.Arrive(Arrival{Trace: looping, Target: fmt.Appendf(nil, "/item/%d", n), Held: true}).Outcome, Unmatched)
	}
	equal(t, "one more", deliver(b, looping).Outcome, Refused)
}

func TestCallsToThirdPartiesDoNotPayForALoop(t *testing.T) {
	a, n := newWorld(t, 10).function("a", withExemption), 0
	equal(t, "calls", goRound(func(from, to *Caller, id trace.ID) Decision {
		for _, url := range []string{"http://db/", "http://db/row/%d", "http://unmatched/", "http://unmatched/%d"} {
			n++
			from.Decide([]byte(strings.Replace(url, "%d", fmt.Sprint(n), 1)), id)
		}
		from.SentUnread("gw:443", 1)
		return to.Arrive(Arrival{Trace: id, Host: []byte("gw"), Target: []byte("/"), Held: true})
	}, a), 5)
}

func TestALoopOverNodesEndsWithinTheBudgetPlusTheNodes(t *testing.T) {
	for nodes := 1; nodes <= 4; nodes++ {
		shared := limiter.NewTable(10)
		var ring []*Caller
		for n := range nodes {
			w := &world{t: t, Guard: New(Options{Limiter: shared, Remote: true})}
			ring = append(ring, w.function(fmt.Sprint("f", n), fiveEach))
		}
		equal(t, "a first arrival may wait", ring[0].ArrivalMayWait(looping), false)
		equal(t, "calls", goRound(callUnread, ring...), 5+nodes-1)
		equal(t, "a call may wait", ring[0].ArrivalMayWait(looping), true)
	}
}

func TestAFloodPushesOutOnlyItsOwnNewTraces(t *testing.T) {
	w := newWorld(t, 10)
	flooded, neighbour := w.function("a", fiveEach), w.function("b", fiveEach)
	goRound(callUnread, flooded)
	deliver(neighbour, trace.ID{2})
	for n := range 3 * maxSightings {
		deliver(flooded, numbered(n))
	}
	for n := range 3 * maxUnreadHosts {
		flooded.SentUnread(fmt.Sprintf("h%d:443", n), 1)
	}
	equal(t, "sightings", w.sightings.count, maxSightings)
	indexed := 0
	for n := range 3 * maxSightings {
		if w.sightings.byTrace.first(numbered(n)) != nil {
			indexed++
		}
	}
	equal(t, "the flood's traces in the index", indexed, maxSightings-2)
	equal(t, "hosts", len(w.Stats()[0].Unread), maxUnreadHosts)
	equal(t, "the loop", deliver(flooded, looping).Outcome, Refused)
	equal(t, "the neighbour's first call", callUnread(neighbour, neighbour, trace.ID{2}).Outcome, Allowed)

	flooded.Bind(policy.Selection{})
	equal(t, "sightings once it has gone", w.sightings.count, 1)
}

func BenchmarkNotedArrival(b *testing.B) {
	a, n := newWorld(b, 10).function("a", fiveEach), 0
	arrival := Arrival{Host: []byte("project.example"), Target: []byte("/functions/v1/checkout?id=1")}
	b.ReportAllocs()
	for b.Loop() {
		n++
		arrival.Trace = numbered(n)
		a.Arrive(arrival)
	}
}

func TestUnreadCallsAreExpectedOnlyWhileOneCouldCome(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, 10)
		a := w.function("a", fiveEach)
		a.SentUnread("gw:443", 1)
		deliver(a, looping)
		equal(t, "before a trace is sent on", w.ExpectsUnreadCalls(), false)
		a.SentUnread("gw:443", 1)
		equal(t, "after", w.ExpectsUnreadCalls(), true)
		time.Sleep(time.Minute)
		equal(t, "a ttl later", w.ExpectsUnreadCalls(), false)
	})
}

func TestASuccessorKeepsOrderAndVouchers(t *testing.T) {
	old, next := newWorld(t, 10), newWorld(t, 10)
	a := old.function("a", fiveEach)
	deliver(a, looping)
	a.Decide([]byte("http://gw/functions/v1/b"), looping)
	saved, err := old.SaveArrivals()
	equal(t, "saving", err, nil)

	a, b := next.function("a", fiveEach), next.function("b", fiveEach)
	a.SentUnread("gw:443", 1) // while the state is on its way
	equal(t, "restoring", next.RestoreArrivals(saved), nil)
	equal(t, "the call that was read", deliver(b, looping).Outcome, Unmatched)
	equal(t, "the next", deliver(b, looping).Outcome, Allowed)
	equal(t, "junk is an error", next.RestoreArrivals([]byte("junk")) != nil, true)
}

func TestLoopsReadAsCyclesByTheirPaths(t *testing.T) {
	const twenty = `rules: [{matches: ".*", ttl: 60, budget: {local: 20, global: 0}}]`
	arrive := func(at *Caller, path string) {
		at.Arrive(Arrival{Trace: looping, Host: []byte("gw"), Target: []byte(path), Held: true})
	}
	for name, c := range map[string]struct {
		hop  func(gateway, from, to *Caller, path string)
		want string
	}{
		"unread": {func(_, from, to *Caller, path string) {
			from.SentUnread("gw:443", 1)
			arrive(to, path)
		}, "a → b → a"},
		"within one process": {func(process, _, _ *Caller, path string) {
			process.Decide([]byte("http://gw"+path), looping)
			arrive(process, path)
		}, "g → g"},
		"a gateway that ends TLS": {func(gateway, from, to *Caller, path string) {
			from.SentUnread("gw:443", 1)
			if gateway.Decide([]byte("http://up"+path), looping).Forward() {
				arrive(to, path)
			}
		}, "a → b → a"},
		"a plain gateway": {func(gateway, from, to *Caller, path string) {
			from.Decide([]byte("http://gw"+path), looping)
			arrive(gateway, path)
			gateway.Decide([]byte("http://up"+path), looping)
			arrive(to, path)
		}, "a → b → a"},
		"only a plain gateway is guarded": {func(gateway, _, _ *Caller, path string) {
			arrive(gateway, path)
			gateway.Decide([]byte("http://up"+path), looping)
		}, "g → up → g"},
		"only a TLS gateway is guarded": {func(gateway, _, _ *Caller, path string) {
			gateway.Decide([]byte("http://up"+path), looping)
		}, "g → up → g"},
	} {
		w := newWorld(t, 10)
		gateway, ring := w.function("g", twenty), []*Caller{w.function("a", twenty), w.function("b", twenty)}
		paths := []string{"/functions/v1/ping", "/functions/v1/pong"}
		arrive(ring[0], paths[1])
		for n := range 21 {
			c.hop(gateway, ring[n%2], ring[(n+1)%2], paths[n%2])
		}
		got, _ := w.Chains().Report(looping)
		chain, _, _ := strings.Cut(got.Summary, ",")
		equal(t, name, []any{got.Shape, chain, got.Paths}, []any{callgraph.Cycle, c.want, paths})
	}
}

func TestAFunctionThatCallsTwoOthersInTurnIsAFanOut(t *testing.T) {
	w := newWorld(t, 10)
	a := w.function("a", fiveEach)
	deliver(a, looping)
	for n := range 6 {
		a.Decide(fmt.Appendf(nil, "http://gw/functions/v1/f%d", n%2), looping)
	}
	got, _ := w.Chains().Report(looping)
	equal(t, "the shape", got.Shape, callgraph.FanOut)
}

func TestStatsNameUnreadHostsAndThePathsOfASpentBudget(t *testing.T) {
	w := newWorld(t, 10)
	a := w.function("a", strings.Replace(fiveEach, "global: 0", "global: 4", 1))
	a.SentUnread("gw:443", 10)
	a.SentUnread("evil\x1b[2J:8443", 500)
	a.SentUnread("gw:443", 20)
	equal(t, "hosts", w.Stats()[0].Unread, []UnreadStats{{"evil%1B[2j:8443", 500}, {"gw", 30}})

	forwarded(a, 1, trace.ID{})
	equal(t, "paths within half the budget", len(w.Stats()[0].Paths), 0)
	for n := range 100 {
		forwarded(a, 1, trace.ID{})
		a.Decide(fmt.Appendf(nil, "http://db/row/%d", n), trace.ID{})
	}
	equal(t, "the busiest path", w.Stats()[0].Paths[0], callgraph.Path{URL: "http://api.test/pay", Requests: 100, OverBudget: 98})
}

func TestSendsOnTLSThatOffersNoHTTPAreNoCalls(t *testing.T) {
	w := newWorld(t, 10)
	a := w.function("a", fiveEach)
	a.OffersTLS("gw:443", false)
	equal(t, "arrivals after sends to a database", goRound(callUnread, a), endless)
	equal(t, "unread hosts", len(w.Stats()[0].Unread), 0)

	a.OffersTLS("gw:443", true)
	a.OffersTLS("gw:443", false)
	equal(t, "calls to a port that also serves HTTP", goRound(callUnread, a) <= 5, true)
}
