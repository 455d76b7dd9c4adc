package decide

import (
	"bytes"
	"encoding/json"
	"fmt"
	"log/slog"
	"reflect"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil"

	"egress-guard/policy"
	"egress-guard/userspace/limiter"
	"egress-guard/userspace/wire/header"
	"egress-guard/userspace/wire/trace"
)

var anyURL = []byte("http://api.test/pay?token=secret")

// A world is a Guard with what it has logged and reported.
type world struct {
	*Guard
	t        testing.TB
	table    *limiter.Table
	log      bytes.Buffer
	reported []string
}

// Lookup implements Received: only trace 1 has reached anyone.
func (*world) Lookup(_, _ string, id trace.ID) bool { return id == trace.ID{1} }

func newWorld(t testing.TB, maxTraces int) *world {
	w := &world{t: t, table: limiter.NewTable(maxTraces)}
	w.Guard = New(Options{
		Limiter:   w.table,
		Logger:    slog.New(slog.NewTextHandler(&w.log, nil)),
		OnRefusal: func(cgroup string, d Decision) { w.reported = append(w.reported, cgroup+" "+d.Budget.String()) },
		Received:  w,
	})
	return w
}

// selection puts function under one rule for api.test, of a minute.
func (w *world) selection(function, budget string, more ...string) policy.Selection {
	text := fmt.Sprintf("cgroup: /fn\nrules: [{matches: api.test, ttl: 60, budget: {%s}}]\n%s", budget, strings.Join(more, "\n"))
	p, err := policy.Parse("test.yaml", []byte(text))
	if err != nil {
		w.t.Fatal(err)
	}
	return policy.Selection{Policy: p, Function: function}
}

func (w *world) caller(function, budget string, more ...string) *Caller {
	c := w.NewCaller("/fn/" + function)
	c.Bind(w.selection(function, budget, more...))
	return c
}

func (w *world) lines(text string) int {
	w.Flush()
	return strings.Count(w.log.String(), text)
}

// Decide is DecideRequest for a call with no header fields.
func (c *Caller) Decide(url []byte, id trace.ID) Decision {
	return c.DecideRequest(url, id, header.Fields{})
}

func forwarded(c *Caller, n int, id trace.ID) (count int) {
	for range n {
		if c.Decide(anyURL, id).Forward() {
			count++
		}
	}
	return count
}

func equal[T any](t testing.TB, what string, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("%s:\n got %+v\nwant %+v", what, got, want)
	}
}

func TestReloadKeepsCounts(t *testing.T) {
	w := newWorld(t, 10)
	c := w.caller("a", "local: 3, global: 2")
	equal(t, "traced", forwarded(c, 9, trace.ID{1}), 3)
	equal(t, "untraced", forwarded(c, 9, trace.ID{}), 2)
	equal(t, "another URL", c.Decide([]byte("http://other.test/"), trace.ID{1}).Outcome, Unmatched)

	c.Bind(policy.Selection{})
	equal(t, "under no policy", forwarded(c, 9, trace.ID{1}), 9)

	c.Bind(w.selection("a", "local: 5, global: 3"))
	equal(t, "traced, under a higher limit", forwarded(c, 9, trace.ID{1}), 2)
	equal(t, "untraced, under a higher limit", forwarded(c, 9, trace.ID{}), 1)
}

func TestTenantsDoNotShareTraces(t *testing.T) {
	w := newWorld(t, 10)
	for _, tenant := range []string{"blue", "green"} {
		s := w.selection(tenant+"/a", "local: 3, global: 0")
		s.Scope = tenant
		c := w.NewCaller("/pod")
		c.Bind(s)
		equal(t, tenant, forwarded(c, 9, trace.ID{1}), 3)
	}
}

func TestObserveForwardsAndReports(t *testing.T) {
	w := newWorld(t, 10)
	c := w.caller("a", "local: 16, global: 1", "mode: observe")
	c.CountConnection(HTTP1)
	equal(t, "forwarded", forwarded(c, 40, trace.ID{1}), 40)
	forwarded(c, 1, trace.ID{2})
	equal(t, "stats", w.Stats(), []FunctionStats{{
		Function: "a", Allowed: 17, WouldRefuse: 24,
		Connections: map[string]uint64{"http1": 1}, Limits: map[string]uint64{},
		Budgets: []BudgetStats{{"local", 40, 1, 16, 24}, {"total", 41, 41, -1, 0}, {"lifetime", 40, 1, -1, 0}},
	}})
	equal(t, "log lines", w.lines("would be refused"), 1)
}

