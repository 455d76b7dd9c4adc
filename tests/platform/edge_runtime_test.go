//go:build platform

package platform

import (
	"os"
	"strings"
	"testing"

	"egress-guard/tests/rig"
)

// edgeRuntimeManual returns the policy of docs/edge-runtime.md, for a function of this name.
func edgeRuntimeManual(t *testing.T, function string) string {
	t.Helper()
	page, err := os.ReadFile("../../docs/edge-runtime.md")
	rig.Check(t, err)
	_, text, _ := strings.Cut(string(page), "```json\n")
	text, _, _ = strings.Cut(text, "```")
	return strings.NewReplacer("/functions/hello", Cgroup(function), "hello", function).Replace(text)
}

func TestTheManualsPolicyBehavesAsEdgeRuntime(t *testing.T) {
	t.Parallel()
	config := Config{
		Functions:    append(pair(Deno, true), Function{Name: "plain", Runtime: Deno}),
		Policy:       edgeRuntimeManual(t, "batch"),
		MorePolicies: map[string]string{},
	}
	for _, function := range config.Functions {
		config.MorePolicies[function.Name+".json"] = edgeRuntimeManual(t, function.Name)
	}
	config.Functions = append(config.Functions, errands("batch", "stock")...)
	p := Start(t, config)

	t.Run("a traced cycle ends at local", func(t *testing.T) {
		p := p.For(t)
		usersTraceEndsAtLocal(t, p, Loop{Through: ab, Shape: Waiting, Over: HTTP})

		t.Log("Over unread HTTPS, a new connection and its first call count once.")
		wantEndAtLocal(t, p.Run(Loop{Through: ab, Shape: Waiting, Over: HTTPS, Trace: rig.NewTrace()}), local)
		usersTraceEndsAtLocal(t, p, Loop{Through: ab, Shape: Waiting, Over: HTTPS})
	})

	t.Run("an untraced self-call ends at global", func(t *testing.T) {
		loop := p.For(t).Run(Loop{Through: []string{"plain"}, Shape: Waiting, Over: HTTP})
		rig.Equal(t, "calls that passed", loop.Passed(), global)
		wantRefusals(t, loop, "global")
	})

	t.Run("traces do not mix, though the function passes no header on", func(t *testing.T) {
		user := p.For(t).User()
		for range 4 {
			calls, err := user.Send("batch", inNewTrace(), Errand{URL: urlOf(HTTP, "stock"), Calls: local + 1, InTurn: true})
			rig.Check(t, err)
			wantEndAtLocal(t, calls, local)
		}
	})
}
