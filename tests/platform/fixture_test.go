//go:build platform

package platform

import (
	"fmt"
	"testing"

	"egress-guard/tests/rig"
)

// The budgets of edge-runtime's own example.
const (
	local  = 20
	global = 50
)

// edgeRuntime is a policy for every function, with nothing but such a rule.
var edgeRuntime = rig.Policy("", Cgroup("*"), budgets)

var budgets = fmt.Sprintf("local: %d, global: %d", local, global)

// ab is the route of a loop between the functions of a pair.
var ab = []string{"a", "b"}

func pair(runtime Runtime, traced bool) []Function {
	return []Function{{Name: "a", Runtime: runtime, Traced: traced}, {Name: "b", Runtime: runtime, Traced: traced}}
}

// wantRefusals checks that the loop met a budget, and that each call which failed
// got the guard's 429 and did not reach its callee.
func wantRefusals(t *testing.T, loop Outcome, budget string) {
	t.Helper()
	if len(loop.Failed()) == 0 {
		t.Errorf("nothing stopped the loop: %v", loop)
	}
	for _, call := range loop.Failed() {
		if call.Refusal().Budget != budget || call.Arrived {
			t.Errorf("want a refusal by %s that the callee does not see, got %+v", budget, call)
			return
		}
	}
}

// wantEndAtLocal checks that local stopped the loop after exactly so many calls.
func wantEndAtLocal(t *testing.T, loop Outcome, calls int) {
	t.Helper()
	rig.Equal(t, "calls that passed", loop.Passed(), calls)
	wantRefusals(t, loop, "local")
}

// wantEndAtLocalWithin is wantEndAtLocal for a count that depends on the order of events.
func wantEndAtLocalWithin(t *testing.T, loop Outcome, least, most int) {
	t.Helper()
	if loop.Passed() < least || loop.Passed() > most {
		t.Errorf("want %d to %d calls to pass: %v", least, most, loop)
	}
	wantRefusals(t, loop, "local")
}
