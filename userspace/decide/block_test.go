package decide

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"egress-guard/policy"
	"egress-guard/userspace/limiter"
	"egress-guard/userspace/wire/trace"
)

func TestABlockRefusesWhateverTheRulesUntilItEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, 10)
		blocked, neighbour := w.caller("a", "local: 1, global: 1", "mode: observe"), w.caller("b", "local: 1, global: 1")
		w.SetBlocks([]Block{{Function: "a", Until: time.Now().Add(time.Second)}})

		for _, url := range []string{"http://unmatched.test/", string(anyURL)} {
			d := blocked.Decide([]byte(url), trace.ID{})
			if d.Forward() || d.RetryAfter != time.Second || !strings.Contains(string(d.AppendProblem(nil)), `"budget":"blocked"`) {
				t.Errorf("%s: %+v", url, d)
			}
		}
		if forwarded(neighbour, 1, trace.ID{}) != 1 || w.lines("budget=blocked") != 1 {
			t.Errorf("want the neighbour's call to pass, and one line: %s", &w.log)
		}
		time.Sleep(time.Second)
		if d := blocked.Decide(anyURL, trace.ID{}); d.Outcome != Allowed {
			t.Errorf("want the block to have ended, and to have spent nothing: %+v", d)
		}
	})
}

func TestABlockOrAResetOfOneValueSparesTheOthers(t *testing.T) {
	w := newWorld(t, 10)
	p, err := policy.Parse("test.yaml", []byte(
		"cgroup: /fn\nrules: [{matches: '/(?P<tenant>[xy])$', per: {group: tenant}, ttl: 60, budget: {local: 1, global: 1}}]"))
	if err != nil {
		t.Fatal(err)
	}
	c := w.NewCaller("/fn")
	c.Bind(policy.Selection{Policy: p, Function: "host"})
	want := func(step, x, y string) {
		t.Helper()
		for value, budget := range map[string]string{"x": x, "y": y} {
			if d := c.Decide([]byte("http://api.test/"+value), trace.ID{}); d.Budget.String() != budget {
				t.Errorf("%s: %s met %q, want %q", step, value, d.Budget, budget)
			}
		}
	}
	w.SetBlocks([]Block{{Function: "host/x"}})
	want("one value blocked", "blocked", "")
	w.SetBlocks([]Block{{Function: "host"}})
	want("the function blocked", "blocked", "blocked")
	w.SetBlocks(nil)
	want("unblocked", "", "global")
	w.table.Forget(limiter.Reset{Function: "host", Value: "y"})
	want("one value reset", "global", "")
	w.table.Forget(limiter.Reset{Function: "host"})
	want("the function reset", "", "")
}
