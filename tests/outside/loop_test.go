//go:build outside

// Package outside tests the real binary with other people's programs: runtimes,
// servers and conformance suites. "make test-outside" installs them.
package outside

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"egress-guard/tests/rig"
)

func TestRealRuntimesLoopUntilTheBudget(t *testing.T) {
	t.Parallel()
	for name, command := range map[string][]string{
		"node fetch":    {"node", "testdata/loop/function.mjs", "fetch"},
		"node http":     {"node", "testdata/loop/function.mjs", "http"},
		"python urllib": {"python3", "testdata/loop/function.py", "urllib"},
		"curl":          {"python3", "testdata/loop/function.py", "curl"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			node := rig.NewNode(t)
			node.Policy("all.yaml", rig.Policy("", "/fn/*", "local: 7, global: 5"))
			a, b, visitor := node.Container("/fn/a"), node.Container("/fn/b"), node.Function("/visitor")
			node.Start()
			for f, peer := range map[*rig.Function]*rig.Function{a: b, b: a} {
				cmd := exec.Command(command[0], command[1], command[2], "http://"+peer.Host.Addr(8080))
				cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "HOME=" + os.Getenv("HOME")} // no proxy settings
				f.Spawn(cmd).AwaitOutput("listening")
			}

			for _, c := range []struct {
				trace  rig.Trace
				budget string
				calls  int
			}{
				{rig.NewTrace(), "local", 7},
				{rig.NewTrace(), "local", 7},
				{rig.Untraced, "global", 5 + 5},
			} {
				statuses, problem, _ := strings.Cut(visitor.Get("http://"+a.Host.Addr(8080)+"/40", c.trace).Body, "{")
				rig.Equal(t, "statuses", statuses, strings.Repeat("200 ", c.calls)+"429 ")
				rig.Equal(t, "the refusal names "+c.budget, strings.Contains(problem, `"budget":"`+c.budget+`"`), true)
			}
		})
	}
}
