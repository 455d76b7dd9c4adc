//go:build platform

package platform

import (
	"net/http"
	"os/exec"
	"testing"

	"egress-guard/policy"
	"egress-guard/tests/rig"
)

// initPolicy returns what init writes for the platform, and the budgets in it.
func initPolicy(t *testing.T) (text string, budget policy.Budget) {
	t.Helper()
	out, err := exec.Command(rig.Binary(t), "init", "--cgroup", Cgroup("*"), "--host", gatewayName, "--host", inspectedName).Output()
	rig.Check(t, err)
	parsed, err := policy.Parse("the starter", out)
	rig.Check(t, err)
	return string(out), parsed.Rules[0].Budget
}

// errands returns Deno functions that run errands, with no tracing.
func errands(names ...string) (functions []Function) {
	for _, name := range names {
		functions = append(functions, Function{Name: name, Runtime: Deno, Errands: true})
	}
	return functions
}

func urlOf(over Transport, function string) string { return string(over) + pathPrefix + function }

func inNewTrace() http.Header { return http.Header{"Traceparent": {rig.NewTrace().Parent()}} }

func noTrace() http.Header { return http.Header{} }
