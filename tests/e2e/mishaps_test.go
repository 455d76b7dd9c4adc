package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"egress-guard/tests/rig"
	"egress-guard/userspace/admin"
)

func TestASysctlThatIsResetIsRestored(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	node.Start()

	for _, name := range []string{"ipv4/conf/lo/accept_local", "ipv4/conf/lo/route_localnet"} {
		rig.Check(t, node.Sysctl(name, "0"))
	}

	rig.Eventually(t, "the settings are back", func() bool {
		now := node.Host.State()
		return slices.Contains(now, "/proc/sys/net/ipv4/conf/lo/accept_local = 1") &&
			slices.Contains(now, "/proc/sys/net/ipv4/conf/lo/route_localnet = 1")
	})
	wantGuarded(t, node.Function("/fn/a"), api.URL)
}

func TestIPv4StaysGuardedWhereLoopbackHasNoIPv6(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	a := node.Container("/fn/a")
	rig.Check(t, a.Host.Sysctl("ipv6/conf/lo/disable_ipv6", "1"))
	node.Start()

	wantUnguarded(t, a, api.URL6)
	wantGuarded(t, a, api.URL)
}

func TestAnAgentWhoseStateIsDeletedGoesOnGuarding(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	// Whether the sysctls and a clsact qdisc are ours, only the state could tell.
	ours := func() bool {
		return regexp.MustCompile("(?m)^(program|filter) |egress_guard").MatchString(strings.Join(node.Host.State(), "\n"))
	}
	agent := node.Start()
	rig.Equal(t, "programs and tables of ours", ours(), true)

	for _, name := range []string{"bpf/v1", "namespaces"} {
		rig.Check(t, os.RemoveAll(filepath.Join(node.StateDir, name)))
	}

	wantGuarded(t, node.Function("/fn/a"), api.URL)
	agent.Stop()
	rig.Equal(t, "programs and tables of ours", ours(), false)
}

func TestAnAgentWhoseCgroupRootIsRemovedExits(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	root := node.MakeCgroup("/slice")
	agent := node.Start("--cgroup-root", string(root))

	rig.Check(t, root.Remove())
	node.MakeCgroup("/slice")

	wantFailure(t, agent.Wait(), "cgroup root .* removed")
}

func TestNodesMayShareABPFFS(t *testing.T) {
	t.Parallel()
	network := rig.NewNetwork(t)
	api := network.Remote().Serve(80, nil)
	nodes := []*rig.Node{network.Node(), network.Node()}
	bpffs := filepath.Join(nodes[0].Dir, "bpffs")
	rig.Check(t, os.Mkdir(bpffs, 0o700))
	rig.Check(t, syscall.Mount("bpf", bpffs, "bpf", 0, ""))
	var agents []*rig.Agent
	for _, node := range nodes {
		node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
		agents = append(agents, node.Start("--bpffs", bpffs))
	}

	wantGuarded(t, nodes[1].Function("/fn/a"), api.URL)
	agents[1].Upgrade().Stop()

	wantGuarded(t, nodes[0].Function("/fn/a"), api.URL)
	agents[0].Stop()
	left, err := filepath.Glob(filepath.Join(bpffs, "egress-guard*"))
	rig.Check(t, err)
	rig.Equal(t, "directories left in the bpffs", len(left), 0)
}

func TestAnUpgradeBetweenMountNamespaces(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	private := func() *exec.Cmd { // as under 'ip netns exec'
		cmd := node.Command("run")
		cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
		return cmd
	}
	agent := node.LaunchCommand(private())
	agent.AwaitReady()
	a := node.Container("/fn/a")
	load := rig.StartLoad(t, 2, map[*rig.Function][]string{a: {api.URL}})

	for _, cmd := range []*exec.Cmd{private(), node.Command("run")} {
		next := node.LaunchCommand(cmd)
		agent.Success()
		agent = next
		load.AwaitProgress()
	}
	load.Stop()
	agent.Stop()
}

func TestAnAgentThatStopsLetsItsPredecessorDrain(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := servePausing(node.Remote())
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	a := node.Container("/fn/a")
	var second *rig.Agent
	first := beginDrain(node.Start("--drain-timeout", "1h"), a, api, func() { second = node.Launch("--drain-timeout", "1h") })
	second.AwaitOutput("takeover=true")

	second.Signal(syscall.SIGTERM)

	rig.Eventually(t, "new connections go direct", func() bool { return a.Admitted(3, api.URL, rig.NewTrace()) == 3 })
	rig.Equal(t, "the function is still guarded", attachmentOf(t, node, "a").interfaces() != "", true)
	first.finish(t, api)
	second.Success()
}

func TestPoliciesReloadWhileASuccessorHangs(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	agent := node.Start()
	successor, err := admin.Dial(rig.Context(t), node.StateDir, "takeover.sock")
	rig.Check(t, err)
	defer successor.Close()
	_, err = successor.Read(make([]byte, 1))
	rig.Check(t, err)

	for i, name := range []string{"a", "b"} {
		node.Policy(name+".yaml", rig.Policy(name, "/fn/"+name, twoEach))
		agent.AwaitMetric(i+1, "egress_guard_policies")
	}
}

func TestASuccessorOutlivesAPredecessorThatDiesMeanwhile(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	first := node.Start()
	// A successor reads this file once it has met the agent, and a FIFO keeps it there.
	saved := filepath.Join(node.StateDir, "policies.json")
	rig.Check(t, os.Remove(saved))
	rig.Check(t, syscall.Mkfifo(saved, 0o600))
	second := node.Launch()
	var pause *os.File
	rig.Eventually(t, "the successor reads the last good policies", func() bool {
		pause, _ = os.OpenFile(saved, os.O_WRONLY|syscall.O_NONBLOCK, 0)
		return pause != nil
	})

	first.Kill()
	rig.Check(t, pause.Close())

	second.AwaitOutput("msg=guarding")
	wantGuarded(t, node.Function("/fn/a"), api.URL)
}

func TestAStateFileThatNeverAnswersDoesNotKeepTheAgentFromStarting(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	rig.Check(t, os.MkdirAll(node.StateDir, 0o700))
	rig.Check(t, syscall.Mkfifo(filepath.Join(node.StateDir, "policies.json"), 0o600))

	agent := node.Start("--keep-going", rig.Scale("--stall-timeout=1s", "--stall-timeout=10s"))

	agent.AwaitOutput("cannot read the last good policies")
	rig.Equal(t, "policies", agent.Metric("egress_guard_policies"), 1)
}

func TestAHangupAndALostLogAreNoCrash(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	before := node.State()
	reader, writer, err := os.Pipe()
	rig.Check(t, err)
	defer writer.Close()
	cmd := node.Command("run")
	cmd.Stderr = writer
	agent := node.LaunchCommand(cmd)
	agent.AwaitReady()

	rig.Check(t, reader.Close())
	agent.Signal(syscall.SIGHUP)
	agent.Stop()

	rig.Await(t, "changes", func() string { return before.Changes(node.State()) }, "")
}