func TestMadeUpTracesAreChargedAsUntraced(t *testing.T) {
	w := newWorld(t, 10)
	c := w.caller("a", "local: 3, global: 2", "traces: received")
	equal(t, "made up", forwarded(c, 1, trace.ID{2})+forwarded(c, 1, trace.ID{3})+forwarded(c, 1, trace.ID{4}), 2)
	if d := c.Decide(anyURL, trace.ID{5}); d.Budget != Global || !strings.Contains(d.Detail(), "made up") {
		t.Errorf("got %+v: %s", d, d.Detail())
	}
	equal(t, "received", forwarded(c, 9, trace.ID{1}), 3)
	equal(t, "under traces: any", forwarded(w.caller("b", "local: 3, global: 0"), 9, trace.ID{6}), 3)
}

func TestFullTableIsReported(t *testing.T) {
	w := newWorld(t, 1)
	c := w.caller("a", "local: 3, global: 2")
	forwarded(c, 1, trace.ID{1})
	equal(t, "with no room", forwarded(c, 9, trace.ID{2}), 2)
	if detail := c.Decide(anyURL, trace.ID{2}).Detail(); !strings.Contains(detail, "--max-traces") {
		t.Errorf("the detail does not name the cause: %s", detail)
	}
	equal(t, "limits", w.Stats()[0].Limits, map[string]uint64{"max_traces": 10})
	equal(t, "log lines", w.lines("limit=max_traces"), 1)
}

func TestRefusalIsLoggedOncePerBudgetAndWindow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, 10)
		c := w.caller("a", "local: 1, global: 1")
		for range 2 {
			forwarded(c, 9, trace.ID{1})
			forwarded(c, 9, trace.ID{})
			time.Sleep(time.Minute)
		}
		equal(t, "reported", w.reported, []string{"/fn/a local", "/fn/a global", "/fn/a local", "/fn/a global"})
		equal(t, "lines", w.lines("\n"), 4)
		equal(t, "lines with the trace", w.lines("function=a budget=local limit=1 trace_id="+trace.ID{1}.String()), 2)
		equal(t, "lines with the query", w.lines("secret"), 0)
	})
}

func TestFloodOfRefusedTracesDoesNotFloodTheLog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, 10_000)
		flood, neighbour := w.caller("flood", "local: 1, global: 1"), w.caller("b", "local: 0, global: 0")
		for i := range 1000 {
			forwarded(flood, 2, trace.ID{1, byte(i), byte(i >> 8)})
		}
		forwarded(neighbour, 1, trace.ID{})
		equal(t, "the flood's lines", w.lines("function=flood"), refusalLogBurst)
		equal(t, "the neighbour's", w.lines("function=b"), 1)

		time.Sleep(time.Second)
		forwarded(flood, 2, trace.ID{2})
		equal(t, "lines that own up", w.lines("lines_dropped=900"), 1)
	})
}

func TestProblem(t *testing.T) {
	id, _ := trace.ParseID("4bf92f3577b34da6a3ce929d0e0e4736")
	d := Decision{Budget: Local, Limit: 20, RetryAfter: 41250*time.Millisecond - 1, Function: "checkout", Trace: id}
	equal(t, "forwarded", d.Forward(), false)
	equal(t, "Retry-After", d.RetryAfterSeconds(), 42)
	equal(t, "body", string(d.AppendProblem(nil)), `{"title":"Too Many Requests","status":429,"name":"RateLimitError",`+
		`"detail":"Rate limit exceeded for trace 4bf92f3577b34da6a3ce929d0e0e4736. Retry after 41250ms.",`+
		`"retryAfterMs":41250,"budget":"local","limit":20,"function":"checkout","traceId":"4bf92f3577b34da6a3ce929d0e0e4736"}`)

	fields := func(d Decision) (body map[string]any) {
		if err := json.Unmarshal(d.AppendProblem(nil), &body); err != nil {
			t.Fatal(err)
		}
		return body
	}
	d = Decision{Budget: Lifetime, Trace: id}
	equal(t, "Retry-After of a lifetime", d.RetryAfterSeconds(), 0)
	equal(t, "retryAfterMs of a lifetime", fields(d)["retryAfterMs"], nil)

	d = Decision{Budget: Global, RetryAfter: 1, Function: "a\"\\\n\x1bé"}
	equal(t, "the least Retry-After", d.RetryAfterSeconds(), 1)
	equal(t, "the least retryAfterMs", fields(d)["retryAfterMs"], any(1.0))
	equal(t, "an odd name", fields(d)["function"], any(d.Function))
	equal(t, "detail", fields(d)["detail"], any(d.Detail()))
	equal(t, "traceId of an untraced request", fields(d)["traceId"], nil)
}

