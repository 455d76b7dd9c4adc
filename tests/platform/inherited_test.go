//go:build platform

package platform

import (
	"encoding/json"
	"fmt"
	"net/http"
	"testing"
	"time"

	"egress-guard/tests/rig"
)

// heirs starts functions that pass no header on. The shop is under `traces: inherited`,
// and calls the stock, which is not guarded.
func heirs(t *testing.T, runtime Runtime) *Platform {
	return Start(t, Config{
		Policy:    rig.Policy("", Cgroup("shop"), budgets, "traces: inherited"),
		Functions: []Function{{Name: "shop", Runtime: runtime}, {Name: "stock", Runtime: Deno}},
	})
}

func TestTracedUsersOfAFunctionThatPassesNoHeaderAllSucceed(t *testing.T) {
	t.Parallel()
	const requests, probes = 1000, 20
	p := heirs(t, Node)
	probe := func() {
		if reply, err := p.Probe("shop"); err != nil || reply.Status != http.StatusOK {
			t.Fatalf("a health probe: %+v, %v", reply, err)
		}
	}

	users := startCrowd(p, 50, requests, "shop", "stock")
	for n := range int64(probes) {
		rig.Eventually(t, "the users' answers", func() bool { return users.answered.Load() >= n*requests/probes })
		probe()
	}
	users.users.Wait()
	rig.Equal(t, "answers", users.answered.Load(), requests)
	users.wantServed(0)
}

func TestARequestThatIsServedAloneHasOneBudget(t *testing.T) {
	t.Parallel()
	p := heirs(t, Deno)
	for n := range 3 {
		trace := rig.NewTrace()
		wide := order{
			ID: fmt.Sprint("wide", n, "-"), Route: []string{"shop", "stock"}, Gateway: HTTP, Wait: true,
			Width: local + 1, Hops: 1, Deadline: time.Now().Add(rig.Patience).UnixMilli(),
		}
		body, err := json.Marshal(wide)
		rig.Check(t, err)
		_, err = p.User().post("shop", trace, body)
		rig.Check(t, err)
		rig.Eventually(t, "the function's report", func() bool {
			p.collectReports()
			return p.reports.byID[wide.ID].Calls != nil
		})

		calls := Outcome{Calls: p.reports.byID[wide.ID].Calls}
		wantEndAtLocal(t, calls, local)
		for _, call := range calls.Failed() {
			rig.Equal(t, "the trace of the refusal", call.Refusal().TraceID, trace)
		}
	}
}

func TestAnUntracedLoopCannotLiveOnInheritedTraces(t *testing.T) {
	t.Parallel()
	for _, shape := range []Shape{Waiting, Background} {
		t.Run(string(shape), func(t *testing.T) {
			t.Parallel()
			p := heirs(t, Deno)
			users := startCrowd(p, 50, 100_000, "shop", "stock")
			users.awaitMore(100)

			loop := p.Run(Loop{Through: []string{"shop"}, Shape: shape, Over: HTTP})
			wantRefusals(t, loop, "global")

			unwound := users.sent.Load()
			users.awaitMore(200)
			users.stop()
			users.wantServed(unwound)
		})
	}
}
