package functions

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"egress-guard/policy"
	"egress-guard/userspace/linux/cgroups"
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
		f.Members = append(f.Members, Member{m.ID, m.Path, m.Dir, m.kernel.Policy, m.top, m.pod})
		if m.top && m.unguardable != "" {
			f.Problems = append(f.Problems, m.podProblem())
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

// Names returns each name that the kernel may keep a tally under.
func (r *Roster) Names() []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	names := slices.Collect(maps.Keys(r.keyed))
	for _, m := range r.members {
		for _, s := range []policy.Selection{m.kernel.Selection, m.kernel.Newborn} {
			if s.Policy != nil {
				names = append(names, s.Function)
			}
		}
	}
	return names
}

// Warnings describes the ties, and the pods that may be some function's but run unguarded.
func (r *Roster) Warnings() []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	var warnings []string
	for _, m := range r.members {
		if m.top && len(m.kernel.Ties) > 0 {
			warnings = append(warnings, fmt.Sprintf("%s and %s tie for cgroup %s, and the first applies; give one a higher priority",
				m.kernel.Policy.File, m.kernel.Ties[0].File, m.Path))
		}
		if m.kernel.Policy == nil && m.unguardable != "" {
			warnings = append(warnings, m.podProblem())
		}
	}
	slices.Sort(warnings)
	return slices.Compact(warnings)
}

func (m *member) podProblem() string { return fmt.Sprintf("pod %s: %s", m.pod, m.unguardable) }
