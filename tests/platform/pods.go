package platform

import (
	"fmt"
	"net/http"
	"strings"

	"egress-guard/tests/rig"
)

const kubeconfig = `
current-context: test
contexts: [{name: test, context: {cluster: test}}]
clusters: [{name: test, cluster: {server: "http://127.0.0.1:6443"}}]`

// podUID is that of the platform's nth function.
func podUID(nth int) string { return fmt.Sprintf("%08x-1111-2222-3333-444455556666", nth) }

// podCgroup is where the kubelet and containerd would put that pod's container.
func podCgroup(nth int) string {
	return fmt.Sprintf("/kubepods.slice/kubepods-pod%s.slice/cri-containerd-%064x.scope", strings.ReplaceAll(podUID(nth), "-", "_"), nth)
}

// servePods stands in for Kubernetes' API server on a node that has pods, and
// returns the flags with which the node's agent finds it.
func (p *Platform) servePods(node *rig.Node) (flags []string) {
	p.t.Helper()
	var pods []string
	for nth, f := range p.instances {
		if f.Namespace != "" && p.Nodes[f.Node] == node {
			pods = append(pods, fmt.Sprintf(`{"metadata":{"namespace":%q,"name":%q,"uid":%q},"spec":{"containers":[{"name":"app"}]}}`,
				f.Namespace, f.Name, podUID(nth)))
		}
	}
	if len(pods) == 0 {
		return nil
	}
	node.Serve(6443, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		switch {
		case r.Method == http.MethodPost: // Events are accepted and dropped.
		case r.FormValue("watch") == "true":
			_ = http.NewResponseController(w).Flush()
			<-r.Context().Done()
		default:
			fmt.Fprintf(w, `{"apiVersion":"v1","kind":"PodList","metadata":{"resourceVersion":"1"},"items":[%s]}`, strings.Join(pods, ","))
		}
	}))
	return []string{"--node-name", "node", "--kubeconfig", p.write(node.Dir, "kubeconfig", []byte(kubeconfig))}
}
