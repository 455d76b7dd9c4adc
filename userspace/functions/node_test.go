package functions

import (
	"fmt"
	"log/slog"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"egress-guard/loader"
	"egress-guard/policy"
	"egress-guard/userspace/decide"
	"egress-guard/userspace/functions/kube"
	"egress-guard/userspace/limiter"
	"egress-guard/userspace/linux/cgroups"
)

// tester is what a testing.T and a rapid.T have in common.
type tester interface {
	Helper()
	Cleanup(func())
	Fatalf(format string, args ...any)
}

func check(t tester, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

// A node is all that surrounds a roster. Plain directories are its cgroups, and
// the node itself is the kernel, the arrivals and the pods.
type node struct {
	t       tester
	root    string
	guard   *decide.Guard
	changed chan struct{}

	mu        sync.Mutex
	kernel    map[uint64]loader.Cgroup
	kernelErr error
	watched   map[string]watch      // by cgroup
	gate      chan struct{}         // if set, the next Watch sends on it and then receives
	pods      map[string]kube.Match // by cgroup
	stalePods []string
	asked     []string // the cgroups that Select was given
}

type watch struct {
	function string
	received bool
}

func newNode(t tester, root string) *node {
	return &node{
		t: t, root: root, guard: decide.New(decide.Options{Limiter: limiter.NewTable(16)}), changed: make(chan struct{}, 1),
		kernel: map[uint64]loader.Cgroup{}, watched: map[string]watch{}, pods: map[string]kube.Match{},
	}
}

func (n *node) options() Options {
	return Options{Root: n.root, Kernel: n, Guard: n.guard, Arrivals: n, Pods: n, Logger: slog.New(slog.DiscardHandler)}
}

func (n *node) start(set *policy.Set) *Roster {
	n.t.Helper()
	r, err := New(n.options(), set)
	check(n.t, err)
	n.t.Cleanup(func() { check(n.t, r.Close()) })
	return r
}

// make makes a cgroup and its ancestors, and returns its id.
func (n *node) make(cgroup string) uint64 {
	n.t.Helper()
	check(n.t, os.MkdirAll(filepath.Join(n.root, cgroup), 0o755))
	id, err := cgroups.ID(filepath.Join(n.root, cgroup))
	check(n.t, err)
	for ; cgroup != "/"; cgroup = path.Dir(cgroup) {
		// The kernel never gives two cgroups one id. An open directory keeps its
		// inode number from being used again.
		dir, err := os.Open(filepath.Join(n.root, cgroup))
		check(n.t, err)
		n.t.Cleanup(func() { _ = dir.Close() })
	}
	return id
}

func (n *node) remove(cgroup string) {
	n.t.Helper()
	check(n.t, os.RemoveAll(filepath.Join(n.root, cgroup)))
}

// putPod changes what the pod policies say of a cgroup.
func (n *node) putPod(cgroup string, match kube.Match) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.pods[cgroup], n.stalePods = match, append(n.stalePods, cgroup)
	select {
	case n.changed <- struct{}{}:
	default:
	}
}

// locked changes or reads the node while a roster runs.
func (n *node) locked(do func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	do()
}

// bound returns the functions that have a caller, and so have metrics.
func (n *node) bound() (names []string) {
	for _, stats := range n.guard.Stats() {
		names = append(names, stats.Function)
	}
	return names
}

func (n *node) SetCgroup(id uint64, c loader.Cgroup) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.kernelErr == nil {
		n.kernel[id] = c
	}
	return n.kernelErr
}

func (n *node) DeleteCgroup(id uint64) error {
	n.locked(func() { delete(n.kernel, id) })
	return nil
}

func (n *node) Watch(function, cgroup string, p *policy.Policy) {
	var gate chan struct{}
	n.locked(func() {
		n.watched[cgroup] = watch{function, p.ReceivedTraces}
		gate, n.gate = n.gate, nil
	})
	if gate != nil {
		gate <- struct{}{}
		<-gate
	}
}

func (n *node) Forget(cgroup string) { n.locked(func() { delete(n.watched, cgroup) }) }

func (n *node) Select(_ *policy.Set, cgroup string) kube.Match {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.asked = append(n.asked, cgroup)
	return n.pods[cgroup]
}

func (n *node) Changed() <-chan struct{} { return n.changed }

func (n *node) TakeChanged() (stale []string) {
	n.locked(func() { stale, n.stalePods = n.stalePods, nil })
	return stale
}

// parse makes policies from their heads, in which "; " separates the lines.
func parse(t tester, heads ...string) (policies []*policy.Policy) {
	t.Helper()
	for i, head := range heads {
		text := strings.ReplaceAll(head, "; ", "\n") + "\nrules: [{matches: '.*', ttl: 60, budget: {local: 1, global: 1}}]"
		p, err := policy.Parse(fmt.Sprint(i, ".yaml"), []byte(text))
		check(t, err)
		policies = append(policies, p)
	}
	return policies
}

func policies(t tester, heads ...string) *policy.Set {
	t.Helper()
	return policy.NewSet(parse(t, heads...)...)
}

// container is the match of a container that a pod policy selects.
func container(p *policy.Policy, pod string) kube.Match {
	return kube.Match{Selection: policy.Selection{Policy: p, Function: pod, Scope: path.Dir(pod)}, Container: true, Pod: pod}
}

func wantList(t tester, what string, got []string, want ...string) {
	t.Helper()
	if !slices.Equal(got, want) {
		t.Fatalf("%s: got %q, want %q", what, got, want)
	}
}

// await returns once a published snapshot satisfies done.
func await(r *Roster, done func() bool) {
	for {
		s := r.current.Load()
		if done() {
			return
		}
		<-s.superseded
	}
}
