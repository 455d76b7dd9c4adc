//go:build outside

package outside

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"egress-guard/tests/rig"
)

func TestTheReadmesCommandsGuardAFunction(t *testing.T) {
	t.Parallel()
	readme, err := os.ReadFile("../../README.md")
	rig.Check(t, err)
	_, section, _ := strings.Cut(string(readme), "\n## Guard a function\n")
	section, _, _ = strings.Cut(section, "\n## ")
	install, call, _ := strings.Cut(section, "```yaml\n")
	_, call, _ = strings.Cut(call, "```\n")

	node := rig.NewNode(t)
	server, agent := node.Serve(8080, nil), node.Start()
	env := newOperator(t, node, "on-a-host").env
	follow := func(text string) string {
		shell := exec.Command("bash", "-euo", "pipefail", "-c", strings.ReplaceAll(commandsIn(text), "/etc/egress-guard/policies", node.PolicyDir))
		shell.Env, shell.Dir = env, node.Dir
		return node.Spawn(shell).Success()
	}

	follow(install)
	agent.AwaitMetric(1, "egress_guard_policies")
	rig.Eventually(t, "the agent knows checkout", func() bool { return strings.Contains(node.CLI("status"), "checkout") })
	wantText(t, strings.Join(strings.Fields(follow(call)), " "), "600 200 1 429", "checkout enforcing 600 1")
	rig.Equal(t, "calls that reached the server", server.Requests(), 600)
}
