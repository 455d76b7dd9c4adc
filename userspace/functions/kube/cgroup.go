package kube

import (
	"io/fs"
	"path"
	"regexp"
	"strings"

	"egress-guard/userspace/linux/cgroups"
)

// The kubelet's cgroupfs and systemd drivers lay cgroups out as
//
//	PREFIX/kubepods[/QOS]/podUID/CONTAINER
//	PREFIX/kubepods.slice[/kubepods-QOS.slice]/kubepods[-QOS]-podUID.slice/CONTAINER
//
// Guaranteed pods have no QoS level. A slice repeats its ancestors' names, the
// prefix's too, and has underscores for the UID's dashes.
var (
	rootName      = regexp.MustCompile(`^kubepods$|^(?:.+-)?kubepods\.slice$`)
	qosName       = regexp.MustCompile(`^(?:burstable|besteffort)$|kubepods-(?:burstable|besteffort)\.slice$`)
	podName       = regexp.MustCompile(`^pod([0-9a-f-]{32,36})$|-pod([0-9a-f_]{32,36})\.slice$`)
	containerName = regexp.MustCompile(`^(?:cri-containerd-|crio-|docker-)?([0-9a-f]{64})(?:\.scope)?$`)
)

// level is how far down the kubelet's layout a cgroup is.
type level int

const (
	outside     level = iota // not under kubepods
	abovePods                // kubepods, or a QoS class
	atPod                    // a pod
	atContainer              // a container or the pod's sandbox
	elsewhere                // within a container, or a runtime's helper such as conmon
)

// location is what a cgroup's path says.
type location struct {
	level     level
	podCgroup string // from atPod down
	uid       string // from atPod down
	id        string // from atContainer down
}

func locate(cgroup string) location {
	var at location
	walked := ""
	for name := range strings.SplitSeq(strings.Trim(cgroup, "/"), "/") {
		walked += "/" + name
		switch at.level {
		case outside:
			if rootName.MatchString(name) {
				at.level = abovePods
			}
		case abovePods:
			if m := podName.FindStringSubmatch(name); m != nil {
				at = location{level: atPod, podCgroup: walked, uid: m[1] + strings.ReplaceAll(m[2], "_", "-")}
			} else if !qosName.MatchString(name) {
				at.level = elsewhere
			}
		case atPod:
			at.level = elsewhere
			if m := containerName.FindStringSubmatch(name); m != nil {
				at.level, at.id = atContainer, m[1]
			}
		case atContainer, elsewhere:
			at.level = elsewhere
		}
	}
	return at
}

// maxRootDepth is deep enough for a node that is itself a container, as in
// /system.slice/docker-ID.scope/kubelet.slice/kubelet-kubepods.slice.
const maxRootDepth = 5

// findRoots returns the kubepods cgroups that are nearest to the directory top.
func findRoots(top string) (roots []string) {
	nearest := maxRootDepth
	// A walk that fails finds fewer roots, and with none it is tried again.
	_ = cgroups.Walk(top, func(dir string, _ uint64) error {
		cgroup := strings.TrimPrefix(dir, top)
		depth := strings.Count(cgroup, "/")
		if rootName.MatchString(path.Base(cgroup)) && depth <= nearest {
			if depth < nearest {
				roots, nearest = nil, depth
			}
			roots = append(roots, cgroup)
		}
		if depth >= nearest {
			return fs.SkipDir
		}
		return nil
	})
	return roots
}
