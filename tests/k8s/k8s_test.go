//go:build k8s

// Package k8s tests the image and the chart on a real kubelet. It is one story,
// from before the install to after the uninstall; make test-k8s runs it.
package k8s

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
)

// The Services of workloads.yaml.
const (
	pingService    = "10.96.0.11"
	pongService    = "10.96.0.12"
	freeService    = "http://10.96.0.13/ok"
	gatewayService = "10.96.0.13"
)

// What 12 calls of one trace come to.
const (
	guarded   = "10 x 200, 2 x 429"
	unguarded = "12 x 200"
)

func TestCluster(t *testing.T) {
	c := connect(t)
	var untouched string
	install := installChart
	if plainManifest {
		install = applyManifest
	}
	installed := c.step("the workloads start", func(c cluster) {
		startWorkloads(c)
		untouched = c.nodeState()
	}) && c.step("the agent is installed", install) && c.step("the policies apply", policiesApply)
	if !installed {
		return
	}
	c.step("a Job's first request is counted", firstRequestIsCounted)
	c.step("a loop through Services stops at the budget", loopIsStopped)
	c.step("a loop through an HTTPS gateway stops at the budget", gatewayLoopIsStopped)
	c.step("a pod is guarded only while it has the label", labelsApplyLive)
	c.step("a hostNetwork pod is guarded", hostNetworkIsGuarded)
	c.step("a rollout fails no request and keeps the counts", rolloutIsSeamless)
	// Steps that need a slow start of their own are shared out between the set-ups.
	if plainManifest {
		c.step("an Event explains the refusal", eventExplains)
		c.step("doctor looks at the node and at the selected pods", doctorLooksAround)
		c.step("a static pod is guarded", staticPodIsGuarded)
		c.step("ConfigMap edits apply, unless broken", configMapEditsApply)
		c.step("deny holds while the agent is dead", denyHoldsAfterKill)
	} else {
		c.step("a sidecar's forwarding is not charged", sidecarIsNotCharged)
		c.step("a mesh's native sidecar is not charged", meshProxyIsNotCharged)
		c.step("namespaces do not share a trace", namespacesAreApart)
		c.step("helm upgrade adds a policy, with no restart", helmUpgradeAddsAPolicy)
		c.step("an agent can change nothing of a node but its taint", agentOnlyRemovesTaint)
		c.step("known pods stay guarded while the API server is away", guardsWithoutAPIServer)
	}
	c.step("uninstall leaves the node clean", func(c cluster) { uninstallCleans(c, untouched) })
}

var (
	ownApp = map[string]string{"cgroupfs": "tenant", "systemd": "strict"}[setup]
	apps   = []string{"ping", "pong", "free", "host", ownApp}
)

func startWorkloads(c cluster) {
	for _, namespace := range []string{"shop", "other", "guard"} {
		c.expect("namespace "+namespace, c.send(http.MethodPost, "/api/v1/namespaces", `{"metadata":{"name":"`+namespace+`"}}`), "")
	}
	for _, image := range []string{"pause", "function", "egress-guard"} {
		c.run("ctr --namespace k8s.io images import ../../bin/k8s/" + setup + "/" + image + ".tar")
	}
	for _, namespace := range []string{"shop", "other"} {
		c.get("/api/v1/namespaces/"+namespace+"/serviceaccounts/default", new(struct{}))
	}
	c.create("workloads.yaml")
	for _, app := range apps {
		p := c.pod("app=" + app)
		for _, service := range []string{"http://" + pingService + "/ok", "http://" + pongService + "/ok", freeService} {
			c.await(app+" calls "+service, "200", func() string { return p.call(service, untraced) })
		}
	}
	free := c.pod("app=free")
	c.await("the gateway", "200", func() string { return free.call("https://"+gatewayService+"/ok?to="+pingService, untraced) })
}

func policiesApply(c cluster) {
	for _, app := range apps {
		if p := c.pod("app=" + app); app != "free" {
			c.await(app+"'s calls", guarded, func() string { return p.calls(12, freeService, newTrace()) })
		}
	}
}

func loop(trace string) string {
	return visit("http://"+pingService+"/loop?peer="+pongService, trace)
}

func loopIsStopped(c cluster) {
	c.expect("a traced loop", loop(newTrace()), "429 after 10 hops")
	// Each of the two has a global budget of 5.
	c.expect("an untraced loop", loop(untraced), "429 after 10 hops")
	refused := c.pod(agentSelector).metric(`egress_guard_requests_total{decision="refused",function="shop/ping"}`)
	if n, _ := strconv.Atoi(refused); n < 2 {
		c.Errorf("refusals under the Deployment's name: %q", refused)
	}
}

func gatewayLoopIsStopped(c cluster) {
	start := "http://" + pingService + "/loop?peer=" + pongService + "&via=" + gatewayService
	c.expect("a traced loop", visit(start, newTrace()), "429 after 6 hops")
}