func TestMetrics(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, 10)
		c := w.caller("a", "local: 4, global: 1")
		forwarded(c, 1, trace.ID{1})
		forwarded(c, 6, trace.ID{2})
		go w.table.Sweep(t.Context(), time.Second)
		time.Sleep(61 * time.Second)
		forwarded(c, 1, trace.ID{3})

		const want = `
# HELP egress_guard_budget_used_ratio Requests in each ended window, those over budget included, divided by the limit.
# TYPE egress_guard_budget_used_ratio histogram
egress_guard_budget_used_ratio_bucket{budget="local",function="a",le="0.1"} 0
egress_guard_budget_used_ratio_bucket{budget="local",function="a",le="0.25"} 1
egress_guard_budget_used_ratio_bucket{budget="local",function="a",le="0.5"} 1
egress_guard_budget_used_ratio_bucket{budget="local",function="a",le="0.75"} 1
egress_guard_budget_used_ratio_bucket{budget="local",function="a",le="0.9"} 1
egress_guard_budget_used_ratio_bucket{budget="local",function="a",le="1"} 1
egress_guard_budget_used_ratio_bucket{budget="local",function="a",le="2"} 2
egress_guard_budget_used_ratio_bucket{budget="local",function="a",le="5"} 2
egress_guard_budget_used_ratio_bucket{budget="local",function="a",le="10"} 2
egress_guard_budget_used_ratio_sum{budget="local",function="a"} 1.75
egress_guard_budget_used_ratio_count{budget="local",function="a"} 2
# HELP egress_guard_requests_total Requests, by what was decided.
# TYPE egress_guard_requests_total counter
egress_guard_requests_total{decision="allowed",function="a"} 6
egress_guard_requests_total{decision="refused",function="a"} 2
egress_guard_requests_total{decision="unmatched",function="a"} 0
egress_guard_requests_total{decision="would_refuse",function="a"} 0
# HELP egress_guard_table_entries Traces in the table, expired ones included until they are swept.
# TYPE egress_guard_table_entries gauge
egress_guard_table_entries 1
`
		if err := testutil.CollectAndCompare(w, strings.NewReader(want),
			"egress_guard_budget_used_ratio", "egress_guard_requests_total", "egress_guard_table_entries"); err != nil {
			t.Error(err)
		}

		odd := w.caller("not UTF-8 \xff", "local: 1, global: 1", "traces: received")
		odd.CountLimit("head_size")
		forwarded(odd, 2, trace.ID{9})
		if problems, err := testutil.CollectAndLint(w); err != nil || len(problems) > 0 {
			t.Errorf("lint: %v, %v", problems, err)
		}
	})
}

func TestSeriesGoWithTheLastCaller(t *testing.T) {
	w := newWorld(t, 10)
	idle := testutil.CollectAndCount(w)
	one, two := w.caller("a", "local: 1, global: 1"), w.caller("a", "local: 1, global: 1")
	forwarded(one, 1, trace.ID{})
	one.Bind(policy.Selection{})
	two.Bind(w.selection("a", "local: 2, global: 2"))
	equal(t, "allowed, after a reload", w.Stats()[0].Allowed, 1)

	two.Bind(policy.Selection{})
	two.CountConnection(Opaque)
	equal(t, "series", testutil.CollectAndCount(w), idle)
}

func TestAllowanceIsPerFunctionAndFollowsTheCaller(t *testing.T) {
	w := newWorld(t, 10)
	const budget = "local: 1, global: 1"
	a1, a2, b := w.caller("a", budget), w.caller("a", budget), w.caller("b", budget)
	equal(t, "all of it", a1.Reserve(Allowance), true)
	equal(t, "more, in the same function", a2.Reserve(1), false)

	a1.Bind(w.selection("b", budget))
	equal(t, "in the function that it left", a2.Reserve(Allowance), true)
	equal(t, "in the one that it joined", b.Reserve(1), false)
	a1.Release(Allowance)
	equal(t, "once released", b.Reserve(Allowance), true)
}

func BenchmarkDecide(b *testing.B) {
	c := newWorld(b, 10).caller("a", "local: 1000000000, global: 0")
	b.ReportAllocs()
	for b.Loop() {
		c.Decide(anyURL, trace.ID{1})
	}
}

func TestALoggedChainClaimsNoMoreThanIsKnown(t *testing.T) {
	w := newWorld(t, 100)
	c := w.caller("a", "local: 3, global: 0", "traces: received")
	forwarded(c, 1, trace.ID{2})
	equal(t, "lines for a made-up id", w.lines("made_up"), 1)
	equal(t, "chains for a made-up id", w.lines("shape"), 0)

	forwarded(c, 4, trace.ID{1})
	equal(t, "chains that say that they are inferred", w.lines("inferred"), 1)
}

func TestEnforces(t *testing.T) {
	w := newWorld(t, 10)
	c := w.caller("a", "local: 1, global: 1")
	equal(t, "a URL with a rule", c.Enforces(anyURL), true)
	equal(t, "a URL with none", c.Enforces([]byte("http://other.test/")), false)
	equal(t, "requests left afterwards", forwarded(c, 9, trace.ID{}), 1)
	equal(t, "in observe mode", w.caller("b", "local: 1, global: 1", "mode: observe").Enforces(anyURL), false)
	equal(t, "with no policy", w.NewCaller("/other").Enforces(anyURL), false)
}
