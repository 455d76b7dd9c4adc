//go:build platform

package platform

import (
	"fmt"
	"net/http"
	"testing"

	"egress-guard/tests/rig"
)

// beyondTheStarter is a number of hops that each of the starter's budgets ends before.
const beyondTheStarter = 1500

func TestTracedAndWaitingLoopsEndUnderTheStarter(t *testing.T) {
	t.Parallel()
	starter, budget := initPolicy(t)
	for _, runtime := range []Runtime{Deno, Node, Python} {
		t.Run(string(runtime), func(t *testing.T) {
			t.Parallel()
			functions := append(pair(runtime, true), Function{Name: "untraced", Runtime: runtime})
			p := Start(t, Config{Policy: starter, Functions: functions})
			wantNextUsersServed := func(p *Platform, function string, trace func() rig.Trace) {
				for range 20 {
					user := p.Run(Loop{Through: []string{function}, Shape: Waiting, Over: HTTP, Trace: trace(), Hops: 1})
					rig.Equal(p.t, "calls of a user after the loop", user.Passed(), 1)
				}
			}

			for over, shapes := range map[Transport][]Shape{HTTP: {Waiting}, HTTPS: {Waiting, Background, Doubling}} {
				for _, shape := range shapes {
					t.Run(fmt.Sprintf("traced, %s, to %s", shape, over), func(t *testing.T) {
						loop := p.For(t).Run(Loop{Through: ab, Shape: shape, Over: over, Trace: rig.NewTrace(), Hops: beyondTheStarter})
						rig.Equal(t, "calls that passed", loop.Passed(), int(budget.Lifetime))
						wantRefusals(t, loop, "lifetime")
					})
				}
			}
			wantNextUsersServed(p, "a", rig.NewTrace)

			t.Run("untraced, waiting", func(t *testing.T) {
				loop := p.For(t).Run(Loop{Through: []string{"untraced"}, Shape: Waiting, Over: HTTP, Hops: beyondTheStarter})
				rig.Equal(t, "calls that passed", loop.Passed(), int(budget.Concurrent))
				wantRefusals(t, loop, "concurrent")
				wantNextUsersServed(p.For(t), "untraced", func() rig.Trace { return rig.Untraced })
			})

			if runtime != Deno { // which has all its calls on one HTTP/2 connection
				t.Run("untraced, waiting, unread", func(t *testing.T) {
					loop := p.For(t).Run(Loop{Through: []string{"untraced"}, Shape: Waiting, Over: HTTPS, Hops: beyondTheStarter})
					rig.Equal(t, "calls that passed", loop.Passed(), int(budget.Concurrent))
					if failed := loop.Failed(); len(failed) != 1 || !accessDenied.MatchString(failed[0].Error) {
						t.Errorf("want one handshake to be refused: %v", loop)
					}
					rig.Equal(t, "refusals by concurrent, of both loops", p.Metric("egress_guard_over_budget_total", "budget=concurrent"), 2)
					for range 20 {
						user := p.For(t).Run(Loop{Through: []string{"untraced"}, Shape: Waiting, Over: HTTPS, Hops: 1})
						rig.Equal(t, "calls of a user after the loop", user.Passed(), 1)
					}
				})
			}
		})
	}
}

// The loop has to meet concurrent before it uses up the streams that the gateway
// allows on one connection. Otherwise it would hang there.
func TestAnUntracedWaitingLoopInHTTP2EndsUnderTheStarter(t *testing.T) {
	t.Parallel()
	starter, budget := initPolicy(t)
	p := Start(t, Config{Policy: starter + Inspect, CA: true, Functions: []Function{{Name: "a", Runtime: Deno}}})

	loop := p.Run(Loop{Through: []string{"a"}, Shape: Waiting, Over: InspectedHTTPS, Hops: beyondTheStarter})
	rig.Equal(t, "calls that passed", loop.Passed(), int(budget.Concurrent))
	wantRefusals(t, loop, "concurrent")
}

func TestALoopThatObeysRetryAfterEndsUnderTheStarter(t *testing.T) {
	t.Parallel()
	starter, budget := initPolicy(t)
	p := Start(t, Config{Policy: starter, Functions: []Function{{Name: "agent", Runtime: Deno, Traced: true, Errands: true}}})
	db := startDatabase(p)
	db.passesTraceOn = true

	loop := db.loop(t, "agent", inNewTrace(), Errand{URL: databaseURL, Calls: 1, Retries: 2})
	rig.Equal(t, "calls that passed", loop.Passed(), int(budget.Lifetime))
	wantRefusals(t, loop, "lifetime")
	rig.Equal(t, "refusals, with the retries", p.Metric("egress_guard_requests_total", "decision=refused"), 3)
}

func TestAWebhookThatStartsANewTraceEachTimeEndsUnderTheStarter(t *testing.T) {
	t.Parallel()
	starter, budget := initPolicy(t)
	p := Start(t, Config{Policy: starter, Functions: []Function{{Name: "hook", Runtime: Deno, Traced: true, Errands: true}}})

	loop := startDatabase(p).loop(t, "hook", noTrace(), Errand{URL: databaseURL, Calls: 1})
	wantEndAtWindow(t, loop, "global", budget.Global)
	if loop.Failed()[0].Refusal().TraceID == rig.Untraced {
		t.Errorf("the function started no trace: %v", loop)
	}
}

const databaseURL = string(HTTP) + ":3000/rows"

// A database is updated over HTTP, on the gateway's host. Each update sets off its webhook.
type database struct {
	webhook       *User
	updates       chan http.Header
	passesTraceOn bool
}

func startDatabase(p *Platform) *database {
	db := &database{webhook: p.User(), updates: make(chan http.Header, 1)}
	p.gateway.Serve(3000, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { db.updates <- r.Header }))
	return db
}

// loop sends the function an errand of one update, and sends it again for each
// update that arrives.
func (db *database) loop(t *testing.T, function string, header http.Header, update Errand) (loop Outcome) {
	t.Helper()
	for range beyondTheStarter {
		hop, err := db.webhook.Send(function, header, update)
		rig.Check(t, err)
		loop.Calls = append(loop.Calls, hop.Calls...)
		select {
		case received := <-db.updates:
			if db.passesTraceOn {
				header.Set("Traceparent", received.Get("Traceparent"))
			}
		default:
			return loop
		}
	}
	t.Fatalf("nothing stopped the loop: %v", loop)
	return loop
}

// wantEndAtWindow checks that a budget stopped the loop. On a busy machine, a
// window may have ended before one was spent.
func wantEndAtWindow(t *testing.T, loop Outcome, budget string, limit int64) {
	t.Helper()
	if failed := loop.Failed(); len(failed) != 1 || failed[0].Refusal().Budget != budget || loop.Passed() < int(limit) {
		t.Fatalf("want %s to end the loop after %d calls: %v", budget, limit, loop)
	}
}
