package policy

import (
	"fmt"
	"slices"
)

// Ties returns a warning for each two policies that could select the same cgroup
// or pod, with only their files' names to choose between them. It is put on the
// one that would lose. Unlike [Selection.Ties], it needs no such cgroup to exist.
func (s *Set) Ties() []*Error {
	var warnings []*Error
	for i, loser := range s.Policies {
		for _, winner := range s.Policies[:i] {
			if winner.Priority != loser.Priority {
				continue
			}
			if what, line := overlap(winner, loser); what != "" {
				warnings = append(warnings, &Error{File: loser.File, Line: line, Message: fmt.Sprintf(
					"%s can select %s at priority %d, and would win by its name alone; give one a higher priority",
					winner.File, what, loser.Priority)})
			}
		}
	}
	return warnings
}

// overlap describes what both policies could select, and gives its line in b.
func overlap(a, b *Policy) (what string, line int) {
	if a.Pods != nil && b.Pods != nil && a.Pods.overlaps(b.Pods) {
		return "the same pods", b.SelectorLine()
	}
	levelsOverlap := func(x, y string) bool { return newGlob(x).overlaps(newGlob(y)) }
	for i, own := range b.Cgroups {
		for _, other := range a.Cgroups {
			// An exact path beats a glob, and two equal paths are a conflict.
			if isGlob(own) && isGlob(other) && slices.EqualFunc(levels(own), levels(other), levelsOverlap) {
				return fmt.Sprintf("with %s some of the same cgroups as %s,", quote(other), quote(own)), b.selectorLines[i]
			}
		}
	}
	return "", 0
}

func (s *PodSelector) overlaps(other *PodSelector) bool {
	for name, want := range s.Labels {
		if got, ok := other.Labels[name]; ok && got != want {
			return false
		}
	}
	named := slices.Concat(s.Containers, other.Containers)
	shared := func(container string) bool {
		return s.takes(container, s.Labels) && other.takes(container, other.Labels)
	}
	return newGlob(s.Namespace).overlaps(newGlob(other.Namespace)) && (len(named) == 0 || slices.ContainsFunc(named, shared))
}
