package e2e

import (
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"

	"egress-guard/tests/rig"
	"egress-guard/userspace/cli/sandbox"
)

// ingressPrograms names the programs that are attached to a cgroup's own ingress hook.
func ingressPrograms(t *testing.T, cgroup sandbox.Cgroup) string {
	t.Helper()
	dir, err := os.Open(string(cgroup))
	rig.Check(t, err)
	defer dir.Close()
	attached, err := rig.QueryPrograms(int(dir.Fd()), ebpf.AttachCGroupInetIngress)
	rig.Check(t, err)
	var names []string
	for _, one := range attached.Programs {
		program, err := ebpf.NewProgramFromID(one.ID)
		if err != nil {
			continue // it has just been detached
		}
		info, err := program.Info()
		program.Close()
		rig.Check(t, err)
		names = append(names, info.Name)
	}
	slices.Sort(names)
	return strings.Join(names, " ")
}

// tapsAmong lists those of the cgroups that have a tap, once for each. It makes any that is missing.
func tapsAmong(t *testing.T, node *rig.Node, paths ...string) string {
	t.Helper()
	var found []string
	for _, path := range paths {
		for range strings.Count(ingressPrograms(t, node.MakeCgroup(path)), "on_tap") {
			found = append(found, path)
		}
	}
	return strings.Join(found, " ")
}

func tapPins(node *rig.Node) string { return filepath.Join(node.StateDir, "bpf", "v1-taps") }

func pinnedTaps(t *testing.T, node *rig.Node) int {
	t.Helper()
	pins, err := os.ReadDir(tapPins(node))
	rig.Check(t, err)
	return len(pins)
}

// wantFollowed checks that the agent sees a connection's responses. Without them, a refusal
// would be a reset.
func wantFollowed(t *testing.T, session *rig.Session) {
	t.Helper()
	trace := rig.NewTrace()
	for _, want := range []int{http.StatusOK, http.StatusOK, http.StatusTooManyRequests} {
		rig.Equal(t, "status", session.Get("/", trace).Status, want)
	}
}

func TestOnlySelectedCgroupsAreTapped(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	taps := func() string { return tapsAmong(t, node, "/", "/fn", "/fn/a", "/fn/a/worker", "/fn/b", "/other") }
	taps()
	before, agent := node.State(), node.Start()
	worker := node.Function("/fn/a/worker")
	old := worker.Open(api.Addr)
	wantFollowed(t, worker.Open(api.Addr))
	rig.Equal(t, "taps", taps(), "/fn/a")
	rig.Equal(t, "at the root", ingressPrograms(t, node.Cgroup), "")

	t.Log("a tap above takes the place of those below")
	node.Policy("all.yaml", rig.Policy("all", "/fn", twoEach))
	rig.Await(t, "taps", taps, "/fn")
	wantFollowed(t, old)
	wantFollowed(t, node.Function("/fn/b").Open(api.Addr))

	t.Log("it serves when its own cgroup is selected no more, under the next agent too")
	rig.Check(t, os.Remove(filepath.Join(node.PolicyDir, "all.yaml")))
	old = worker.Open(api.Addr)
	agent = agent.Upgrade()
	wantFollowed(t, old)
	rig.Equal(t, "taps", taps(), "/fn")

	agent.Stop()
	rig.Equal(t, "left behind", before.Changes(node.State()), "")
}

func TestAConnectionIsFollowedWhileNoPolicySelectsIt(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	agent, a := node.Start(), node.Function("/fn/a")
	session := a.Open(api.Addr)

	rig.Check(t, os.Remove(filepath.Join(node.PolicyDir, "a.yaml")))
	agent.Upgrade()
	rig.Equal(t, "with no policy", session.Get("/", rig.Untraced).Status, http.StatusOK)

	node.Policy("a.yaml", rig.Policy("a", "/fn/a", "local: 0, global: 0"))
	rig.Await(t, "admitted", func() int { return a.Admitted(1, api.URL, rig.Untraced) }, 0)
	rig.Refused(t, session.Get("/", rig.Untraced))
}

