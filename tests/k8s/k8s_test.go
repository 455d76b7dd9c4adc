//go:build k8s

// Package k8s tests the image and the chart on a real kubelet. It is one story,
// from before the install to after the uninstall; make test-k8s runs it.
package k8s

import (
	"context"
	"encoding/json"
	"fmt"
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
	pingService = "10.96.0.11"
	pongService = "10.96.0.12"
	freeService = "http://10.96.0.13/ok"
)

const (
	helmUpgrade = "helm upgrade --install egress-guard ../../deploy/helm --namespace kube-system " +
		"--disable-openapi-validation --set image.tag=test"

	// What 12 calls of one trace come to.
	guarded   = "10 x 200, 2 x 429"
	unguarded = "12 x 200"
)

func TestCluster(t *testing.T) {
	c := connect(t)
	var untouched string
	installed := c.step("the workloads start", startWorkloads) &&
		c.step("with no policy nothing is guarded", func(c cluster) {
			untouched = c.nodeState()
			installWithoutPolicies(c)
		}) &&
		c.step("policies come from values", addPolicies)
	if !installed {
		return
	}
	c.step("a loop through Services stops at the budget", loopIsStopped)
	c.step("an Event explains the refusal", eventExplains)
	c.step("a pod is guarded only while it has the label", labelsApplyLive)
	c.step("a Job's first request is counted", firstRequestIsCounted)
	c.step("a hostNetwork pod is guarded", hostNetworkIsGuarded)
	c.step("a static pod is guarded", staticPodIsGuarded)
	c.step("a sidecar's forwarding is not charged", sidecarIsNotCharged)
	c.step("namespaces do not share a trace", namespacesAreApart)
	c.step("ConfigMap edits apply, unless broken", configMapEditsApply)
	c.step("a rollout fails no request and keeps the counts", rolloutIsSeamless)
	c.step("deny holds while the agent is dead", denyHoldsAfterKill)
	c.step("known pods stay guarded while the API server is away", guardsWithoutAPIServer)
	c.step("uninstall leaves the node clean", func(c cluster) { uninstallCleans(c, untouched) })
}

var apps = []string{"ping", "pong", "free", "host", "meshed", "strict", "tenant"}

func startWorkloads(c cluster) {
	for _, image := range []string{"pause", "function", "agent"} {
		c.run("ctr --namespace k8s.io images import ../../bin/k8s/" + image + ".tar")
	}
	for _, namespace := range []string{"shop", "other"} {
		c.run("kubectl create namespace " + namespace)
		c.run("kubectl wait --for create --timeout 5m serviceaccount/default --namespace " + namespace)
	}
	c.run("kubectl create --validate=false --filename workloads.yaml")
	for _, app := range apps {
		p := c.pod("app=" + app)
		for _, service := range []string{"http://" + pingService + "/ok", "http://" + pongService + "/ok", freeService} {
			c.await(app+" calls "+service, "200", func() string { return p.call(service, untraced) })
		}
	}
}

func installWithoutPolicies(c cluster) {
	c.run(helmUpgrade)
	c.pod(agentSelector)
	c.expect("calls", c.pod("app=ping").calls(12, freeService, newTrace()), unguarded)
}

func addPolicies(c cluster) {
	c.run(helmUpgrade + " --values policies.yaml")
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

func labelsApplyLive(c cluster) {
	free := c.pod("app=free")
	calls := func() string { return free.calls(12, "http://"+pingService+"/ok", newTrace()) }
	c.expect("unselected", calls(), unguarded)
	c.run("kubectl --namespace shop label pod free guard=standard")
	c.await("with the label", guarded, calls)
	c.run("kubectl --namespace shop label pod free guard-")
	c.await("without the label", unguarded, calls)
}

func firstRequestIsCounted(c cluster) {
	c.run("kubectl create --validate=false --filename jobs.yaml")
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
spec: {containers: [{name: app, image: "localhost/function:test", args: [serve, ":8080"]}]}`), 0o644))
	static := c.pod("app=static")
	c.await("the pod serves", "", func() string { return visit("http://"+static.Status.PodIP+":8080/ok", untraced) })
	c.expect("calls", static.calls(12, freeService, newTrace()), guarded)
	c.check(os.Remove(file))
	c.await("static pods", "0", func() string { return strconv.Itoa(len(c.pods("app=static"))) })
}

func sidecarIsNotCharged(c cluster) {
	meshed, trace := c.pod("app=meshed"), newTrace()
	c.expect("visits", tally(12, func() string { return visit("http://"+meshed.Status.PodIP+":8081/ok", trace) + "ok" }), "12 x ok")
	c.expect("the app's calls to itself, in that trace", meshed.calls(12, "http://localhost:8080/ok", trace), guarded)
}

func namespacesAreApart(c cluster) {
	trace := newTrace()
	c.expect("the other namespace", c.pod("app=tenant").calls(12, freeService, trace), guarded)
	c.expect("this one", c.pod("app=ping").calls(12, freeService, trace), guarded)
	c.expect("its neighbour", c.pod("app=pong").call(freeService, trace), "429")
}

func configMapEditsApply(c cluster) {
	agent := c.pod(agentSelector)
	edit := func(budget string) {
		patch, err := json.Marshal(map[string]any{"data": map[string]string{"standard.yaml": `
pods: {namespace: "*", labels: {guard: standard}}
rules: [{matches: ".*", ttl: 1h, budget: {global: 5, ` + budget + `}}]`}})
		c.check(err)
		c.run("kubectl --namespace kube-system patch configmap egress-guard --patch", string(patch))
	}
	freshLoop := func() string { return loop(newTrace()) }
	policyErrors := func() string { return agent.metric("egress_guard_policy_errors") }

	edit("local: 4")
	c.await("after an edit", "429 after 4 hops", freshLoop)
	edit("lokal: 7")
	c.await("policy errors", "1", policyErrors)
	c.expect("after a broken edit", freshLoop(), "429 after 4 hops")
	edit("local: 10")
	c.await("after the mend", "429 after 10 hops", freshLoop)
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
	for _, p := range []pod{ping, c.pod("app=strict")} {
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

	c.run("kubectl --namespace kube-system rollout restart daemonset/egress-guard")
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
	c.run("helm uninstall egress-guard --namespace kube-system")
	c.await("agents", "0", func() string { return strconv.Itoa(len(c.pods(agentSelector))) })
	for _, app := range apps {
		c.expect(app+"'s calls", c.pod("app="+app).calls(12, freeService, newTrace()), unguarded)
	}
	c.await("the node", untouched, c.nodeState)
}
