package kube

import (
	"maps"
	"slices"
)

// Changed receives a value when Select or Synced may answer differently. It is
// for one receiver at a time.
func (p *Pods) Changed() <-chan struct{} { return p.changed }

// TakeChanged returns the cgroups at and below which Select may have changed
// its answer since the last call.
func (p *Pods) TakeChanged() []string {
	p.mu.Lock()
	defer p.mu.Unlock()
	cgroups := slices.Collect(maps.Keys(p.stale))
	clear(p.stale)
	return cgroups
}

// podChanged notes a change to a pod's cgroups. One that Select has not been
// asked about has no answer that could be out of date. The caller holds p.mu.
func (p *Pods) podChanged(uid string) {
	for cgroup, owner := range p.dirs {
		if owner == uid {
			p.cgroupChanged(cgroup)
		}
	}
}

// cgroupChanged notes a change at and below a cgroup. The caller holds p.mu.
func (p *Pods) cgroupChanged(cgroup string) {
	p.stale[cgroup] = true
	signal(p.changed)
}