func eventExplains(c cluster) {
	ping := c.pod("app=ping")
	c.await("there is an Event", "true", func() string {
		var events struct{ Items []struct{} }
		c.get("/api/v1/events?fieldSelector=reason=EgressRefused,involvedObject.name="+ping.Name, &events)
		return fmt.Sprint(len(events.Items) > 0)
	})
	description := c.run("kubectl --namespace shop describe pod " + ping.Name)
	if !strings.Contains(description, "shop/ping are refused with 429: the local budget of 10 is spent") {
		c.Errorf("kubectl describe pod does not explain:\n%s", description)
	}
}

func doctorLooksAround(c cluster) {
	report := c.run("kubectl exec daemonset/egress-guard --namespace " + agentNamespace + " -- egress-guard doctor")
	c.Log(report)
	for _, want := range []string{"mounted at /sys/fs/bpf", "looked at the node", "that of function shop/"} {
		if !strings.Contains(report, want) {
			c.Errorf("doctor does not say %q", want)
		}
	}
}

func labelsApplyLive(c cluster) {
	free := c.pod("app=free")
	calls := func() string { return free.calls(12, "http://"+pingService+"/ok", newTrace()) }
	c.expect("unselected", calls(), unguarded)
	c.patch("/api/v1/namespaces/shop/pods/free", `{"metadata":{"labels":{"guard":"standard"}}}`)
	c.await("with the label", guarded, calls)
	c.patch("/api/v1/namespaces/shop/pods/free", `{"metadata":{"labels":{"guard":null}}}`)
	c.await("without the label", unguarded, calls)
}

// The Jobs were created with the install.
func firstRequestIsCounted(c cluster) {
	for _, job := range []string{"whole", "partly"} {
		c.await("Job "+job, "Succeeded", func() string {
			found := c.pods("job-name=" + job)
			if len(found) == 0 {
				return "no pod"
			}
			if found[0].Status.Phase == "Failed" {
				c.Fatalf("Job %s failed", job)
			}
			return found[0].Status.Phase
		})
	}
}

func hostNetworkIsGuarded(c cluster) {
	host, free := c.pod("app=host"), c.pod("app=free")
	c.expect("to a pod", host.calls(12, "http://"+free.Status.PodIP+":8080/ok", newTrace()), guarded)
	c.expect("to a Service", host.calls(12, freeService, newTrace()), guarded)
	c.expect("to itself", host.calls(12, "http://localhost:8080/ok", newTrace()), guarded)
	trace := newTrace()
	c.expect("the node's own calls", tally(12, func() string { return visit(freeService, trace) + "ok" }), "12 x ok")
}

func staticPodIsGuarded(c cluster) {
	const file = "/run/k8s/static/pod.yaml"
	c.check(os.WriteFile(file, []byte(`
apiVersion: v1
kind: Pod
metadata: {namespace: shop, name: static, labels: {app: static, guard: standard}}
spec: {containers: [{name: app, image: "localhost/function:devel", args: [serve, ":8080"]}]}`), 0o644))
	static := c.pod("app=static")
	c.await("the pod serves", "", func() string { return visit("http://"+static.Status.PodIP+":8080/ok", untraced) })
	c.expect("calls", static.calls(12, freeService, newTrace()), guarded)
	c.check(os.Remove(file))
	c.await("static pods", "0", func() string { return strconv.Itoa(len(c.pods("app=static"))) })
}

func sidecarIsNotCharged(c cluster) {
	meshed, trace := c.pod("app=tenant"), newTrace()
	c.expect("visits", tally(12, func() string { return visit("http://"+meshed.Status.PodIP+":8081/ok", trace) + "ok" }), "12 x ok")
	c.expect("the app's calls to itself, in that trace", meshed.calls(12, "http://localhost:8080/ok", trace), guarded)
}

func meshProxyIsNotCharged(c cluster) {
	call := "http://" + c.pod("app=tenant").Status.PodIP + ":8082/call?url=" + freeService
	trace := newTrace()
	c.expect("the proxy's calls", tally(12, func() string { return visit(call, trace) }), unguarded)
}

func namespacesAreApart(c cluster) {
	trace := newTrace()
	c.expect("the other namespace", c.pod("app=tenant").calls(12, freeService, trace), guarded)
	c.expect("this one", c.pod("app=ping").calls(12, freeService, trace), guarded)
	c.expect("its neighbour", c.pod("app=pong").call(freeService, trace), "429")
}

func configMapEditsApply(c cluster) {
	agent := c.pod(agentSelector)
	with := func(budget string) map[string]string {
		return map[string]string{"standard.json": `{"pods": {"namespace": "*", "labels": {"guard": "standard"}},
			"rules": [{"matches": ".*", "ttl": "1h", "budget": {"global": 5, ` + budget + `}}]}`}
	}
	freshLoop := func() string { return loop(newTrace()) }
	policyErrors := func() string { return agent.metric("egress_guard_policy_errors") }

	c.setPolicies(with(`"local": 4`), "429 after 4 hops", freshLoop)
	c.setPolicies(with(`"lokal": 7`), "1", policyErrors)
	c.expect("after a broken edit", freshLoop(), "429 after 4 hops")
	c.setPolicies(with(`"local": 10`), "429 after 10 hops", freshLoop)
	c.await("policy errors", "0", policyErrors)

	now := c.pod(agentSelector)
	c.expect("the agent and its restarts", fmt.Sprint(now.Name, now.Status.ContainerStatuses), agent.Name+"[{0}]")
}

