package callgraph

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"egress-guard/userspace/wire/trace"
)

func traceID(n int) (id trace.ID) {
	binary.BigEndian.PutUint64(id[8:], uint64(n)+1)
	return id
}

// play records calls, each "function url", on one trace. Those past limit are
// refused.
func play(r *Recorder, id trace.ID, limit int, calls ...string) {
	for i, text := range calls {
		function, url, _ := strings.Cut(text, " ")
		c := Call{
			Trace: id, Source: &Source{function, "/" + function}, URL: []byte(url),
			Requests: int64(i + 1), Limit: int64(limit), Reset: time.Minute,
		}
		if i >= limit {
			c.Spent, c.RetryAfter, c.Notable = "local", time.Minute, i == limit
		}
		r.Record(&c)
	}
}

// repeat returns n calls that go round pattern, with # as the call's number.
func repeat(n int, pattern ...string) []string {
	calls := make([]string, n)
	for i := range calls {
		calls[i] = strings.ReplaceAll(pattern[i%len(pattern)], "#", fmt.Sprint(i))
	}
	return calls
}

func mustReport(t rapid.TB, r *Recorder, id trace.ID) Report {
	t.Helper()
	report, ok := r.Report(id)
	if !ok {
		t.Fatal("the trace is not followed")
	}
	return report
}

func TestSummaries(t *testing.T) {
	listens := func(_, callee, authority string) bool {
		return map[string]string{"10.0.0.1:80": "/a", "10.0.0.2:8080": "/b"}[authority] == callee
	}
	for name, c := range map[string]struct {
		calls    []string
		want     string
		inferred bool
	}{
		"by name": {
			repeat(21, "checkout http://billing.shop.svc/", "billing http://checkout:8080/"),
			"cycle: checkout → billing → checkout, 10 times", true,
		},
		"through a gateway, with ids in the paths": {
			repeat(61, "shop/a http://gw/functions/v1/b/#", "shop/b http://gw/functions/v1/c/#", "shop/c http://gw/functions/v1/a/#"),
			"cycle: shop/a → shop/b → shop/c → shop/a, 20 times", true,
		},
		"by listener": {
			repeat(21, "a http://10.0.0.2:8080/a", "b http://10.0.0.1/"),
			"cycle: a → b → a, 10 times", false,
		},
		"by order": {
			repeat(21, "a http://10.9.0.2/", "b http://10.9.0.1/"),
			"cycle: a → b → a, 10 times", true,
		},
		"a self-call": {repeat(21, "a http://10.0.0.1/"), "cycle: a → a, 21 times", false},
		"a cycle behind an entry point, with calls on the side": {
			append([]string{"edge http://a/"}, repeat(30, "a http://db/", "a http://b/", "b http://a/")...),
			"cycle: a → b → a, 10 times", true,
		},
		"a fan-out whose order looks like a cycle": {
			repeat(21, "a http://10.0.0.2:8080/", "b http://db/"),
			"fan-out: a → b → db, 11 times", false,
		},
		"a fan-out after one call back": {
			append([]string{"a http://b/", "b http://a/"}, repeat(20, "a http://mail/#")...),
			"fan-out: a → {mail, b}, 21 calls", true,
		},
		"a function named api that calls a vendor's": {
			repeat(20, "api https://api.pay.example/api/#"), "fan-out: api → api.pay.example, 20 times", true,
		},
		"a function named api that calls itself": {
			repeat(20, "shop/api http://api.shop.svc/", "shop/api http://api/"), "cycle: shop/api → shop/api, 20 times", true,
		},
		"a fan-out to many paths": {repeat(100, "a http://store/item/#"), "fan-out: a → store, 100 times", true},
		"a fan-out to many hosts": {repeat(10, "a http://h#/"), "fan-out: a → {h0, h1, h2, 7 more}, 10 calls", true},
		"a line":                  {[]string{"a http://b/", "b http://c/", "c http://d/"}, "line: a → b → c → d", true},
	} {
		r := New(listens)
		play(r, traceID(0), len(c.calls)-1, c.calls...)
		got := mustReport(t, r, traceID(0))
		if text := fmt.Sprint(got.Shape, ": ", got.Summary); text != c.want || got.Inferred != c.inferred || got.Unlisted != 0 {
			t.Errorf("%s: got %q, inferred %v, %d unlisted; want %q", name, text, got.Inferred, got.Unlisted, c.want)
		}
	}
}

