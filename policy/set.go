package policy

import (
	"cmp"
	"path"
	"slices"
	"strings"
)

// A Set is the policies in force at one moment. The zero Set selects nothing.
type Set struct {
	Policies []*Policy // sorted by file name
	// Errors holds at most one error for each file. Such a file's last good
	// version, if it had one, is among Policies.
	Errors []*Error

	cgroups cgroupNode
	pods    []*Policy
}

// A Selection says what a cgroup or a container is guarded as.
type Selection struct {
	Policy   *Policy // nil: not selected
	Function string
	// Scope names the counter of the rules that name none: it is empty for a
	// cgroup policy, and the namespace for a pod.
	Scope string
	// Ties are the policies that lost to Policy by their file's name alone.
	Ties []*Policy
}

// A Pod is what selection needs to know of a Kubernetes pod.
type Pod struct {
	Namespace, Name string
	Workload        string // its Deployment, Job or the like; empty for a bare pod
	Labels          map[string]string
}

// A cgroupNode is one level in the tree of every cgroup pattern of a Set.
type cgroupNode struct {
	policies []*Policy // those with a pattern that ends here
	exact    bool      // that pattern has no glob in it
	names    map[string]*cgroupNode
	globs    map[glob]*cgroupNode
}

// NewSet indexes policies. It does not look for conflicts: [Dir] does.
func NewSet(policies ...*Policy) *Set {
	s := &Set{Policies: slices.Clone(policies)}
	slices.SortStableFunc(s.Policies, func(a, b *Policy) int { return cmp.Compare(a.File, b.File) })
	for _, p := range s.Policies {
		if p.Pods != nil {
			s.pods = append(s.pods, p)
		}
		for _, pattern := range p.Cgroups {
			node := &s.cgroups
			for _, level := range levels(pattern) {
				if isGlob(level) {
					node = child(&node.globs, newGlob(level))
				} else {
					node = child(&node.names, level)
				}
			}
			node.policies, node.exact = append(node.policies, p), !isGlob(pattern)
		}
	}
	return s
}

func child[K comparable](children *map[K]*cgroupNode, key K) *cgroupNode {
	if *children == nil {
		*children = map[K]*cgroupNode{}
	}
	if (*children)[key] == nil {
		(*children)[key] = &cgroupNode{}
	}
	return (*children)[key]
}

// reach returns the nodes whose patterns match all of cgroup.
func (s *Set) reach(cgroup string) []*cgroupNode {
	nodes := []*cgroupNode{&s.cgroups}
	for _, level := range levels(cgroup) {
		var next []*cgroupNode
		for _, node := range nodes {
			if named := node.names[level]; named != nil {
				next = append(next, named)
			}
			for g, globbed := range node.globs {
				if g.matches(level) {
					next = append(next, globbed)
				}
			}
		}
		nodes = next
	}
	return nodes
}

// SelectCgroup returns the selection of this very cgroup, such as "/a/b". It
// does not look at ancestors: a cgroup that is not selected itself belongs to
// the nearest one that is. At equal priority, an exact path beats a glob.
func (s *Set) SelectCgroup(cgroup string) Selection {
	var exact, globbed []*Policy
	for _, node := range s.reach(cgroup) {
		if node.exact {
			exact = append(exact, node.policies...)
		} else {
			globbed = append(globbed, node.policies...)
		}
	}
	selection, byGlob := choose(exact), choose(globbed)
	if selection.Policy == nil || byGlob.Policy != nil && byGlob.Policy.Priority > selection.Policy.Priority {
		selection = byGlob
	}
	if selection.Policy != nil {
		selection.Function = cmp.Or(selection.Policy.Key, path.Clean("/"+cgroup))
	}
	return selection
}

// MaySelectBelow reports whether a cgroup pattern could match a strict
// descendant of cgroup.
func (s *Set) MaySelectBelow(cgroup string) bool {
	return slices.ContainsFunc(s.reach(cgroup), func(node *cgroupNode) bool {
		return len(node.names)+len(node.globs) > 0
	})
}

// HasPods reports whether any policy selects pods.
func (s *Set) HasPods() bool { return len(s.pods) > 0 }

// SelectPod returns the selection of one of a pod's containers.
func (s *Set) SelectPod(pod Pod, container string) Selection {
	var candidates []*Policy
	for _, p := range s.pods {
		if p.Pods.selects(pod, container) {
			candidates = append(candidates, p)
		}
	}
	selection := choose(candidates)
	if p := selection.Policy; p != nil {
		name := cmp.Or(pod.Labels[p.Pods.KeyLabel], pod.Workload, pod.Name)
		selection.Function = cmp.Or(p.Key, pod.Namespace+"/"+name)
		selection.Scope = pod.Namespace
	}
	return selection
}

func (s *PodSelector) selects(pod Pod, container string) bool {
	for name, want := range s.Labels {
		if got, ok := pod.Labels[name]; !ok || got != want {
			return false
		}
	}
	return newGlob(s.Namespace).matches(pod.Namespace) && s.takes(container, pod.Labels)
}

// takes reports whether the selector takes this container of a pod that it selects.
func (s *PodSelector) takes(container string, labels map[string]string) bool {
	if len(s.Containers) == 0 {
		return !isProxy(container, labels)
	}
	return slices.Contains(s.Containers, container)
}

// choose picks the highest priority, and among equals the first file by name.
func choose(candidates []*Policy) Selection {
	if len(candidates) == 0 {
		return Selection{}
	}
	slices.SortStableFunc(candidates, func(a, b *Policy) int {
		return cmp.Or(cmp.Compare(b.Priority, a.Priority), cmp.Compare(a.File, b.File))
	})
	selection := Selection{Policy: candidates[0]}
	for _, p := range slices.Compact(candidates)[1:] {
		if p.Priority == selection.Policy.Priority {
			selection.Ties = append(selection.Ties, p)
		}
	}
	return selection
}

// Naming returns the policies that a function of this name may be under: those
// with that key, else the one that holds the cgroup of that path, else those
// that could give a pod that name.
func (s *Set) Naming(function string) []*Policy {
	var found []*Policy
	for _, p := range s.Policies {
		if p.Key != "" && p.Key == function {
			found = append(found, p)
		}
	}
	if len(found) > 0 {
		return found
	}
	if path.IsAbs(function) {
		for cgroup := path.Clean(function); ; cgroup = path.Dir(cgroup) {
			if p := s.SelectCgroup(cgroup).Policy; p != nil {
				return []*Policy{p}
			} else if cgroup == "/" {
				return nil
			}
		}
	}
	namespace, _, isPod := strings.Cut(function, "/")
	for _, p := range s.pods {
		if isPod && p.Key == "" && newGlob(p.Pods.Namespace).matches(namespace) {
			found = append(found, p)
		}
	}
	return found
}
