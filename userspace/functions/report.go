package functions

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"egress-guard/policy"
)

// Function is one function as it stands.
type Function struct {
	Name    string
	Policy  *policy.Policy // of its first cgroup, if it has several policies
	Members []Member       // by path; none while it waits for a cgroup
	// Problems say why some of its traffic is not guarded.
	Problems []string
	// Fault is one of them that lies with the agent, and not with the function, if any does.
	Fault string
}

// AddFault notes a problem that lies with the agent.
func (f *Function) AddFault(problem string) {
	f.Problems, f.Fault = append(f.Problems, problem), problem
}

// Member is one cgroup of a function.
type Member struct {
	ID        uint64
	Path, Dir string
	Policy    *policy.Policy
	Top       bool // it is selected itself, not through an ancestor
	Pod       string
}

// Functions returns all functions, by name. Like Names and Warnings, it gives
// every reader the same slice, which may be appended to but not changed.
func (r *Roster) Functions() []Function { return r.current.Load().report().functions }

// Names returns each name that the kernel may keep a tally under.
func (r *Roster) Names() []string { return r.current.Load().report().names }

// Warnings describes the ties, and the pods that may be some function's but run unguarded.
func (r *Roster) Warnings() []string { return r.current.Load().report().warnings }

// A report is a snapshot as status and metrics see it. Its slices have no spare
// capacity, so a reader that appends to one gets a copy.
type report struct {
	functions       []Function
	names, warnings []string
}

func (s *snapshot) describe() report {
	entries := slices.SortedFunc(maps.Values(s.entries), func(a, b *entry) int { return cmp.Compare(a.Path, b.Path) })
	functions := listFunctions(s.policies, entries)
	return report{functions: functions, names: listNames(functions, entries), warnings: listWarnings(entries)}
}

func listFunctions(policies *policy.Set, entries []*entry) []Function {
	byName := map[string]*Function{}
	function := func(name string, p *policy.Policy) *Function {
		if byName[name] == nil {
			byName[name] = &Function{Name: name, Policy: p}
		}
		return byName[name]
	}
	for _, e := range entries {
		if e.kernel.Policy == nil {
			continue
		}
		f := function(e.kernel.Function, e.kernel.Policy)
		f.Members = append(f.Members, Member{e.ID, e.Path, e.Dir, e.kernel.Policy, e.top, e.pod})
		if e.top && e.unguardable != "" {
			f.Problems = append(f.Problems, e.podProblem())
		}
		if e.kernelErr != nil {
			f.AddFault(fmt.Sprintf("cgroup %s: %v", e.Path, e.kernelErr))
		}
	}
	for _, p := range policies.Policies {
		if p.Key != "" {
			function(p.Key, p)
		}
	}

	functions := make([]Function, 0, len(byName))
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		f := *byName[name]
		f.Members, f.Problems = slices.Clip(f.Members), slices.Clip(f.Problems)
		functions = append(functions, f)
	}
	return functions
}

func listNames(functions []Function, entries []*entry) []string {
	var names []string
	for _, f := range functions {
		names = append(names, f.Name)
	}
	for _, e := range entries {
		if e.kernel.Newborn.Policy != nil {
			names = append(names, e.kernel.Newborn.Function)
		}
	}
	return sortedSet(names)
}

func listWarnings(entries []*entry) []string {
	var warnings []string
	for _, e := range entries {
		if e.top && len(e.kernel.Ties) > 0 {
			warnings = append(warnings, fmt.Sprintf("%s and %s tie for cgroup %s, and the first applies; give one a higher priority",
				e.kernel.Policy.File, e.kernel.Ties[0].File, e.Path))
		}
		if e.kernel.Policy == nil && e.unguardable != "" {
			warnings = append(warnings, e.podProblem())
		}
	}
	return sortedSet(warnings)
}

func sortedSet(list []string) []string {
	slices.Sort(list)
	return slices.Clip(slices.Compact(list))
}

func (e *entry) podProblem() string { return fmt.Sprintf("pod %s: %s", e.pod, e.unguardable) }
