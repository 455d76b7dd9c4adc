// Package limitertest is the conformance suite of a [limiter.Limiter]: the one
// meaning that the table and the shared store give to every budget.
//
// It runs on a real clock as well as on that of testing/synctest. So it never
// asserts that something has not yet expired without first checking the time.
package limitertest

import (
	"crypto/rand"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"egress-guard/policy"
	"egress-guard/userspace/limiter"
	"egress-guard/userspace/wire/trace"
)

// Charge returns a charge of a new function, untraced and without limits, in a
// window of an hour, after applying the options.
func Charge(options ...Option) limiter.Charge {
	const none = policy.Unlimited
	return With(limiter.Charge{
		Function: rand.Text(),
		Counter:  limiter.Counter{TTL: time.Hour},
		Limits:   policy.Budget{Local: none, Global: none, Total: none, Lifetime: none},
	}, options...)
}

// An Option changes one thing about a charge.
type Option func(*limiter.Charge)

// With returns c after applying the options.
func With(c limiter.Charge, options ...Option) limiter.Charge {
	for _, apply := range options {
		apply(&c)
	}
	return c
}

// NewTrace gives the charge a trace of its own.
func NewTrace(c *limiter.Charge) { _, _ = rand.Read(c.Trace[:]) }

// Untraced takes the charge's trace away.
func Untraced(c *limiter.Charge) { c.Trace = trace.ID{} }

// NewFunction gives the charge a function of its own.
func NewFunction(c *limiter.Charge) { c.Function = rand.Text() }

// Observed puts the charge in observe mode.
func Observed(c *limiter.Charge) { c.Counter.Observe = true }

// Local sets that limit.
func Local(n int64) Option { return func(c *limiter.Charge) { c.Limits.Local = n } }

// Global sets that limit.
func Global(n int64) Option { return func(c *limiter.Charge) { c.Limits.Global = n } }

// Total sets that limit.
func Total(n int64) Option { return func(c *limiter.Charge) { c.Limits.Total = n } }

// Lifetime sets that limit.
func Lifetime(n int64) Option { return func(c *limiter.Charge) { c.Limits.Lifetime = n } }

// Except leaves a budget out.
func Except(b limiter.Budget) Option { return func(c *limiter.Charge) { c.Except = b } }

// TTL sets the length of the window.
func TTL(d time.Duration) Option { return func(c *limiter.Charge) { c.Counter.TTL = d } }

// Counter sets the counter's name and scope.
func Counter(name, scope string) Option {
	return func(c *limiter.Charge) { c.Counter.Name, c.Counter.Scope = name, scope }
}

// Admitted makes c n times, and returns how many were allowed.
func Admitted(l limiter.Limiter, n int, c limiter.Charge) (admitted int) {
	for range n {
		if l.Charge(c).Allowed {
			admitted++
		}
	}
	return admitted
}

