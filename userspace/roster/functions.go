package roster

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"egress-guard/policy"
	"egress-guard/userspace/cgroups"
)

// Function is one function as it stands.
type Function struct {
	Name    string
	Policy  *policy.Policy // of its first cgroup, if it has several policies
	Members []Member       // by path; none while it waits for a cgroup
	// Problems say why some of its traffic is not guarded.
	Problems []string
}

// Member is one cgroup of a function.
type Member struct {
	ID        uint64
	Path, Dir string
	Policy    *policy.Policy
	Top       bool // it is selected itself, not through an ancestor
	Pod       string
	Ties      []*policy.Policy // others that select it, and lost by their file's name
}

// Functions returns all functions, by name.
func (r *Roster) Functions() []Function {
	r.mu.Lock()
	defer r.mu.Unlock()
	byName := map[string]*Function{}
	function := func(name string, p *policy.Policy) *Function {
		if byName[name] == nil {
			byName[name] = &Function{Name: name, Policy: p}
		}
		return byName[name]
	}

	var selected []*member
	r.tree.Walk(func(c *cgroups.Cgroup) {
		if m := r.members[c.ID]; m.kernel.Policy != nil {
			selected = append(selected, m)
		}
	})
	slices.SortFunc(selected, func(a, b *member) int { return cmp.Compare(a.Path, b.Path) })
	for _, m := range selected {
		f := function(m.kernel.Function, m.kernel.Policy)
		f.Members = append(f.Members, Member{m.ID, m.Path, m.Dir, m.kernel.Policy, m.top, m.pod, m.kernel.Ties})
		if m.top && m.unguardable != "" {
			f.Problems = append(f.Problems, fmt.Sprintf("pod %s: %s", m.pod, m.unguardable))
		}
		if m.err != nil {
			f.Problems = append(f.Problems, fmt.Sprintf("cgroup %s: %v", m.Path, m.err))
		}
	}
	for _, p := range r.set.Policies {
		if p.Key != "" {
			function(p.Key, p)
		}
	}

	functions := make([]Function, 0, len(byName))
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		functions = append(functions, *byName[name])
	}
	return functions
}
