package functions

import (
	"flag"
	"fmt"
	"reflect"
	"strings"
	"sync/atomic"
	"testing"

	"pgregory.net/rapid"

	"egress-guard/policy"
	"egress-guard/userspace/functions/kube"
	"egress-guard/userspace/linux/cgroups"
)

func init() { _ = flag.Set("rapid.seed", "1") } // the command line may still choose another

// A stepper is a roster without its goroutine, so that a test chooses which
// changes are reconciled together.
type stepper struct {
	*node
	*reconciler
}

func newStepper(n *node) stepper {
	tree, err := cgroups.NewTree(n.root)
	check(n.t, err)
	return stepper{n, newReconciler(n.options(), tree, new(atomic.Pointer[snapshot]))}
}

func (s stepper) step(set *policy.Set) *snapshot {
	check(s.t, s.tree.Rescan())
	s.reconcile(set)
	return s.current.Load()
}

// outcome is all that can be seen of a roster from outside.
func (s stepper) outcome() map[string]any {
	callers := map[string]string{}
	for _, e := range s.current.Load().entries {
		if e.caller != nil && e.caller.Function() != "" {
			callers[e.Path] = e.caller.Function()
		}
	}
	return map[string]any{
		"snapshot": contents(s.current.Load()), "report": s.current.Load().report(),
		"kernel": s.kernel, "arrivals": s.watched, "callers": callers, "metrics": s.bound(),
	}
}

// contents copies a snapshot's entries, by id and path.
func contents(s *snapshot) map[string]class {
	classes := map[string]class{}
	for id, e := range s.entries {
		classes[fmt.Sprint(id, e.Path)] = e.class
	}
	return classes
}

func TestReconcilingEqualsStartingAfresh(t *testing.T) {
	pool := parse(t,
		podPolicy, podPolicy+"; priority: 1",
		"cgroup: /a", "cgroup: /*", "cgroup: /a/*; traces: received", "cgroup: /*/b; priority: 2",
		"key: k; cgroup: /b", "key: k; cgroup: /a/a/a", "key: l; cgroup: /b/*/a; onAgentDown: deny",
	)
	sets := rapid.Map(rapid.SliceOfDistinct(rapid.SampledFrom(pool), rapid.ID), func(chosen []*policy.Policy) *policy.Set {
		return policy.NewSet(chosen...)
	})
	paths := rapid.Map(rapid.SliceOfN(rapid.SampledFrom([]string{"a", "b", "a-b"}), 1, 3), func(names []string) string {
		return "/" + strings.Join(names, "/")
	})
	matches := rapid.SampledFrom([]kube.Match{
		{},
		{Open: true},
		{Open: true, Pod: "shop/web", Newborn: container(pool[0], "shop/web").Selection},
		{Container: true, Pod: "shop/web", Waiting: true},
		{Container: true, Pod: "shop/web", Unguardable: "it has no name"},
		{Container: true, Pod: "shop/web"},
		container(pool[0], "shop/web"), container(pool[0], "shop/api"), container(pool[1], "shop/web"),
	})

	rapid.Check(t, func(rt *rapid.T) {
		root := t.TempDir()
		running := newStepper(newNode(rt, root))
		defer running.tree.Close()
		set := sets.Draw(rt, "policies")
		published := running.step(set)

		for range rapid.IntRange(1, 6).Draw(rt, "reconciles") {
			for range rapid.IntRange(1, 8).Draw(rt, "changes") {
				switch rapid.SampledFrom([]string{"make", "pod", "remove", "make", "pod", "reload"}).Draw(rt, "change") {
				case "make":
					running.make(paths.Draw(rt, "cgroup"))
				case "remove":
					running.remove(paths.Draw(rt, "cgroup"))
				case "pod":
					running.putPod(paths.Draw(rt, "cgroup"), matches.Draw(rt, "match"))
				case "reload":
					set = sets.Draw(rt, "policies")
				}
			}
			previous, before := published, contents(published)
			published = running.step(set)
			if !reflect.DeepEqual(contents(previous), before) {
				rt.Fatalf("a published snapshot has changed")
			}

			fresh := newStepper(newNode(rt, root))
			fresh.pods = running.pods
			fresh.step(set)
			check(rt, fresh.tree.Close())
			got := running.outcome()
			for part, want := range fresh.outcome() {
				if !reflect.DeepEqual(got[part], want) {
					rt.Fatalf("%s after reconciling:\n%+v\nafresh:\n%+v", part, got[part], want)
				}
			}
		}
	})
}

// A journal records what the arrivals are told.
type journal []string

func (j *journal) Watch(_, cgroup string, _ *policy.Policy) { *j = append(*j, "watch "+cgroup) }
func (j *journal) Forget(cgroup string)                     { *j = append(*j, "forget "+cgroup) }

// The arrivals drop a function's received traces with its last cgroup.
func TestAFunctionThatMovesToAnotherCgroupIsWatchedThroughout(t *testing.T) {
	s := newStepper(newNode(t, t.TempDir()))
	defer s.tree.Close()
	set := policies(t, "key: k; cgroup: /fn/*; traces: received")
	s.make("/fn/old")
	s.make("/other")
	s.step(set)
	var told journal
	s.Arrivals = &told

	s.make("/fn/new")
	s.remove("/fn/old")
	s.step(set)
	wantList(t, "after a restart", told, "watch /fn/new", "forget /fn/old")

	told = nil
	s.step(policies(t, "key: k; cgroup: /other; traces: received"))
	wantList(t, "after a reload", told, "watch /other", "forget /fn/new")
}
