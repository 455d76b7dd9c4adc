//go:build outside

package outside

import (
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"egress-guard/tests/rig"
)

func TestTopInATerminal(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	node.Policy("a.yaml", rig.Policy("checkout", "/fn/a", "local: 4, global: 5"))
	api, a := node.Remote().Serve(8080, nil), node.Function("/fn/a")
	agent := node.Start()

	// The server stays in the foreground, so that it ends with the test.
	server := []string{"-u", "-f", "/dev/null", "-S", filepath.Join(node.Dir, "tmux")}
	node.Spawn(exec.Command("tmux", append(server, "-D")...))
	tmux := func(args ...string) string {
		out, _ := exec.CommandContext(rig.Context(t), "tmux", slices.Concat(server, []string{"-N"}, args)...).Output()
		return string(out)
	}
	rig.Eventually(t, "tmux starts", func() bool { return tmux("new-session", "-dP", "-x", "100", "-y", "20", "sh") != "" })
	var screen string
	defer func() { t.Log("\n" + screen) }()
	await := func(text string) {
		t.Helper()
		rig.Eventually(t, "the screen shows "+text, func() bool {
			screen = tmux("capture-pane", "-p")
			return strings.Contains(screen, text)
		})
	}

	tmux("send-keys", rig.Binary(t)+" top --interval 200ms --state-dir "+node.StateDir+"; echo status=$?", "Enter")
	await("No recent trace")
	id := rig.NewTrace()
	rig.Equal(t, "admitted", a.Admitted(6, api.URL, id), 4)
	await("6/4 local")
	await(string(id) + "  6/4   checkout → " + api.Addr + ", 6 times")
	rig.Equal(t, "headers on the screen", strings.Count(screen, "FUNCTION"), 1)

	tmux("resize-window", "-x", "50", "-y", "10")
	await(string(id) + "  6/4   checkout …")
	agent.Stop()
	await("no agent runs")
	node.Start()
	await("No recent trace")

	tmux("send-keys", "q")
	await("status=0")
	rig.Equal(t, "the view is left on the screen", strings.Contains(screen, "FUNCTION"), false)
	tmux("send-keys", "echo typed$((1+1))", "Enter")
	await("typed$((1+1))\ntyped2")
}
