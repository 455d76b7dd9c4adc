package view

import (
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"strings"
	"testing"
	"time"

	"egress-guard/policy"
	"egress-guard/userspace/admin"
)

var noon = time.Date(2030, 1, 1, 12, 0, 0, 0, time.UTC)

func render(t *testing.T, write func(io.Writer) error) string {
	t.Helper()
	var out strings.Builder
	if err := write(&out); err != nil {
		t.Fatal(err)
	}
	return out.String()
}

// wantText takes any run of white space as one space.
func wantText(t *testing.T, got string, wants ...string) {
	t.Helper()
	for _, want := range wants {
		if !strings.Contains(strings.Join(strings.Fields(got), " "), want) {
			t.Errorf("no %q in:\n%s", want, got)
		}
	}
}

func function(name string, allowed, refused uint64) admin.Function {
	return admin.Function{Name: name, Guarded: true, Stats: admin.Stats{
		Allowed: allowed, Refused: refused,
		Budgets: []admin.Budget{
			{Budget: "local", Limit: 20, Peak: 23, Latest: 15, Refusals: refused},
			{Budget: "global", Limit: 50, Peak: 30, Latest: 30},
			{Budget: "total", Limit: policy.Unlimited, Peak: 90, Latest: 90},
		},
	}}
}

func TestStatusSaysWhatNeedsAttention(t *testing.T) {
	s := &admin.Status{
		Started: noon, NotReady: "the agent is stopping",
		PolicyErrors: []admin.PolicyError{{File: "b.yaml", Line: 3, Message: "bad"}},
		Store:        &admin.Store{Address: "store:6379", Error: "timeout", Since: noon},
		Functions: []admin.Function{
			function("a", 7, 3),
			{Name: "b", Waiting: true, Selects: []string{"/fn/b"}},
			{Name: "c", Reason: "it runs under gVisor", UnguardedConnections: 2, EndsTLS: true},
		},
	}
	wantText(t, render(t, func(w io.Writer) error { return Status(w, s, noon.Add(time.Minute)) }),
		"NOT READY", "a enforcing 7 3", "a local 20 23 3", "a total unlimited 90", "b waiting", "c UNGUARDED",
		"b.yaml:3: bad", "away for 1m0s", "the cgroup /fn/b", "c: it runs under gVisor", "2 open connections unguarded", "c: it ends TLS itself")
}

func TestTraceSaysWhenItResets(t *testing.T) {
	for want, stop := range map[string]*admin.Stop{
		"not yet; the budget is 20 Resets: in 30s":          nil,
		"by the local budget of 20, 5s ago Resets: in 1s":   {Budget: "local", Limit: 20, Time: noon.Add(-5 * time.Second), RetryAt: noon.Add(time.Millisecond)},
		"Resets: that window ended 1m0s ago":                {Budget: "local", RetryAt: noon.Add(-time.Minute)},
		"Resets: only once the trace has been silent":       {Budget: "lifetime"},
		"Would stop: at a → http://b/, by the total budget": {Function: "a", URL: "http://b/", Budget: "total", Observed: true},
	} {
		r := &admin.Trace{Limit: 20, Stop: stop, ResetsAt: noon.Add(30 * time.Second)}
		wantText(t, render(t, func(w io.Writer) error { return Trace(w, r, noon) }), want)
	}
}

func TestTopPutsRefusalsFirst(t *testing.T) {
	before := Sample{Time: noon, Status: &admin.Status{Functions: []admin.Function{function("back", 900, 0), function("busy", 100, 0), function("loop", 20, 1)}}}
	now := Sample{Time: noon.Add(2 * time.Second), Status: &admin.Status{Functions: []admin.Function{function("back", 2, 0), function("busy", 300, 0), function("loop", 20, 7)}}}
	wantText(t, render(t, func(w io.Writer) error { return NewTop(before, now).Write(w, 0) }),
		"loop enforcing 3.0 3.0 27 7 15/20 local busy enforcing 100.0 0.0 300 0 15/20 local back enforcing 1.0")
}

func TestTopFitsItsHeight(t *testing.T) {
	for _, traces := range []int{0, 1, 30} {
		now := Sample{Time: noon, Status: &admin.Status{}, Traces: make([]admin.Trace, traces)}
		for i := range 50 {
			now.Status.Functions = append(now.Status.Functions, function(fmt.Sprint(i), 1, 1))
		}
		text := render(t, func(w io.Writer) error { return NewTop(Sample{Status: now.Status}, now).Write(w, 24) })
		if lines := strings.Count(text, "\n"); lines > 24 || lines < 23 {
			t.Errorf("%d lines:\n%s", lines, text)
		}
	}
}

