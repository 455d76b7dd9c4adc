package kube

import (
	"maps"
	"slices"
	"strings"

	"egress-guard/policy"
)

// Match is what the pod policies say of one cgroup.
type Match struct {
	// Selection is for this very cgroup, a container's. Descendants inherit it.
	policy.Selection

	// Open is set if a descendant may be selected. A new child's connections
	// must be held until it has been asked about.
	Open bool
	// Newborn is set on a pod, and applies to a container that starts while no
	// agent runs: a deny policy if any of its containers has one. It is never set
	// above a pod, for the next agent is itself a new pod, and must connect.
	Newborn policy.Selection
	// Waiting is set while the answer is not known, and connections should stay
	// held. Pods.Changed tells when it is, or when a short bound has passed.
	Waiting bool
	// Container is set on each container of a pod that may be selected.
	Container bool
	// Pod is "namespace/name", or the UID of a pod that is not known.
	Pod string
	// Unguardable tells why something that is, or may be, selected runs unguarded.
	Unguardable string
}

// Select tells what set says of a cgroup, given as a path such as "/kubepods".
func (p *Pods) Select(set *policy.Set, cgroup string) Match {
	if !set.HasPods() {
		return Match{}
	}
	at := locate(cgroup)

	p.mu.Lock()
	defer p.mu.Unlock()
	switch at.level {
	case outside:
		return Match{Open: cgroup == "/" || slices.ContainsFunc(p.roots, func(root string) bool {
			return strings.HasPrefix(root, cgroup+"/")
		})}
	case abovePods:
		return Match{Open: true}
	case atPod, atContainer:
		p.dirs[at.podCgroup] = at.uid
		if pod := p.pods[at.uid]; pod != nil {
			return p.selectKnown(set, pod, cgroup, at)
		}
		return p.selectUnknown(at)
	default:
		return Match{}
	}
}

func (p *Pods) selectUnknown(at location) Match {
	over := p.waitFor(at.podCgroup, at).over
	if at.level == atContainer {
		return Match{Pod: at.uid, Container: true, Waiting: !over}
	}
	match := Match{Pod: at.uid, Open: true}
	if over {
		match.Unguardable = "the Kubernetes API server has not reported this pod"
	}
	return match
}

func (p *Pods) selectKnown(set *policy.Set, pod *pod, cgroup string, at location) Match {
	if pod.DaemonSet != "" && pod.DaemonSet == p.opts.DaemonSet {
		return Match{} // an agent must not guard its successor
	}
	common := pod.selection(set, "") // by the policies that name no containers
	newborn, selected, alike := common, false, true
	for _, name := range slices.Sorted(maps.Keys(pod.Containers)) {
		own := pod.selection(set, name)
		selected = selected || own.Policy != nil
		alike = alike && own.Policy == common.Policy
		if own.Policy != nil && own.Policy.DenyWhenDown {
			newborn = own
		}
	}
	if !selected {
		return Match{}
	}

	match := Match{Pod: pod.String()}
	sandboxed := p.sandboxReason(pod)
	switch {
	case at.level == atPod && sandboxed != "":
		match.Unguardable = sandboxed
	case sandboxed != "":
	case at.level == atPod:
		match.Open, match.Newborn = true, newborn
	case alike:
		match.Container, match.Selection = true, common
	default:
		match.Container = true
		p.selectByName(set, pod, cgroup, at, &match)
	}
	return match
}

// selectByName fills in the match for a container whose name matters.
func (p *Pods) selectByName(set *policy.Set, pod *pod, cgroup string, at location, match *Match) {
	if name := pod.containerName(at.id); name != "" {
		match.Selection = pod.selection(set, name)
		return
	}
	switch w := p.waitFor(cgroup, at); {
	case w.name != "":
		match.Selection = pod.selection(set, w.name)
	case !w.over:
		match.Waiting = true
	case !w.sandbox && !pod.allReported():
		match.Unguardable = "the kubelet has not yet reported which container this is"
	}
}