func TestTapsGoWithTheirCgroups(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("all.yaml", rig.Policy("", "/fn/*", twoEach))
	a, b, agent := node.Function("/fn/a"), node.Function("/fn/b"), node.Start()
	pins := func() int { return pinnedTaps(t, node) }
	rig.Equal(t, "pins", pins(), 2)

	a.Remove()
	rig.Await(t, "pins", pins, 1)
	wantFollowed(t, node.Function("/fn/a").Open(api.Addr))

	t.Log("the next agent clears up after a cgroup that went while none ran")
	agent.Kill()
	b.Remove()
	rig.Await(t, "pins", func() int { // the kernel lets go of a cgroup some time after its removal
		node.Start().Kill()
		return pins()
	}, 1)
	node.Start()
	wantFollowed(t, node.Function("/fn/a").Open(api.Addr))
}

func passingProgram(t *testing.T) *ebpf.Program {
	return foreignProgram(t, ebpf.ProgramSpec{Name: "foreign", Type: ebpf.CGroupSKB, AttachType: ebpf.AttachCGroupInetIngress}, 1)
}

func TestTheRootIsTappedForACgroupWhoseHookIsHeld(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api, a := node.Remote().Serve(80, nil), node.Function("/fn/a")
	dir, err := os.Open(string(a.Cgroup))
	rig.Check(t, err)
	defer dir.Close()
	rig.Check(t, link.RawAttachProgram(link.RawAttachProgramOptions{
		Target: int(dir.Fd()), Program: passingProgram(t), Attach: ebpf.AttachCGroupInetIngress,
	}))
	node.MakeCgroup("/fn/0")
	node.Policy("all.yaml", rig.Policy("", "/fn/*", twoEach))
	node.Start()

	wantFollowed(t, a.Open(api.Addr))
	wantFollowed(t, node.Function("/fn/b").Open(api.Addr))
	rig.Await(t, "taps", func() string { return tapsAmong(t, node, "/", "/fn", "/fn/0", "/fn/a", "/fn/b") }, "/")
}

func TestATapAboveReplacesThatOfAnEarlierAgent(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api, a := node.Remote().Serve(80, nil), node.Function("/fn/a")
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	agent, session := node.Start(), a.Open(api.Addr)
	agent.Kill()
	node.Policy("all.yaml", rig.Policy("all", "/fn", twoEach))
	node.Start()

	rig.Await(t, "taps", func() string { return tapsAmong(t, node, "/fn", "/fn/a") }, "/fn")
	wantFollowed(t, session)
}

// attachWithoutTaps does to the ingress hooks what a release without taps does as it starts.
func attachWithoutTaps(t *testing.T, node *rig.Node) {
	onRoot, err := link.AttachCgroup(link.CgroupOptions{Path: string(node.Cgroup), Attach: ebpf.AttachCGroupInetIngress, Program: passingProgram(t)})
	rig.Check(t, err)
	rig.Check(t, errors.Join(onRoot.Pin(filepath.Join(node.StateDir, "bpf", "v1", "on_ingress")), onRoot.Close()))
	pins, err := os.ReadDir(tapPins(node))
	rig.Check(t, err)
	for _, pin := range pins {
		tap, err := link.LoadPinnedLink(filepath.Join(tapPins(node), pin.Name()), nil)
		rig.Check(t, err)
		rig.Check(t, errors.Join(tap.Detach(), tap.Close()))
	}
	rig.Check(t, os.RemoveAll(tapPins(node)))
}

func TestTapsComeBackAfterAReleaseWithoutThem(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api, a := node.Remote().Serve(80, nil), node.Function("/fn/a")
	node.Policy("all.yaml", rig.Policy("", "/fn/*", twoEach))
	agent := node.Start()
	for fate, putBack := range map[string]func(){
		"failed":  func() { wantFailure(t, node.Launch("--mark", "0x40").Wait(), "mark") },
		"retired": func() { agent = agent.Upgrade() },
	} {
		session := a.Open(api.Addr)
		attachWithoutTaps(t, node)
		rig.Equal(t, "taps", tapsAmong(t, node, "/", "/fn/a"), "")
		born := "/fn/" + fate
		node.Function(born).Get(api.URL, rig.NewTrace())
		rig.Equal(t, "taps of a new function", tapsAmong(t, node, born), "")

		putBack()
		rig.Await(t, "at the root, once that release has "+fate, func() string { return ingressPrograms(t, node.Cgroup) }, "")
		rig.Equal(t, "taps", tapsAmong(t, node, "/", "/fn/a", born), "/fn/a "+born)
		wantFollowed(t, session)
	}
}