// Cases is the suite. Cases may run at once against one limiter.
var Cases = map[string]func(*testing.T, limiter.Limiter){
	"LocalIsSharedByFunctions": func(t *testing.T, l limiter.Limiter) {
		a := Charge(NewTrace, Local(5), Global(0))
		admits(t, l, 3, 3, a)
		admits(t, l, 2, 9, With(a, NewFunction))
		refuses(t, l, limiter.Local, a)
		admits(t, l, 5, 9, With(a, NewTrace))
	},
	"GlobalIsPerFunction": func(t *testing.T, l limiter.Limiter) {
		a := Charge(Local(2), Global(4))
		admits(t, l, 4, 9, a)
		refuses(t, l, limiter.Global, a)
		admits(t, l, 4, 9, With(a, NewFunction))
		admits(t, l, 2, 9, With(a, NewTrace))
	},
	"TotalCountsTracedAndUntraced": func(t *testing.T, l limiter.Limiter) {
		a := Charge(Total(5))
		admits(t, l, 2, 2, a)
		admits(t, l, 2, 2, With(a, NewTrace))
		admits(t, l, 1, 9, With(a, NewTrace))
		refuses(t, l, limiter.Total, a)
	},
	"TotalCountsCallsOfRulesThatSetNone": func(t *testing.T, l limiter.Limiter) {
		a := Charge()
		admits(t, l, 7, 7, With(a, NewTrace))
		admits(t, l, 3, 9, With(a, NewTrace, Total(10)))
	},
	"ABudgetThatIsLeftOutIsNeitherMetNorSpent": func(t *testing.T, l limiter.Limiter) {
		a := Charge(Local(9), Global(1), Total(4))
		admits(t, l, 9, 20, With(a, NewTrace, Except(limiter.Total)))
		admits(t, l, 2, 2, With(a, Except(limiter.Global)))
		admits(t, l, 1, 9, a)
		admits(t, l, 1, 9, With(a, Except(limiter.Global)))
		admits(t, l, 9, 20, With(a, NewTrace, Except(limiter.Total)))
	},
	"ZeroAdmitsNone": func(t *testing.T, l limiter.Limiter) {
		refuses(t, l, limiter.Local, Charge(NewTrace, Local(0)))
		refuses(t, l, limiter.Global, Charge(Global(0)))
		refuses(t, l, limiter.Total, Charge(NewTrace, Total(0)))
		refuses(t, l, limiter.Lifetime, Charge(NewTrace, Lifetime(0)))
	},
	"AllOrNone": func(t *testing.T, l limiter.Limiter) {
		a := Charge(NewTrace, Local(3), Total(5))
		admits(t, l, 3, 9, a) // six refusals, which spend no total
		b := With(a, NewTrace, Lifetime(3))
		admits(t, l, 2, 9, b) // seven, which spend nothing of the trace
		admits(t, l, 1, 9, With(b, NewFunction))
	},
	"RulesShareCountsButNotLimits": func(t *testing.T, l limiter.Limiter) {
		a := Charge(NewTrace)
		admits(t, l, 4, 4, a)
		admits(t, l, 0, 1, With(a, Local(2)))
		admits(t, l, 2, 9, With(a, Local(6)))
		admits(t, l, 1, 9, With(a, Lifetime(7)))
	},
	"Counters": func(t *testing.T, l limiter.Limiter) {
		a := Charge(NewTrace, Local(1), Global(1))
		for _, apart := range []Option{
			Counter("", ""), Counter("", "x"), Counter("", "y"), Counter("x", ""), Counter("x:y}{", ""), TTL(2 * time.Hour),
		} {
			admits(t, l, 1, 2, With(a, apart))
		}
		admits(t, l, 0, 1, With(a, Counter("x", "y"))) // a name spans scopes
		admits(t, l, 1, 2, With(a, Untraced, Counter("", "x")))
		admits(t, l, 0, 1, With(a, Untraced, Counter("", "y"))) // and so does a function
		admits(t, l, 1, 2, With(a, Untraced, Counter("x", "")))
	},
	"TraceAndFunctionNeverCollide": func(t *testing.T, l limiter.Limiter) {
		a := Charge(NewTrace, Local(1), Global(1))
		a.Function = a.Trace.String()
		admits(t, l, 1, 2, a)
		admits(t, l, 1, 2, With(a, Untraced))
	},
	"ObserveNeverSpendsAnEnforcedBudget": func(t *testing.T, l limiter.Limiter) {
		for _, a := range []limiter.Charge{Charge(NewTrace, Local(16)), Charge(Global(16)), Charge(NewTrace, Total(16))} {
			admits(t, l, 16, 40, With(a, Observed))
			admits(t, l, 16, 40, a)
		}
	},
	"ObserveSeesWhatIsEnforced": func(t *testing.T, l limiter.Limiter) {
		for _, a := range []limiter.Charge{Charge(NewTrace, Local(5)), Charge(Global(5)), Charge(NewTrace, Lifetime(5))} {
			admits(t, l, 3, 3, a)
			admits(t, l, 2, 9, With(a, Observed))
		}
	},
	"DemandIncludesRefusals": func(t *testing.T, l limiter.Limiter) {
		a := Charge(NewTrace, Local(16), Observed)
		admits(t, l, 16, 39, a)
		if got := l.Charge(a).Demand[limiter.Local]; got != 40 {
			t.Errorf("demand = %d, want 40", got)
		}
	},
	"FirstRefusalIsMarkedOnce": func(t *testing.T, l limiter.Limiter) {
		for _, a := range []limiter.Charge{
			Charge(NewTrace, Local(1)), Charge(NewTrace, Local(0)), Charge(Global(1)), Charge(Total(0)), Charge(NewTrace, Lifetime(1)),
		} {
			firsts := 0
			for range 5 {
				if l.Charge(a).First {
					firsts++
				}
			}
			if firsts != 1 {
				t.Errorf("%+v: %d refusals were the first", a.Limits, firsts)
			}
		}
	},
	"ExactUnderRaces": func(t *testing.T, l limiter.Limiter) {
		for _, a := range []limiter.Charge{
			Charge(NewTrace, Local(50)), Charge(Global(50)), Charge(NewTrace, Total(50)), Charge(NewTrace, Lifetime(50), Total(999)),
		} {
			var admitted atomic.Int64
			var group sync.WaitGroup
			for range 16 {
				group.Go(func() { admitted.Add(int64(Admitted(l, 10, a))) })
			}
			group.Wait()
			if admitted.Load() != 50 {
				t.Errorf("%+v admitted %d", a.Limits, admitted.Load())
			}
		}
	},
	"RefusalsDoNotExtendTheWindow": func(t *testing.T, l limiter.Limiter) {
		for _, a := range []limiter.Charge{Charge(NewTrace, Local(1), TTL(short)), Charge(Global(1), TTL(short))} {
			before := time.Now()
			admits(t, l, 1, 1, a)
			for opened := time.Now(); ; time.Sleep(short / 10) {
				asked := time.Since(opened)
				if l.Charge(a).Allowed {
					break
				}
				if asked > short+slack {
					t.Fatalf("still refused after %v", asked)
				}
			}
			if took := time.Since(before); took < short-slack {
				t.Errorf("reset after %v", took)
			}
		}
	},
	"LifetimeEndsALoopThatObeysRetryAfter": func(t *testing.T, l limiter.Limiter) {
		a := Charge(NewTrace, Local(2), Lifetime(5), TTL(short))
		for admitted := 0; admitted <= 5; {
			switch v := l.Charge(a); {
			case v.Allowed:
				admitted++
			case v.Spent != limiter.Lifetime:
				time.Sleep((v.RetryAfter + time.Second - 1).Truncate(time.Second) + time.Millisecond)
			case admitted == 5:
				return
			default:
				t.Fatalf("ended after %d requests", admitted)
			}
		}
		t.Error("the trace was forgotten while it waited")
	},
	"LifetimeIsForgottenOnlyAfterSilence": func(t *testing.T, l limiter.Limiter) {
		a := Charge(NewTrace, Lifetime(1), TTL(short))
		last := time.Now()
		admits(t, l, 1, 1, a)
		for range 10 {
			time.Sleep(short / 4)
			asked := time.Now()
			if l.Charge(a).Allowed && time.Since(last) < short {
				t.Fatal("refused requests did not keep the trace alive")
			}
			last = asked
		}
		time.Sleep(short + short/10 + slack)
		admits(t, l, 1, 1, a)
	},
}

const (
	short = time.Second
	// slack covers a store that keeps time in whole milliseconds.
	slack = 5 * time.Millisecond
)

func admits(t *testing.T, l limiter.Limiter, want, of int, c limiter.Charge) {
	t.Helper()
	if got := Admitted(l, of, c); got != want {
		t.Errorf("admitted %d of %d, want %d: %+v", got, of, want, c)
	}
}

func refuses(t *testing.T, l limiter.Limiter, want limiter.Budget, c limiter.Charge) {
	t.Helper()
	v := l.Charge(c)
	if v.Allowed || v.Spent != want || (v.RetryAfter > 0) == (want == limiter.Lifetime) || v.RetryAfter > c.Counter.TTL {
		t.Errorf("got %+v, want a refusal by %v", v, want)
	}
}
