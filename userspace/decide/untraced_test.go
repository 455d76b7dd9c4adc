package decide

import (
	"testing"
	"testing/synctest"
	"time"

	"egress-guard/userspace/wire/trace"
)

const roomy = `rules: [{matches: ".*", ttl: 60, budget: {local: 100, global: 100}}]`

func TestWhyCallsCountAsUntraced(t *testing.T) {
	plain, sentry := fieldsOf("accept: */*"), fieldsOf("sentry-trace: "+looping.String()+"-00f067aa0ba902b7")
	receive := func(a *Caller) { deliver(a, looping) }
	passOn := func(a *Caller) { a.DecideRequest(anyURL, looping, plain) }
	call := func(a *Caller) { a.DecideRequest(anyURL, trace.ID{}, plain) }
	callWithSentry := func(a *Caller) { a.DecideRequest(anyURL, a.TraceOf(trace.ID{}, sentry), sentry) }
	connect := func(a *Caller) { a.Decide(anyURL, trace.ID{}) }
	pause := func(*Caller) { time.Sleep(arrivalLag) }
	wait := func(*Caller) { time.Sleep(causeLife) }

	type steps = []func(*Caller)
	for name, c := range map[string]struct {
		setting string
		steps   steps
		want    UntracedStats
	}{
		"it drops traces":            {"", steps{receive, call}, UntracedStats{DropsTraces: true}},
		"the call is read first":     {"", steps{call, receive}, UntracedStats{DropsTraces: true}},
		"the call was well before":   {"", steps{call, pause, receive}, UntracedStats{}},
		"it receives none":           {"", steps{call}, UntracedStats{}},
		"it received one long ago":   {"", steps{receive, wait, call}, UntracedStats{}},
		"it has other work too":      {"", steps{receive, passOn, call}, UntracedStats{}},
		"it has been fixed":          {"", steps{receive, call, passOn}, UntracedStats{}},
		"its calls are not read":     {"", steps{receive, connect}, UntracedStats{}},
		"it sends another header":    {"", steps{receive, callWithSentry}, UntracedStats{Header: "sentry-trace"}},
		"it sent one long ago":       {"", steps{callWithSentry, wait}, UntracedStats{}},
		"the policy lists that one":  {"traceHeaders: [sentry-trace]", steps{callWithSentry}, UntracedStats{}},
		"the policy lists another's": {"traceHeaders: [b3]", steps{callWithSentry}, UntracedStats{Header: "sentry-trace"}},
	} {
		synctest.Test(t, func(t *testing.T) {
			w := newWorld(t, 10)
			a := w.function("a", roomy, c.setting)
			for _, step := range c.steps {
				step(a)
			}
			equal(t, name, w.Stats()[0].Untraced, c.want)
		})
	}
}
