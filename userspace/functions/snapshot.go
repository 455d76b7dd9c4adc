package functions

import (
	"cmp"
	"maps"
	"path"
	"slices"
	"sync"

	"egress-guard/loader"
	"egress-guard/policy"
	"egress-guard/userspace/functions/kube"
	"egress-guard/userspace/linux/cgroups"
	"egress-guard/userspace/linux/turns"
)

// A snapshot says whose each cgroup is at one moment. Nothing in it changes once
// it is published, so the next one shares the entries that stay the same.
type snapshot struct {
	policies *policy.Set
	entries  map[uint64]*entry // by cgroup id
	// report is computed for the first reader that wants it, and then kept.
	report func() report
	// superseded is closed once a later snapshot is published.
	superseded chan struct{}
}

// An entry is one cgroup, selected or not.
type entry struct {
	*cgroups.Cgroup
	class

	// These are filled in when the entry is applied.
	caller    *sharedCaller // nil until the cgroup is first selected
	kernelErr error
}

// A class is what the policies and the pods say of a cgroup.
type class struct {
	kernel      loader.Cgroup
	top         bool // it is selected itself, not through an ancestor
	inContainer bool // the cgroup that it is selected through is a pod's container
	pod         string
	unguardable string // why its traffic cannot be guarded
}

// A change holds everything that the next snapshot depends on.
type change struct {
	policies *policy.Set
	removed  []*cgroups.Cgroup
	// stale are the cgroups to classify, parents first. With each one, it holds
	// all those below it.
	stale []*cgroups.Cgroup
	pods  map[uint64]kube.Match // of the stale cgroups, by id
}

// A difference is what must be applied to get from one snapshot to the next.
type difference struct {
	removed []*entry // children first
	updated []update // parents first
}

// An update replaces an entry. A new cgroup has the zero entry before it.
type update struct{ before, after *entry }

func newSnapshot(policies *policy.Set, entries map[uint64]*entry) *snapshot {
	s := &snapshot{policies: policies, entries: entries, superseded: make(chan struct{})}
	s.report = sync.OnceValue(s.describe)
	return s
}

// next returns the snapshot that follows from a change. It is a pure function.
func (s *snapshot) next(c change) (*snapshot, difference) {
	var diff difference
	entries := maps.Clone(s.entries)
	for _, cgroup := range c.removed {
		diff.removed = append(diff.removed, entries[cgroup.ID])
		delete(entries, cgroup.ID)
	}
	for _, cgroup := range c.stale {
		turns.Breathe()
		var parent class
		if cgroup.Parent != nil {
			parent = entries[cgroup.Parent.ID].class
		}
		after := &entry{Cgroup: cgroup, class: classify(c.policies, cgroup.Path, c.pods[cgroup.ID], parent)}
		before, known := entries[cgroup.ID]
		if !known {
			before = &entry{}
		} else if before.equal(after.class) && before.kernelErr == nil {
			continue
		}
		entries[cgroup.ID] = after
		diff.updated = append(diff.updated, update{before, after})
	}
	return newSnapshot(c.policies, entries), diff
}

// classify joins what the cgroup policies say of a cgroup to what the pod
// policies do, and to what it inherits.
func classify(set *policy.Set, cgroup string, match kube.Match, parent class) class {
	byPath := set.SelectCgroup(cgroup)
	if byPath.Policy != nil && (match.Policy == nil || byPath.Policy.Priority > match.Policy.Priority) {
		match.Selection, match.Container = byPath, false
	}
	c := class{
		kernel: loader.Cgroup{
			Selection: match.Selection,
			Container: match.Container,
			Waiting:   match.Waiting,
			Open:      match.Open || set.MaySelectBelow(cgroup),
		},
		top:         match.Policy != nil,
		inContainer: match.Container,
		pod:         match.Pod,
		unguardable: match.Unguardable,
	}
	if !c.top {
		c.kernel.Selection = parent.kernel.Selection
		c.kernel.Waiting = match.Waiting || (parent.kernel.Waiting && !parent.kernel.Open)
		c.inContainer = parent.inContainer
		c.pod = cmp.Or(match.Pod, parent.pod)
	}
	if c.kernel.Open {
		// The kernel knows no names, so with no agent it can tell whose a new
		// child is only if all children are the same policy's.
		c.kernel.Newborn = firstSelected(match.Newborn, set.SelectCgroup(path.Join(cgroup, "*")), c.kernel.Selection)
	}
	return c
}

func firstSelected(selections ...policy.Selection) policy.Selection {
	for _, s := range selections {
		if s.Policy != nil {
			return s
		}
	}
	return policy.Selection{}
}

func (c class) equal(other class) bool {
	a, b := c.kernel, other.kernel
	return sameFunction(a.Selection, b.Selection) && slices.Equal(a.Ties, b.Ties) && sameFunction(a.Newborn, b.Newborn) &&
		a.Container == b.Container && a.Waiting == b.Waiting && a.Open == b.Open &&
		c.top == other.top && c.inContainer == other.inContainer && c.pod == other.pod && c.unguardable == other.unguardable
}

// sameFunction reports whether two selections guard alike. They may differ in their ties.
func sameFunction(a, b policy.Selection) bool {
	return a.Policy == b.Policy && a.Function == b.Function && a.Scope == b.Scope
}

// rebinds reports whether the cgroup comes under another function or policy.
func (u update) rebinds() bool {
	return !sameFunction(u.before.kernel.Selection, u.after.kernel.Selection)
}
