package policy

import "fmt"

// A claim is something that only one file may select.
type claim struct {
	what     string
	priority int
}

// claims holds each claim's owner.
type claims map[claim]*Policy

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

// add records all of p's claims, or none if one is taken.
func (held claims) add(p *Policy) *Error {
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

// Conflicts returns an error for each policy that names the same cgroup, or the
// same pods, at the same priority as an earlier one.
func Conflicts(policies []*Policy) []*Error {
	var errs []*Error
	held := claims{}
	for _, p := range policies {
		if err := held.add(p); err != nil {
			errs = append(errs, err)
		}
	}
	return errs
}
