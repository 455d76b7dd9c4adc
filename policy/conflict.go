package policy

import "fmt"

// A claim is something that only one file may select.
type claim struct {
	what     string
	priority int
}

// Claims finds two files that name the same cgroup, or the same pods, at the same
// priority.
type Claims map[claim]*Policy

// claims returns one claim for each of p.selectorLines.
func (p *Policy) claims() []claim {
	if s := p.Pods; s != nil {
		return []claim{{fmt.Sprintf("%q %q %q", s.Namespace, s.Labels, s.Containers), p.Priority}}
	}
	all := make([]claim, len(p.Cgroups))
	for i, cgroup := range p.Cgroups {
		all[i] = claim{cgroup, p.Priority}
	}
	return all
}

// Add records all that p selects, or nothing if an earlier policy has any of it.
func (held Claims) Add(p *Policy) *Error {
	wanted := p.claims()
	for i, c := range wanted {
		owner := held[c]
		if owner == nil {
			continue
		}
		what := "the same pods"
		if p.Pods == nil {
			what = "the cgroup " + quote(c.what)
		}
		return &Error{
			File:    p.File,
			Line:    p.selectorLines[i],
			Message: fmt.Sprintf("%s also selects %s at priority %d; remove one, or give one a higher priority", owner.File, what, c.priority),
		}
	}
	for _, c := range wanted {
		held[c] = p
	}
	return nil
}
