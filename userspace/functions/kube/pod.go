package kube

import (
	"regexp"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"egress-guard/policy"
)

// mirrorAnnotation holds the UID that the kubelet uses for a static pod. The
// API server gives the pod's mirror another.
const mirrorAnnotation = "kubernetes.io/config.mirror"

// pod is what selection needs of a pod. Its JSON form is saved for the next agent.
type pod struct {
	Namespace    string            `json:"namespace"`
	Name         string            `json:"name"`
	Workload     string            `json:"workload"`
	Labels       map[string]string `json:"labels,omitempty"`
	DaemonSet    string            `json:"daemonSet,omitempty"` // "namespace/name" of the owner
	RuntimeClass string            `json:"runtimeClass,omitempty"`
	// Containers maps each container's name to its id, which is empty until
	// the kubelet has reported it.
	Containers map[string]string `json:"containers"`
}

func newPod(o *podObject) *pod {
	p := &pod{
		Namespace:    o.Namespace,
		Name:         o.Name,
		Workload:     o.workload(),
		Labels:       o.Labels,
		RuntimeClass: o.Spec.RuntimeClassName,
		Containers:   map[string]string{},
	}
	if owner := metav1.GetControllerOfNoCopy(o); owner != nil && owner.Kind == "DaemonSet" {
		p.DaemonSet = o.Namespace + "/" + owner.Name
	}
	for _, c := range slices.Concat(
		o.Spec.Containers, o.Spec.InitContainers, o.Spec.EphemeralContainers,
		o.Status.Containers, o.Status.InitContainers, o.Status.EphemeralContainers,
	) {
		_, p.Containers[c.Name], _ = strings.Cut(c.ID, "://")
	}
	return p
}

func (p *pod) String() string { return p.Namespace + "/" + p.Name }

func (p *pod) selection(set *policy.Set, container string) policy.Selection {
	return set.SelectPod(policy.Pod{Namespace: p.Namespace, Name: p.Name, Workload: p.Workload, Labels: p.Labels}, container)
}

// containerName returns the name of the container with this id, or "".
func (p *pod) containerName(id string) string {
	for name, known := range p.Containers {
		if known == id {
			return name
		}
	}
	return ""
}

// allReported reports whether every container has been given an id.
func (p *pod) allReported() bool { return p.containerName("") == "" }

func (o *podObject) cgroupUID() string {
	// Anyone may write the annotation, but only a kubelet makes pods that a Node owns.
	if owner := metav1.GetControllerOfNoCopy(o); owner != nil && owner.Kind == "Node" {
		if uid := o.Annotations[mirrorAnnotation]; uid != "" && !strings.Contains(uid, "-") {
			return uid
		}
	}
	return string(o.UID)
}

// scheduledSuffix ends the name of a CronJob's Job: its time in minutes since 1970.
var scheduledSuffix = regexp.MustCompile(`-\d{8}$`)

// workload names what the pod is a replica of, so that the name outlasts
// rollouts and runs. An owner's owner is told from the naming conventions of
// the controllers, which needs no right to read anything but pods.
func (o *podObject) workload() string {
	if service := o.Labels[policy.KnativeLabel]; service != "" {
		return service // each of its revisions is a Deployment
	}
	owner := metav1.GetControllerOfNoCopy(o)
	if owner == nil {
		return o.Name
	}
	switch owner.Kind {
	case "ReplicaSet":
		for _, label := range []string{"pod-template-hash", "rollouts-pod-template-hash"} {
			if hash := o.Labels[label]; hash != "" {
				return strings.TrimSuffix(owner.Name, "-"+hash)
			}
		}
	case "Job":
		return scheduledSuffix.ReplaceAllString(owner.Name, "")
	case "Node":
		return strings.TrimSuffix(o.Name, "-"+o.Spec.NodeName)
	}
	return owner.Name
}
