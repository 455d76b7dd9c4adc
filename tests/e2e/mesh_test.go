package e2e

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"egress-guard/tests/rig"
)

// wantMeshed checks that two calls of a trace pass the mesh once, and that the third is refused.
func wantMeshed(t *testing.T, m mesh, app *rig.Function, url string) {
	t.Helper()
	trace := rig.NewTrace()
	for range 2 {
		reply := app.Get(url, trace)
		rig.Equal(t, m.name+": the answer of "+url, fmt.Sprint(reply.Status, reply.Header[viaHeader]), fmt.Sprint(http.StatusOK, []string{m.name}))
	}
	rig.Equal(t, m.name+": proxies that the refused call passed", len(app.Get(url, trace).Header[viaHeader]), 0)
	rig.Refused(t, app.Get(url, trace))
}

// wantInboundUntouched sends the application more requests of one trace than any budget has.
func wantInboundUntouched(t *testing.T, m mesh, client *rig.Function, url string) {
	t.Helper()
	trace := rig.NewTrace()
	for range 3 {
		reply := client.Get(url, trace)
		rig.Equal(t, m.name+": an inbound request", fmt.Sprint(reply.Status, reply.Header[viaHeader]), fmt.Sprint(http.StatusOK, []string{m.name}))
	}
}

// wantEachMeshToWork checks both ways through each mesh. start returns a new pod's
// application, and the proxy in its namespace.
func wantEachMeshToWork(t *testing.T, node *rig.Node, agent *rig.Agent, start func(name string, m mesh) (app, proxy *rig.Function)) {
	long := strings.Repeat("x", 256<<10)
	api := node.Remote().Serve(80, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/long" {
			_, _ = io.WriteString(w, long)
		}
	}))
	client := node.Function("/client")
	charges := func() int { return agent.Metric("egress_guard_requests_total", "decision=allowed") }

	for i, m := range meshes {
		app, proxy := start(fmt.Sprint("pod-", i), m)
		m.install(t, proxy)
		before := charges()

		wantMeshed(t, m, app, api.URL)
		wantMeshed(t, m, app, api.URL6)
		wantInboundUntouched(t, m, client, app.Serve(8080, nil).URL)
		rig.Equal(t, m.name+": charges", charges()-before, 4)

		reply := app.Open(api.Addr).Relay().Get("/long", rig.NewTrace())
		rig.Equal(t, m.name+": a long answer after a refusal is whole", reply.Body == long, true)
		rig.Equal(t, m.name+": its proxy", reply.Header.Get(viaHeader), m.name)
	}
}

func TestAPodsCallPassesItsMeshAndIsChargedOnce(t *testing.T) {
	t.Parallel()
	node := newKubeNode(t)
	node.Policy("shop.yaml", strings.Replace(podPolicy, "shop", `"*"`, 1))
	wantEachMeshToWork(t, node.Node, node.Start(node.flags...), func(name string, m mesh) (app, proxy *rig.Function) {
		if m.name != istioAmbient.name {
			pod := node.startedPod("shop", name, "", m.container, "app")
			return pod[1], pod[0]
		}
		app = node.startedPod("shop", name, "", "app")[0]
		ztunnel := node.startedPod("istio-system", "ztunnel", "", m.container)[0]
		return app, app.Sibling(strings.TrimPrefix(string(ztunnel.Cgroup), string(node.Cgroup)))
	})
}

func TestAMeshsProxyInsideASelectedCgroupIsNotCharged(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	node.Policy("pods.yaml", rig.Policy("", "/pods/*", twoEach))
	wantEachMeshToWork(t, node, node.Start(), func(name string, _ mesh) (app, proxy *rig.Function) {
		app = node.Container("/pods/" + name + "/app")
		return app, app.Sibling("/pods/" + name + "/proxy")
	})
}

func TestObservingAMeshedPodRefusesNothing(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/pod", twoEach, "mode: observe"))
	app := node.Container("/pod/app")
	istioSidecar.install(t, app.Sibling("/pod/proxy"))
	agent := node.Start()

	wantUnguarded(t, app, api.URL)
	rig.Equal(t, "requests upstream", api.Requests(), 3)
	rig.Equal(t, "requests that the agent saw", agent.Metric("egress_guard_requests_total", "function=a"), 3)
}

func TestAProxysUserAloneFreesNoFunction(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	node.Start()
	a := node.Container("/fn/a")
	neighbour := a.Sibling("/other")
	neighbour.Listen(int(istioSidecar.outbound))
	neighbour.Listen(int(linkerd.outbound))

	for _, m := range meshes {
		wantGuarded(t, a, api.URL, m.self)
	}
}

func TestASelectedContainerCannotPoseAsAProxy(t *testing.T) {
	t.Parallel()
	node := newKubeNode(t)
	api := node.Remote().Serve(80, nil)
	node.Start(node.flags...)
	app := node.Container(fmt.Sprintf(containerd, node.pod("shop", "web", "burstable"), 1))
	app.Listen(int(istioSidecar.outbound))
	app.Listen(int(linkerd.outbound))

	for _, m := range meshes {
		wantGuarded(t, app, api.URL, m.self)
	}
}

func TestARedirectedCallIsNoCallWithinThePod(t *testing.T) {
	t.Parallel()
	node := newKubeNode(t)
	api := node.Remote().Serve(8080, nil)
	node.Start(node.flags...)
	pod := node.pod("shop", "web", "burstable")
	app := node.Container(fmt.Sprintf(containerd, pod, 1))
	istioSidecar.install(t, app.Sibling("/proxy"))
	app.Sibling(fmt.Sprintf(containerd, pod, 2)).Serve(8080, nil) // on the same port as the remote server

	wantMeshed(t, istioSidecar, app, api.URL)
	wantUnguarded(t, app, "http://127.0.0.1:8080")
}
