package decide

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"egress-guard/userspace/wire/trace"
)

func TestACostlyGroupIsNotSearchedAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		// The rule is found without the star, but the group is not.
		caller := newWorld(t, 10).function("a",
			`rules: [{matches: '(?:[a-z]{1,50})*/(?P<name>[0-9]+)', ttl: 60, budget: {local: 5, global: 2}, per: {group: name}}]`)
		url := []byte("http://gw/é" + strings.Repeat("a", 4000) + "/42")

		_, done := caller.MatchAtOnce(url)

		equal(t, "done at once", done, false)
		equal(t, "function", caller.Decide(url, trace.ID{}).Function, "a/42")
	})
}

func TestASearchGetsItsTurnsHoweverLateTheyCome(t *testing.T) {
	for pause, want := range map[time.Duration]int{time.Minute: leastTurns, time.Millisecond: 1000} {
		synctest.Test(t, func(t *testing.T) {
			pieces := 0
			newFunction("a").inTurns(func(goOn func() bool) {
				for goOn() {
					pieces++
					time.Sleep(pause)
				}
			})
			equal(t, "pieces", pieces, want)
		})
	}
}