func TestTopShowsWhoIsBlockedAndUntilWhen(t *testing.T) {
	now := Sample{Time: noon, Status: &admin.Status{Blocks: []admin.Block{
		{Function: "cart", Since: noon.Add(-5 * time.Second)},
		{Function: "host/a", Since: noon.Add(-7 * time.Second), Until: noon.Add(9 * time.Second)},
	}}}
	for i := range 50 {
		now.Status.Functions = append(now.Status.Functions, function(fmt.Sprint(i), 1, 1))
	}
	text := render(t, func(w io.Writer) error { return NewTop(Sample{Status: now.Status}, now).Write(w, 24) })
	wantText(t, text, "BLOCKED SO FAR LASTS cart 5s until 'egress-guard unblock' host/a 7s until 2030-01-01T12:00:09Z (9s from now)")
	if lines := strings.Count(text, "\n"); lines > 24 {
		t.Errorf("%d lines:\n%s", lines, text)
	}
}

func TestFunctionsTextStaysText(t *testing.T) {
	const hostile = "x\x1b[2J\r\nforged\t\u009b\u202e\x7f\U000e0001\xff"
	f := function(hostile, 1, 1)
	f.Reason = hostile
	status := &admin.Status{Functions: []admin.Function{f}, Warnings: []string{hostile}}
	report := admin.Trace{Summary: hostile, Steps: []admin.Step{{Function: hostile, Callee: hostile}}, Stop: &admin.Stop{Function: hostile}}
	top := NewTop(Sample{Status: status}, Sample{noon, status, []admin.Trace{report}})

	for name, write := range map[string]func(io.Writer) error{
		"status": func(w io.Writer) error { return Status(w, status, noon) },
		"trace":  func(w io.Writer) error { return Trace(w, &report, noon) },
		"top":    func(w io.Writer) error { return top.Write(w, 0) },
		"json":   func(w io.Writer) error { return JSON(w, top) },
	} {
		text := render(t, write)
		if !strings.Contains(text, `\r\nforged`) || strings.ContainsFunc(text, func(r rune) bool { return r != '\n' && !strconv.IsPrint(r) }) {
			t.Errorf("%s shows %q", name, text)
		}
	}

	var back string
	err := json.Unmarshal([]byte(render(t, func(w io.Writer) error { return JSON(w, hostile) })), &back)
	if err != nil || back != strings.ToValidUTF8(hostile, "\uFFFD") {
		t.Errorf("JSON gave back %q, %v", back, err)
	}
}

func TestTraceSaysWhenTheBudgetWasNotItsOwn(t *testing.T) {
	for budget, want := range map[string]bool{"local": false, "lifetime": false, "global": true, "total": true} {
		var out strings.Builder
		err := Trace(&out, &admin.Trace{Stop: &admin.Stop{Budget: budget}}, time.Time{})
		if err != nil || strings.Contains(out.String(), "other calls") != want {
			t.Errorf("%s: %v\n%s", budget, err, &out)
		}
	}
}

func TestUnreadHostsAndPathsAreShown(t *testing.T) {
	f := function("a", 50, 9)
	f.Stats.Budgets[1].Refusals = 9
	f.Stats.Paths = []admin.Path{{URL: "http://gw/ping", Requests: 30, OverBudget: 9}}
	earlier := f
	earlier.Stats.Unread = []admin.UnreadHost{{Host: "gw\x1b", SentBytes: 1 << 20}}
	f.Stats.Unread = []admin.UnreadHost{{Host: "gw\x1b", SentBytes: 1<<20 + 4096}}
	loop := admin.Trace{Summary: "a → a, 9 times", Paths: []string{"/ping", "/pong"}, Steps: []admin.Step{{Function: "a"}}}
	before := Sample{Time: noon, Status: &admin.Status{Functions: []admin.Function{earlier}}}
	now := Sample{noon.Add(2 * time.Second), &admin.Status{Functions: []admin.Function{f}}, []admin.Trace{loop}}

	wantText(t, render(t, func(w io.Writer) error { return Status(w, now.Status, noon) }), `a gw\x1b 1.0 MiB`)
	wantText(t, render(t, func(w io.Writer) error { return NewTop(before, now).Write(w, 24) }),
		`a gw\x1b 2.0 KiB 1.0 MiB`, "a 30 9 http://gw/ping", "9 times: /ping → /pong → /ping")
	wantText(t, render(t, func(w io.Writer) error { return Trace(w, &loop, noon) }), "Paths: /ping → /pong → /ping")
	wantText(t, render(t, func(w io.Writer) error { return Function(w, NewFunctionCalls(f, now.Traces)) }),
		"global, 30 of 50", "30 9 http://gw/ping", `gw\x1b 1.0 MiB`, "a → a, 9 times")
}
