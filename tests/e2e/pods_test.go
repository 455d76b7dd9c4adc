package e2e

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"egress-guard/tests/rig"
)

const podPolicy = `
pods: {namespace: shop}
rules: [{matches: ".*", ttl: 3600, budget: {local: 2, global: 2}}]`

// kubeNode is a node with the cgroups of the kubelet's systemd driver, and an
// API server on its loopback.
type kubeNode struct {
	*rig.Node

	flags  []string
	added  chan string   // pods, for the watch
	events chan string   // what the agent has posted
	away   chan struct{} // closed to end the API server
	count  int
}

func newKubeNode(t *testing.T) *kubeNode {
	k := &kubeNode{Node: rig.NewNode(t), added: make(chan string, 16), events: make(chan string, 16), away: make(chan struct{})}
	k.Serve(6443, http.HandlerFunc(k.serveAPI))
	config := filepath.Join(k.Dir, "kubeconfig")
	rig.Check(t, os.WriteFile(config, []byte(`
current-context: test
contexts: [{name: test, context: {cluster: test}}]
clusters: [{name: test, cluster: {server: "http://127.0.0.1:6443"}}]`), 0o600))
	k.flags = []string{"--node-name=node-1", "--kubeconfig=" + config}
	k.Policy("shop.yaml", podPolicy)
	k.MakeCgroup("/kubepods.slice")
	return k
}

func (k *kubeNode) serveAPI(w http.ResponseWriter, r *http.Request) {
	select {
	case <-k.away:
		w.WriteHeader(http.StatusServiceUnavailable)
		return
	default:
	}
	w.Header().Set("Content-Type", "application/json")
	switch {
	case r.Method == http.MethodPost:
		event, _ := io.ReadAll(r.Body)
		k.events <- string(event)
	case r.FormValue("watch") != "true":
		fmt.Fprint(w, `{"apiVersion":"v1","kind":"PodList","metadata":{"resourceVersion":"1"}}`)
	default:
		for http.NewResponseController(w).Flush() == nil {
			select {
			case pod := <-k.added:
				fmt.Fprintf(w, `{"type":"ADDED","object":%s}`, pod)
			case <-k.away:
				return
			case <-r.Context().Done():
				return
			}
		}
	}
}

// pod reports a pod, and returns the path of its cgroup. Guaranteed pods have no qos.
func (k *kubeNode) pod(namespace, name, qos string) string {
	k.count++
	uid := fmt.Sprintf("%08x-1111-2222-3333-444455556666", k.count)
	k.added <- fmt.Sprintf(`{"apiVersion":"v1","kind":"Pod","spec":{"containers":[{"name":"app"},{"name":"sidecar"}]},
		"metadata":{"namespace":%q,"name":%q,"uid":%q,"resourceVersion":"2"}}`, namespace, name, uid)
	parent := "/kubepods.slice/kubepods"
	if qos != "" {
		parent += "-" + qos + ".slice/kubepods-" + qos
	}
	return parent + "-pod" + strings.ReplaceAll(uid, "-", "_") + ".slice"
}

// Where runtimes put the processes of a pod's nth container.
const (
	containerd   = "%s/cri-containerd-%064x.scope"
	crioWithCrun = "%s/crio-%064x.scope/container"
)

func TestPodsAreGuardedFromTheirFirstRequest(t *testing.T) {
	t.Parallel()
	node := newKubeNode(t)
	api := node.Remote().Serve(80, nil)
	node.Start(node.flags...)

	for _, qos := range []string{"", "burstable", "besteffort"} {
		wantGuarded(t, node.Container(fmt.Sprintf(containerd, node.pod("shop", "web"+qos, qos), 1)), api.URL)
	}
	wantUnguarded(t, node.Container(fmt.Sprintf(containerd, node.pod("kube-system", "dns", "burstable"), 1)), api.URL)
	wantUnguarded(t, node.Function("/system.slice/kubelet.service"), api.URL)

	rig.Await(t, "Events", func() int { return len(node.events) }, 3)
	if event := <-node.events; !strings.Contains(event, "shop/web are refused with 429") {
		t.Errorf("the first Event: %s", event)
	}
}

func TestOnlyCallsWithinAPodAreFree(t *testing.T) {
	t.Parallel()
	node := newKubeNode(t)
	api := node.Remote().Serve(80, nil)
	node.Start(node.flags...)
	const local = "http://127.0.0.1:8080"

	for name, runtime := range map[string]string{"containerd": containerd, "crio": crioWithCrun} {
		pod := node.pod("shop", name, "burstable")
		app := node.Container(fmt.Sprintf(runtime, pod, 1))
		app.Serve(8080, nil)
		sidecar := app.Sibling(fmt.Sprintf(runtime, pod, 2))
		wantUnguarded(t, sidecar, local)
		wantGuarded(t, sidecar, api.URL)
		wantGuarded(t, app, local)
	}

	// With hostNetwork, other pods and the node's own servers are local too.
	pod := node.pod("shop", "host", "burstable")
	app := node.Function(fmt.Sprintf(containerd, pod, 1))
	app.Serve(8080, nil)
	wantUnguarded(t, node.Function(fmt.Sprintf(containerd, pod, 2)), local)
	wantGuarded(t, node.Function(fmt.Sprintf(containerd, node.pod("shop", "neighbour", "burstable"), 1)), local)
	wantGuarded(t, app, node.Function("/system.slice/server.service").Serve(8081, nil).URL)
}

func TestPodsOutlastTheAPIServer(t *testing.T) {
	t.Parallel()
	node := newKubeNode(t)
	api := node.Remote().Serve(80, nil)
	agent := node.Start(node.flags...)
	known := node.Container(fmt.Sprintf(containerd, node.pod("shop", "known", "burstable"), 1))
	wantGuarded(t, known, api.URL)

	close(node.away)
	rig.Eventually(t, "the agent misses the API server", func() bool { return strings.Contains(agent.Logs(), "cannot watch") })
	wantGuarded(t, known, api.URL)
	wantUnguarded(t, node.Container(fmt.Sprintf(containerd, node.pod("shop", "unheard-of", "burstable"), 1)), api.URL)
	if status := node.CLI("status"); !strings.Contains(status, "has not reported this pod") {
		t.Errorf("status does not tell of the unguarded pod:\n%s", status)
	}

	agent.Signal(syscall.SIGKILL)
	agent.Wait()
	next := node.Launch(node.flags...)
	rig.Eventually(t, "the next agent guards", func() bool { return strings.Contains(next.Logs(), "guarding") })
	wantGuarded(t, known, api.URL)
}
