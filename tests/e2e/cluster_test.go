package e2e

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"egress-guard/tests/rig"
)

// startedPod reports a pod whose containers have all been given ids, the first as a
// native sidecar, and starts them. metadata is JSON members, each with a comma after it.
func (k *kubeNode) startedPod(namespace, name, metadata string, containers ...string) []*rig.Function {
	var statuses []string
	for i, container := range containers {
		statuses = append(statuses, fmt.Sprintf(`{"name":%q,"containerID":"containerd://%064x"}`, container, i+1))
	}
	k.count++
	uid := fmt.Sprintf("%08x-1111-2222-3333-444455556666", k.count)
	k.added <- fmt.Sprintf(`{"apiVersion":"v1","kind":"Pod",
		"metadata":{%s"namespace":%q,"name":%q,"uid":%q,"resourceVersion":"2"},
		"status":{"initContainerStatuses":[%s],"containerStatuses":[%s]}}`,
		metadata, namespace, name, uid, statuses[0], strings.Join(statuses[1:], ","))

	pod := "/kubepods.slice/kubepods-pod" + strings.ReplaceAll(uid, "-", "_") + ".slice"
	started := []*rig.Function{k.Container(fmt.Sprintf(containerd, pod, 1))}
	for i := range containers[1:] {
		started = append(started, started[0].Sibling(fmt.Sprintf(containerd, pod, i+2)))
	}
	return started
}

func TestAMeshsProxiesAreChargedOnlyIfNamed(t *testing.T) {
	t.Parallel()
	node := newKubeNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("shop.yaml", strings.Replace(podPolicy, "shop", `"*"`, 1))
	node.Policy("edge.yaml", strings.Replace(podPolicy, "shop", "edge, containers: [istio-proxy]", 1))
	node.Start(node.flags...)

	istio := node.startedPod("shop", "istio", "", "istio-proxy", "app")
	wantUnguarded(t, istio[0], api.URL)
	wantGuarded(t, istio[1], api.URL)
	linkerd := node.startedPod("shop", "linkerd", "", "app", "linkerd-proxy")
	wantGuarded(t, linkerd[0], api.URL)
	wantUnguarded(t, linkerd[1], api.URL)
	wantUnguarded(t, node.startedPod("istio-system", "ztunnel", "", "istio-proxy")[0], api.URL)
	wantGuarded(t, node.startedPod("edge", "gateway", "", "istio-proxy")[0], api.URL)
}

func TestAKnativeServiceIsOneFunction(t *testing.T) {
	t.Parallel()
	node := newKubeNode(t)
	api := node.Remote().Serve(80, nil)
	agent := node.Start(node.flags...)

	for i, admitted := range []int{2, 0} {
		revision := fmt.Sprint("cart-0000", i+1)
		pod := node.startedPod("shop", revision+"-deployment-abc-x", fmt.Sprintf(`
			"labels":{"pod-template-hash":"abc","serving.knative.dev/revision":%q,
				"serving.knative.dev/configuration":"cart","serving.knative.dev/service":"cart"},
			"ownerReferences":[{"kind":"ReplicaSet","name":"%[1]s-deployment-abc","controller":true}],`, revision),
			"queue-proxy", "user-container")
		pod[1].Serve(8080, nil)
		wantUnguarded(t, pod[0], "http://127.0.0.1:8080")
		wantUnguarded(t, pod[0], api.URL) // as when it exports its metrics
		rig.Equal(t, "untraced calls admitted of "+revision, pod[1].Admitted(3, api.URL, rig.Untraced), admitted)
	}
	rig.Equal(t, "refusals", agent.Requests("shop/cart", "refused"), 4)
	// Outside Knative, the name means nothing.
	wantGuarded(t, node.startedPod("shop", "other", "", "queue-proxy")[0], api.URL)
}

// Such a container is gone before the kubelet reports its id, so only its mounts name it.
func TestAContainerThatEndsAtOnceIsGuarded(t *testing.T) {
	t.Parallel()
	node := newKubeNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("shop.yaml", strings.Replace(podPolicy, "shop", "shop, containers: [app]", 1))
	node.Start(node.flags...)

	trace := rig.NewTrace()
	for i, c := range []struct {
		name string
		want int
	}{{"app", http.StatusOK}, {"app", http.StatusOK}, {"app", http.StatusTooManyRequests}, {"sidecar", http.StatusOK}} {
		pod := node.pod("shop", fmt.Sprint("job-", i), "")
		_, uid, _ := strings.Cut(strings.TrimSuffix(pod, ".slice"), "-pod")
		log := filepath.Join(node.Dir, strings.ReplaceAll(uid, "_", "-"), "containers", c.name)
		rig.Check(t, os.MkdirAll(log, 0o755))
		container := node.Container(fmt.Sprintf(containerd, pod, 1))
		request := "GET / HTTP/1.1\r\nHost: api\r\ntraceparent: " + trace.Parent() + "\r\n\r\n"
		status := container.Run("unshare", "--mount", "bash", "-ec",
			`mount --bind "$0" "$0"; exec 3<>"/dev/tcp/${1/://}"; printf %s "$2" >&3; read -r _ status _ <&3; printf %s "$status"`,
			log, api.Addr, request)
		container.Remove()
		rig.Equal(t, fmt.Sprint("the status in job ", i), status, fmt.Sprint(c.want))
	}
}

func TestAMissingBPFFSIsMountedOnce(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach, "onAgentDown: deny"))
	a, dir := node.Function("/fn/a"), filepath.Join(node.Dir, "bpffs")
	rig.Check(t, os.Mkdir(dir, 0o755))
	wantFailure(t, node.TryCLI("run", "--mount-bpffs"), "needs --bpffs")
	wantFailure(t, node.TryCLI("run", "--mount-bpffs", "--bpffs", node.PolicyDir), "would hide the files")

	agent := node.Start("--mount-bpffs", "--bpffs", dir)
	wantGuarded(t, a, api.URL)
	agent.Signal(syscall.SIGKILL)
	agent.Wait()
	if _, err := a.TryGet(api.URL, rig.NewTrace()); err == nil {
		t.Error("deny has not outlived the agent")
	}

	agent = node.Start("--mount-bpffs", "--bpffs", dir)
	wantGuarded(t, a, api.URL)
	agent.Stop()
	node.CLI("uninstall")
	rig.Check(t, unix.Unmount(dir, 0))
	rig.Check(t, os.Remove(dir)) // a second mount would keep it
}
