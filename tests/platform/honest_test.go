//go:build platform

package platform

import (
	"fmt"
	"net/http"
	"sync"
	"testing"

	"egress-guard/tests/rig"
)

func TestHonestRequestsPassWhileLoopsAreStopped(t *testing.T) {
	t.Parallel()
	p := Start(t, Config{Policy: edgeRuntime, Functions: append(pair(Deno, true), Function{Name: "shop", Runtime: Deno, Traced: true})})
	loop := func() Outcome { return p.Run(Loop{Through: ab, Shape: Background, Over: HTTPS, Trace: rig.NewTrace()}) }
	wantEndAtLocal(t, loop(), local)

	var honest sync.WaitGroup
	defer honest.Wait()
	batch, traced, untraced := p.User(), p.User(), p.User()
	honest.Go(func() {
		rig.Equal(t, "requests of one outside trace", batch.Served(1000, "shop", rig.NewTrace()), 1000)
	})
	honest.Go(func() { rig.Equal(t, "untraced requests", untraced.Served(200, "a", rig.Untraced), 200) })
	honest.Go(func() {
		for range 200 {
			rig.Equal(t, "requests of a new trace", traced.Served(1, "b", rig.NewTrace()), 1)
		}
	})
	honest.Go(func() {
		for range 200 {
			if reply, err := p.Probe("a"); err != nil || reply.Status != http.StatusOK {
				t.Errorf("a health probe: %+v, %v", reply, err)
				return
			}
		}
	})

	for range 10 {
		wantEndAtLocal(t, loop(), local)
	}
}

// The function holds an open connection to the gateway, but has sent nothing on
// it since the trace first came.
func TestAnOutsideTraceIsFreeAtAFunctionThatCalledBefore(t *testing.T) {
	t.Parallel()
	p := Start(t, Config{Functions: pair(Python, true), Policy: edgeRuntime})
	rig.Equal(t, "earlier calls", p.Run(Loop{Through: ab, Shape: Waiting, Over: HTTPS, Hops: 4}).Passed(), 4)

	rig.Equal(t, "requests of one outside trace", p.User().Served(1000, "a", rig.NewTrace()), 1000)
}

func TestATenantCannotSpendAnothersTrace(t *testing.T) {
	t.Parallel()
	p := Start(t, Config{
		Policy: fmt.Sprintf("pods: {namespace: '*'}\nrules: [{matches: '.*', ttl: 3600, budget: {%s}}]", budgets),
		Functions: []Function{
			{Name: "careless", Namespace: "blue", Runtime: Deno, Traced: true},
			{Name: "careful", Namespace: "green", Runtime: Deno, Traced: true},
		},
	})
	trace := rig.NewTrace()

	wantEndAtLocal(t, p.Run(Loop{Through: []string{"careless"}, Shape: Waiting, Over: HTTPS, Trace: trace}), local)

	rig.Equal(t, "requests to the other tenant", p.User().Served(2*local, "careful", trace), 2*local)
	wantEndAtLocal(t, p.Run(Loop{Through: []string{"careful"}, Shape: Waiting, Over: HTTPS, Trace: trace}), local)
}
