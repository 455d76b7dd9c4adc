package kube

import (
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
)

// The types here are the few fields that the agent reads of the API's objects.
// Decoding into them drops the rest, so that a node's pods take kilobytes and
// no pod's environment is ever kept. It also spares the binary k8s.io/api.

type podObject struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`

	Spec struct {
		NodeName            string      `json:"nodeName"`
		RuntimeClassName    string      `json:"runtimeClassName"`
		Containers          []container `json:"containers"`
		InitContainers      []container `json:"initContainers"`
		EphemeralContainers []container `json:"ephemeralContainers"`
	} `json:"spec"`
	Status struct {
		Containers          []container `json:"containerStatuses"`
		InitContainers      []container `json:"initContainerStatuses"`
		EphemeralContainers []container `json:"ephemeralContainerStatuses"`
	} `json:"status"`
}

type container struct {
	Name string `json:"name"`
	ID   string `json:"containerID"` // "runtime://id", in a status
}

// DeepCopyObject implements [runtime.Object].
func (o *podObject) DeepCopyObject() runtime.Object {
	c := *o
	o.DeepCopyInto(&c.ObjectMeta)
	for _, containers := range []*[]container{
		&c.Spec.Containers, &c.Spec.InitContainers, &c.Spec.EphemeralContainers,
		&c.Status.Containers, &c.Status.InitContainers, &c.Status.EphemeralContainers,
	} {
		*containers = slices.Clone(*containers)
	}
	return &c
}

type nodeObject struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`

	Spec struct {
		Taints []struct {
			Key string `json:"key"`
		} `json:"taints"`
	} `json:"spec"`
}

// DeepCopyObject implements [runtime.Object].
func (o *nodeObject) DeepCopyObject() runtime.Object {
	c := *o
	o.DeepCopyInto(&c.ObjectMeta)
	c.Spec.Taints = slices.Clone(o.Spec.Taints)
	return &c
}

// A list is what the API returns for all objects of one kind.
type list[T any, P interface {
	*T
	runtime.Object
}] struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata"`

	Items []T `json:"items"`
}

type (
	podList  = list[podObject, *podObject]
	nodeList = list[nodeObject, *nodeObject]
)

// DeepCopyObject implements [runtime.Object].
func (l *list[T, P]) DeepCopyObject() runtime.Object {
	c := &list[T, P]{TypeMeta: l.TypeMeta, ListMeta: *l.DeepCopy()}
	for i := range l.Items {
		c.Items = append(c.Items, *P(&l.Items[i]).DeepCopyObject().(P))
	}
	return c
}

type eventObject struct {
	metav1.ObjectMeta `json:"metadata"`

	InvolvedObject objectReference `json:"involvedObject"`
	Type           string          `json:"type"`
	Reason         string          `json:"reason"`
	Message        string          `json:"message"`
	Source         eventSource     `json:"source"`
	FirstTimestamp metav1.Time     `json:"firstTimestamp"`
	LastTimestamp  metav1.Time     `json:"lastTimestamp"`
	Count          int             `json:"count"`
}

type objectReference struct {
	APIVersion string    `json:"apiVersion"`
	Kind       string    `json:"kind"`
	Namespace  string    `json:"namespace"`
	Name       string    `json:"name"`
	UID        types.UID `json:"uid"`
}

type eventSource struct {
	Component string `json:"component"`
	Host      string `json:"host"`
}

var (
	coreV1 = schema.GroupVersion{Version: "v1"}
	appsV1 = schema.GroupVersion{Group: "apps", Version: "v1"}
)

func newScheme() *runtime.Scheme {
	scheme := runtime.NewScheme()
	scheme.AddKnownTypeWithName(coreV1.WithKind("Pod"), &podObject{})
	scheme.AddKnownTypeWithName(coreV1.WithKind("PodList"), &podList{})
	scheme.AddKnownTypeWithName(coreV1.WithKind("Node"), &nodeObject{})
	scheme.AddKnownTypeWithName(coreV1.WithKind("NodeList"), &nodeList{})
	scheme.AddKnownTypeWithName(appsV1.WithKind("DaemonSet"), &metav1.PartialObjectMetadata{})
	scheme.AddKnownTypeWithName(appsV1.WithKind("DaemonSetList"), &metav1.PartialObjectMetadataList{})
	metav1.AddToGroupVersion(scheme, coreV1)
	metav1.AddToGroupVersion(scheme, appsV1)
	return scheme
}

// trim drops the bulky metadata before the informer stores an object.
func trim(object any) (any, error) {
	if meta, ok := object.(metav1.Object); ok {
		meta.SetManagedFields(nil)
		if hash, ok := meta.GetAnnotations()[mirrorAnnotation]; ok {
			meta.SetAnnotations(map[string]string{mirrorAnnotation: hash})
		} else {
			meta.SetAnnotations(nil)
		}
	}
	return object, nil
}