func TestReportSaysWhereATraceWasStopped(t *testing.T) {
	r := New(nil)
	play(r, traceID(0), 4, repeat(6, "a http://b/x?token=secret", "b http://a/\x1b[2J\n\u009b;session=secret")...)
	got := mustReport(t, r, traceID(0))
	if s := got.Stop; s.Function != "a" || s.URL != "http://b/x" || s.Limit != 4 || s.RetryAt.Sub(s.Time) != time.Minute {
		t.Errorf("stopped at %+v", s)
	}
	if want := (Step{"b", "http://a/%1B[2J%0A%C2%9B", "a", 3, 1}); got.Steps[1] != want {
		t.Errorf("got %+v, want %+v", got.Steps[1], want)
	}
	if data, _ := json.Marshal(got); strings.Contains(string(data), "secret") {
		t.Errorf("a query was kept: %s", data)
	}
}

func TestOrdinaryTracesAreNotFollowed(t *testing.T) {
	r := New(nil)
	play(r, traceID(0), 20, repeat(9, "a http://b/")...)
	if _, ok := r.Report(traceID(0)); ok {
		t.Error("a trace under half its budget is followed")
	}
	n := 0
	c := Call{Source: &Source{}, URL: []byte("http://b/"), Requests: 1, Limit: 20}
	if allocs := testing.AllocsPerRun(100, func() { n++; c.Trace = traceID(n); r.Record(&c) }); allocs > 0 {
		t.Errorf("%v allocations", allocs)
	}
}

func TestCallsThatLeftTheRingAreUnlisted(t *testing.T) {
	r := New(nil)
	play(r, traceID(0), 20, repeat(9, "a http://b/")...)
	for n := range ringSize - 2 {
		play(r, traceID(n+1), 20, "c http://d/")
	}
	r.Record(&Call{Trace: traceID(0), Source: &Source{"a", "/a"}, URL: []byte("http://b/"), Requests: 10, Limit: 20})
	if got := mustReport(t, r, traceID(0)); got.Requests != 10 || got.Unlisted != 7 || got.Stop != nil {
		t.Errorf("got %+v", got)
	}
}

func TestAFloodPushesOutOnlyItsOwn(t *testing.T) {
	r := New(nil)
	play(r, traceID(0), 2, repeat(3, "neighbour http://x/")...)
	play(r, traceID(1), 2, repeat(5, "flood http://x/")...)
	for n := range 2 * maxTraces {
		play(r, traceID(n+2), 2, repeat(2, "flood http://x/")...)
	}
	hot := r.Hottest(2, time.Time{})
	if len(r.traces) != maxTraces || hot[0].Trace != traceID(1) || hot[1].Trace != traceID(0) {
		t.Errorf("%d traces, the hottest %+v", len(r.traces), hot)
	}
	if later := r.Hottest(2, time.Now().Add(time.Hour)); len(later) > 0 {
		t.Errorf("idle traces are hot: %+v", later)
	}
}

func TestEveryCallIsAccountedFor(t *testing.T) {
	call := rapid.StringMatching(`[a-f] http://[a-j]/([a-c0-9]/){0,3}`)
	rapid.Check(t, func(t *rapid.T) {
		calls := rapid.SliceOfN(call, 40, 200).Draw(t, "calls")
		r := New(nil)
		play(r, traceID(0), rapid.IntRange(0, len(calls)-1).Draw(t, "limit"), calls...)
		got := mustReport(t, r, traceID(0))
		sum := got.Unlisted
		for _, s := range got.Steps {
			sum += s.Requests
		}
		if sum != int64(len(calls)) || got.Requests != sum || len(got.Steps) > maxSteps || strings.Contains(got.Summary, "/") {
			t.Fatalf("%d calls gave %+v", len(calls), got)
		}
	})
}

func BenchmarkOrdinaryTrace(b *testing.B) {
	r, n := New(nil), 0
	c := Call{Source: &Source{}, URL: []byte("http://billing.shop.svc/functions/v1/pay?id=1"), Requests: 1, Limit: 20}
	for b.Loop() {
		n++
		c.Trace = traceID(n)
		r.Record(&c)
	}
}

func TestASummaryNamesTheValueOfPerIfThereIsOne(t *testing.T) {
	source := &Source{"host", "/host"}
	for want, names := range map[string][]string{
		"host/blue → host/blue, 8 times": {"host/blue"},
		"host → host, 8 times":           {"host/blue", "host/green"},
	} {
		r := New(nil)
		for i := range 8 {
			r.Record(&Call{Trace: traceID(1), Source: source, Name: names[i%len(names)], Callee: "host", URL: []byte("http://gw/"), Notable: true})
		}
		if got := mustReport(t, r, traceID(1)).Summary; got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
