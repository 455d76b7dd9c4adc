package kube

import (
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestLocate(t *testing.T) {
	sliceUID := strings.ReplaceAll(uid, "-", "_")
	for _, pod := range []string{
		"/kubepods/pod" + uid,
		"/kubepods/burstable/pod" + uid,
		"/kubepods/besteffort/pod" + uid,
		"/kubelet/kubepods/besteffort/pod" + uid,
		"/docker/" + idB + "/kubepods/pod" + uid,
		"/kubepods.slice/kubepods-pod" + sliceUID + ".slice",
		"/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod" + sliceUID + ".slice",
		"/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-besteffort.slice/kubelet-kubepods-besteffort-pod" + sliceUID + ".slice",
	} {
		for child, want := range map[string]location{
			"":                                     {atPod, pod, uid, ""},
			"/" + idA:                              {atContainer, pod, uid, idA},
			"/crio-" + idA:                         {atContainer, pod, uid, idA},
			"/cri-containerd-" + idA + ".scope":    {atContainer, pod, uid, idA},
			"/docker-" + idA + ".scope":            {atContainer, pod, uid, idA},
			"/crio-" + idA + ".scope/container":    {elsewhere, pod, uid, idA},
			"/crio-conmon-" + idA + ".scope":       {elsewhere, pod, uid, ""},
			"/" + idA + "/kubepods/pod" + idB[:32]: {elsewhere, pod, uid, idA},
		} {
			if got := locate(pod + child); got != want {
				t.Errorf("%s: got %+v, want %+v", pod+child, got, want)
			}
		}
	}
	for _, cgroup := range []string{"/", "/system.slice/notkubepods.slice", "/pod" + uid} {
		if got := locate(cgroup); got != (location{}) {
			t.Errorf("%s: got %+v", cgroup, got)
		}
	}
}

func FuzzLocate(f *testing.F) {
	f.Add(dirA)
	f.Add("/kubepods.slice/kubepods-pod" + idA[:32] + ".slice/crio-" + idA + ".scope")
	f.Fuzz(func(t *testing.T, cgroup string) {
		at := locate(cgroup)
		if at.uid == "" {
			return
		}
		if again := locate(at.podCgroup); again != (location{atPod, at.podCgroup, at.uid, ""}) {
			t.Errorf("%q is in %+v, which is itself %+v", cgroup, at, again)
		}
	})
}

func TestWorkload(t *testing.T) {
	for _, test := range []struct{ kind, owner, hash, want string }{
		{"", "", "", "web-node-1"},
		{"ReplicaSet", "api-5d9c7b", "5d9c7b", "api"},
		{"ReplicaSet", "api-v2", "", "api-v2"},
		{"StatefulSet", "db", "", "db"},
		{"Job", "report-29123456", "", "report"},
		{"Job", "migrate-2", "", "migrate-2"},
		{"Node", "node-1", "", "web"},
	} {
		var o podObject
		o.Name, o.Spec.NodeName = "web-node-1", "node-1"
		o.Labels = map[string]string{"pod-template-hash": test.hash}
		o.OwnerReferences = []metav1.OwnerReference{{Kind: test.kind, Name: test.owner, Controller: new(test.kind != "")}}
		if got := o.workload(); got != test.want {
			t.Errorf("%+v: got %s", test, got)
		}
	}
}
