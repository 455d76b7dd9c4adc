package e2e

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"egress-guard/tests/rig"
)

func probeStatus(agent *rig.Agent, path string) int {
	reply, _ := agent.Fetch(path)
	return reply.Status
}

// fullPipe returns the writing end of a pipe that has no room, and is never read.
func fullPipe(t *testing.T) *os.File {
	t.Helper()
	reader, writer, err := os.Pipe()
	rig.Check(t, err)
	t.Cleanup(func() { reader.Close(); writer.Close() })
	size, err := unix.FcntlInt(writer.Fd(), unix.F_GETPIPE_SZ, 0)
	rig.Check(t, err)
	_, err = writer.Write(make([]byte, size))
	rig.Check(t, err)
	return writer
}

func TestNothingWaitsForALogThatNobodyReads(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	// The start and each reload log every broken file with its path, which is over 1 MiB here.
	node.PolicyDir += strings.Repeat("/"+strings.Repeat("d", 200), 18)
	rig.Check(t, os.MkdirAll(node.PolicyDir, 0o755))
	for i := range 300 {
		node.Policy(fmt.Sprint(i, ".yaml"), "")
	}
	policy := func(budget string) string { return rig.Policy("a", "/fn/a", budget) }
	node.Policy("a.yaml", policy("local: 0, global: 0"))
	launch := func(args ...string) *rig.Agent {
		cmd := node.Command(append([]string{"run"}, args...)...)
		cmd.Stderr = fullPipe(t)
		return node.LaunchCommand(cmd)
	}
	agent := launch("--keep-going")
	agent.AwaitReady()
	a := node.Container("/fn/a")
	session, spent := a.Open(api.Addr), rig.NewTrace()

	rig.Refused(t, session.Get("/", spent))
	node.Policy("a.yaml", policy("local: 1, global: 1"))
	awaitLimit(t, session, spent, 1)
	node.Policy("a.yaml", policy(twoEach))
	awaitLimit(t, session, spent, 2)
	wantGuarded(t, a, api.URL)
	session.Close()

	if agent.Metric("egress_guard_log_lines_dropped_total") == 0 {
		t.Error("no line is counted as dropped")
	}
	rig.Equal(t, "exit status of a start that fails", launch("--mark", "0x40").Wait().Code, 1)
	agent.Stop()
}

func TestAFullStateDirectoryLeavesNothingUnguarded(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	disk := node.SmallDisk()
	api := node.Remote().Serve(80, nil)
	agent := node.Start()

	disk.Fill()

	node.Policy("a.yaml", rig.Policy("a", "/fn/*", twoEach))
	agent.AwaitMetric(1, "egress_guard_policies")
	wantGuarded(t, node.Container("/fn/new"), api.URL)
	rig.Equal(t, "/readyz", probeStatus(agent, "/readyz"), http.StatusOK)
	rig.Eventually(t, "status names the cause", func() bool { return strings.Contains(node.TryCLI("status").Stdout, "no space left") })

	// The last good policy was never saved, and still reaches the successor.
	node.Policy("a.yaml", "broken")
	agent.AwaitMetric(1, "egress_guard_policy_errors")
	agent = agent.Upgrade()
	later := node.Container("/fn/later")
	wantGuarded(t, later, api.URL)

	// What was not written is made up for, so that a crash can be cleared up after.
	disk.Free()
	rig.Eventually(t, "all is written", func() bool { return !strings.Contains(node.TryCLI("status").Stdout, "no space left") })
	agent.Kill()
	node.CLI("uninstall")
	rig.Check(t, later.Host.Do(func() error {
		setting, err := os.ReadFile("/proc/sys/net/ipv4/conf/lo/accept_local")
		rig.Equal(t, "accept_local", string(setting), "0\n")
		return err
	}))
}

// inOwnPIDNamespace launches an agent that can see no function's processes.
func inOwnPIDNamespace(node *rig.Node) *rig.Agent {
	cmd := node.Command("run")
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWPID}
	return node.LaunchCommand(cmd)
}

func TestAnAgentThatCannotGuardIsNotReady(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	a := node.Container("/fn/a")

	agent := inOwnPIDNamespace(node)

	agent.AwaitOutput("msg=guarding")
	rig.Equal(t, "/readyz", probeStatus(agent, "/readyz"), http.StatusServiceUnavailable)
	rig.Equal(t, "/healthz", probeStatus(agent, "/healthz"), http.StatusOK)
	a.Remove()
	agent.AwaitReady()
}

func TestASuccessorThatWouldGuardLessIsRefused(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	disk := node.SmallDisk()
	api := node.Remote().Serve(80, nil)
	inspection := node.Inspect("api.test")
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach, inspection.Line))
	a := node.Container("/fn/a")
	agent := node.Start(inspection.Flags...)
	wantGuarded(t, a, api.URL) // the first refusal attaches one more program
	programs := func() rig.State {
		return slices.DeleteFunc(append(node.Host.State(), a.Host.State()...), func(line string) bool { return !strings.HasPrefix(line, "program ") })
	}
	before := programs()
	wantRefused := func(successor *rig.Agent, why string) {
		t.Helper()
		wantFailure(t, successor.Wait(), why)
		// Another release's programs may not know all that this agent asks of them.
		rig.Await(t, "the programs that the successor has left", func() string { return before.Changes(programs()) }, "")
		wantGuarded(t, a, api.URL)
		node.CLI("status")
	}

	disk.SetReadOnly(true)
	wantRefused(node.Launch(inspection.Flags...), "read-only file system")
	disk.SetReadOnly(false)

	wantRefused(node.Launch(append(inspection.Flags, "--cgroup-root", string(node.MakeCgroup("/elsewhere")))...), "another --cgroup-root")
	wantRefused(node.Launch("--keep-going"), "--ca-dir")

	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	wantRefused(inOwnPIDNamespace(node), "could not guard function a")

	drafts, _ := filepath.Glob(node.StateDir + "/*.new")
	rig.Equal(t, "sockets left by the successors", len(drafts), 0)
	agent.Stop()
}
