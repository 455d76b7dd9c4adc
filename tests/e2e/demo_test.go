package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"egress-guard/tests/rig"
)

// demoRun is a run of the demo, whose files go to a directory of their own.
type demoRun struct {
	*rig.Process
	node   *rig.Node
	tmp    string
	before rig.State
}

func startDemo(t *testing.T, args ...string) demoRun {
	node := rig.NewNode(t)
	d := demoRun{node: node, tmp: filepath.Join(node.Dir, "tmp"), before: node.State()}
	rig.Check(t, os.Mkdir(d.tmp, 0o755))
	cmd := node.Command(append([]string{"demo"}, args...)...)
	// A setting for the user's real agent, which would stop the demo's.
	cmd.Env = append(cmd.Env, "TMPDIR="+d.tmp, "EGRESS_GUARD_RATE_LIMIT_TABLE_CLEANUP_INTERVAL=0")
	d.Process = node.Spawn(cmd)
	return d
}

// leftovers lists the demo's files, and the processes that it said it started.
// Its janitor reports a cgroup that stays, which fails the demo.
func (d demoRun) leftovers() string {
	left, _ := filepath.Glob(filepath.Join(d.tmp, "*"))
	for _, pid := range regexp.MustCompile(`pid (\d+)`).FindAllStringSubmatch(d.Stdout(), -1) {
		if cmdline, _ := os.ReadFile("/proc/" + pid[1] + "/cmdline"); strings.Contains(string(cmdline), "demo") {
			left = append(left, pid[0])
		}
	}
	return strings.Join(left, " ") + d.before.Changes(d.node.State())
}

func TestTheDemoStopsALoopAtTheBudget(t *testing.T) {
	t.Parallel()
	demo := startDemo(t, "--budget", "7")

	out := demo.Success()

	for _, want := range []string{`\n200 calls`, `\n +7 .*200 OK\n +8 .*429 Too Many Requests\n +Rate limit exceeded`, `\n7 calls, exactly`, `(?s)over HTTPS.*429.*\n7 calls, exactly`} {
		if !regexp.MustCompile(want).MatchString(out) {
			t.Errorf("the output has no match of %q", want)
		}
	}
	rig.Equal(t, "left behind", demo.leftovers(), "")
}

func TestAnInterruptedDemoLeavesNothing(t *testing.T) {
	t.Parallel()
	for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGKILL} {
		t.Run(fmt.Sprint(signal), func(t *testing.T) {
			demo := startDemo(t, "--budget", "199")
			var files []string
			rig.Eventually(t, "the demo's agent has state", func() bool {
				files, _ = filepath.Glob(filepath.Join(demo.tmp, "*", "state"))
				return len(files) > 0 || !demo.Running()
			})

			syscall.Kill(-demo.PID, signal) // to the process group, as a terminal does
			demo.Wait()

			rig.Await(t, "left behind", demo.leftovers, "")
			for _, state := range files {
				cgroup := filepath.Join(string(demo.node.Cgroup), "..", "..", filepath.Base(filepath.Dir(state)))
				if _, err := os.Stat(cgroup); err == nil {
					t.Errorf("%s is left", cgroup)
				}
			}
		})
	}
}

func TestTheDemoSaysThatItNeedsRoot(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	wantFailure(t, node.Spawn(node.AsNobody(node.Command("demo"))).Wait(), "sudo")
}