func rolloutIsSeamless(c cluster) {
	old, ping := c.pod(agentSelector), c.pod("app=ping")
	halfSpent := newTrace()
	c.expect("before", ping.calls(6, freeService, halfSpent), "6 x 200")

	// Trace after trace is spent, so each call's outcome is known, whichever agent takes it.
	var traffic sync.WaitGroup
	var traces atomic.Int64
	ctx, stop := context.WithCancel(c.Context())
	defer traffic.Wait()
	defer stop()
	for _, p := range []pod{ping, c.pod("app=" + ownApp)} {
		traffic.Go(func() {
			pace := time.Tick(250 * time.Millisecond) // leaves the kubelet some of the processor
			for ctx.Err() == nil {
				trace := newTrace()
				c.expect(p.Name+" during the rollout", tally(12, func() string {
					<-pace
					return p.call(freeService, trace)
				}), guarded)
				traces.Add(1)
			}
		})
	}

	// This is what "kubectl rollout restart" does.
	c.patch("/apis/apps/v1/namespaces/"+agentNamespace+"/daemonsets/egress-guard",
		`{"spec":{"template":{"metadata":{"annotations":{"restarted":"once"}}}}}`)
	c.await("the old agent is still there", "false", func() string { return fmt.Sprint(c.pod(agentSelector).Name == old.Name) })
	stop()
	traffic.Wait()
	c.Logf("%d calls crossed the rollout", 12*traces.Load())
	c.expect("after", ping.calls(6, freeService, halfSpent), "4 x 200, 2 x 429")
	c.expect("the new agent's restarts", fmt.Sprint(c.pod(agentSelector).Status.ContainerStatuses), "[{0}]")
}

func denyHoldsAfterKill(c cluster) {
	strict, ping := c.pod("app=strict"), c.pod("app=ping")
	// A frozen kubelet cannot bring the agent back before its absence has been seen.
	kubelet, agent := c.process("kubelet"), c.process("egress-guard")
	c.check(syscall.Kill(kubelet, syscall.SIGSTOP))
	defer syscall.Kill(kubelet, syscall.SIGCONT)
	c.check(syscall.Kill(agent, syscall.SIGKILL))
	c.await("agents", "[]", func() string { return fmt.Sprint(c.processes("egress-guard")) })

	for range 3 {
		if outcome := strict.call(freeService, newTrace()); !strings.Contains(outcome, "connect: ") {
			c.Errorf("under deny: got %q, want a failed connect", outcome)
		}
	}
	c.expect("under allow", ping.calls(12, freeService, newTrace()), unguarded)

	c.check(syscall.Kill(kubelet, syscall.SIGCONT))
	c.await("under deny, with the agent coming back", guarded, func() string {
		outcomes := strict.calls(12, freeService, newTrace())
		if strings.Contains(outcomes, "11 x 200") || outcomes == unguarded {
			c.Errorf("calls went uncounted: %s", outcomes)
		}
		return outcomes
	})
	c.await("under allow, with the agent back", guarded, func() string { return ping.calls(12, freeService, newTrace()) })
}

func guardsWithoutAPIServer(c cluster) {
	ping, server, agent := c.pod("app=ping"), c.process("kube-apiserver"), c.process("egress-guard")
	calls := func() string { return ping.calls(12, freeService, newTrace()) }
	c.check(syscall.Kill(server, syscall.SIGSTOP))
	defer syscall.Kill(server, syscall.SIGCONT)
	c.expect("by the running agent", calls(), guarded)

	c.check(syscall.Kill(agent, syscall.SIGKILL))
	c.await("the killed agent is there", "false", func() string { return fmt.Sprint(slices.Contains(c.processes("egress-guard"), agent)) })
	c.await("by an agent that has never reached the server", guarded, calls)

	c.check(syscall.Kill(server, syscall.SIGCONT))
	readyz := "http://" + c.pods(agentSelector)[0].Status.PodIP + ":9464/readyz"
	c.await("that agent is unready", "false", func() string { return fmt.Sprint(strings.HasPrefix(visit(readyz, untraced), "503")) })
}

func uninstallCleans(c cluster, untouched string) {
	if c.nodeState() == untouched {
		c.Fatal("the node looks clean while the agent runs")
	}
	uninstall(c)
	c.await("agents", "0", func() string { return strconv.Itoa(len(c.pods(agentSelector))) })
	for _, app := range apps {
		c.expect(app+"'s calls", c.pod("app="+app).calls(12, freeService, newTrace()), unguarded)
	}
	c.await("the node", untouched, c.nodeState)
}
