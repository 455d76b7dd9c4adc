//go:build bench

package bench

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"egress-guard/tests/rig"
)

const (
	reloadedFunctions = 1000
	livePods          = 100
	podInterval       = 20 * time.Millisecond // between one pod's start and the next
	callInterval      = time.Millisecond
	mostAdded         = 10 // the target, in milliseconds
)

// TestControlPlaneCost measures what the agent's other work adds to the slowest
// call of a function that has no part in it. Each call makes a new connection,
// and so asks whose its cgroup is. Nothing is pinned to a CPU, as on a real node.
func TestControlPlaneCost(t *testing.T) {
	b := &bench{t: t, network: rig.NewNetwork(t), began: time.Now(), results: results{}}
	raiseDescriptorLimit(t)
	node := newBusyNode(b)

	const quiet = "nothing"
	works := []struct {
		name string
		once func()
	}{
		{quiet, func() { time.Sleep(100 * time.Millisecond) }},
		{"a reload of 1,000 functions", node.reload},
		{"pod churn", node.replacePod},
		{"top", func() { node.CLI("top") }},
	}
	for round := range *roundsFlag {
		b.round = round + 1
		for i := range works {
			work := works[(round+i)%len(works)]
			b.record("slowest call", work.name, node.slowestCall(work.once).Seconds()*1e3)
		}
	}
	newest := fmt.Sprint("shop/web-", node.pods)
	rig.Eventually(t, "the newest pod is a function", func() bool { return strings.Contains(node.CLI("status"), newest) })

	report := table{{"meanwhile", "slowest call, ms", "added, ms", fmt.Sprintf("under %d ms", mostAdded)}}
	for _, work := range works {
		line := []string{work.name, b.results.cell("slowest call", work.name), "", ""}
		if work.name != quiet {
			added := max(0, b.results.median("slowest call", work.name)-b.results.median("slowest call", quiet))
			line[2], line[3] = number(added), verdict(added < mostAdded)
		}
		report = append(report, line)
	}
	report.print(os.Stdout)
}

// A busyNode has many functions, pods, and a bystander whose calls are timed.
type busyNode struct {
	*guardedNode

	t         *testing.T
	bystander *rig.Function
	url       string
	spareDir  string      // the policies that the next reload puts in force
	podEvents chan string // for the API server's watch
	pods      int         // how many have been started
}

func newBusyNode(b *bench) *busyNode {
	n := &busyNode{guardedNode: &guardedNode{Node: b.node()}, t: b.t, podEvents: make(chan string, 2*livePods)}
	n.url, n.bystander = n.Remote().Serve(80, nil).URL, n.Function("/bystander")
	b.progress("starting %d functions", reloadedFunctions)
	for i := range reloadedFunctions {
		n.Function(fmt.Sprint("/fn/", i))
	}
	n.spareDir = filepath.Join(n.Dir, "spare")
	n.writePolicies(n.PolicyDir, "local: 1, global: 1")
	n.writePolicies(n.spareDir, "local: 2, global: 2")

	n.MakeCgroup("/kubepods")
	n.Serve(6443, http.HandlerFunc(n.serveAPI))
	kubeconfig := filepath.Join(n.Dir, "kubeconfig")
	rig.Check(n.t, os.WriteFile(kubeconfig, []byte(`
current-context: bench
contexts: [{name: bench, context: {cluster: bench}}]
clusters: [{name: bench, cluster: {server: "http://127.0.0.1:6443"}}]`), 0o600))

	n.agent = n.Start("--node-name=node-1", "--kubeconfig="+kubeconfig)
	for range livePods {
		n.replacePod()
	}
	n.bystander.Get(n.url, rig.NewTrace()) // the first call prepares the namespace
	return n
}

// writePolicies gives the budget to every function but the bystander and the pods.
func (n *busyNode) writePolicies(dir, budget string) {
	policies := map[string]string{
		"bystander": rig.Policy("bystander", "/bystander", plenty),
		"pods":      "pods: {namespace: shop}\nrules: [{matches: '.*', ttl: 60, budget: {local: 1, global: 1}}]",
	}
	for i := range reloadedFunctions {
		name := fmt.Sprint("f", i)
		policies[name] = rig.Policy(name, fmt.Sprint("/fn/", i), budget)
	}
	rig.Check(n.t, os.MkdirAll(dir, 0o755))
	for name, text := range policies {
		rig.Check(n.t, os.WriteFile(filepath.Join(dir, name+".yaml"), []byte(text), 0o644))
	}
}

// slowestCall repeats work for one measurement, while the bystander makes calls.
func (n *busyNode) slowestCall(work func()) (slowest time.Duration) {
	n.charged(n.t, "allowed", func() int {
		var (
			calls   int
			err     error
			calling sync.WaitGroup
		)
		ctx, stop := context.WithCancel(n.t.Context())
		defer stop()
		calling.Go(func() { calls, slowest, err = n.callUntil(ctx.Done()) })
		for began := time.Now(); time.Since(began) < time.Duration(*secondsFlag)*time.Second; {
			work()
		}
		stop()
		calling.Wait()
		rig.Check(n.t, err)
		return calls
	})
	return slowest
}

func (n *busyNode) callUntil(stop <-chan struct{}) (calls int, slowest time.Duration, err error) {
	for trace := rig.NewTrace(); ; calls++ {
		select {
		case <-stop:
			return calls, slowest, nil
		case <-time.After(callInterval):
		}
		began := time.Now()
		reply, err := n.bystander.TryGet(n.url, trace)
		if err != nil {
			return 0, 0, err
		}
		if reply.Status != http.StatusOK {
			return 0, 0, fmt.Errorf("the bystander's call got status %d", reply.Status)
		}
		slowest = max(slowest, time.Since(began))
	}
}

// reload changes the policies of all the functions at once, and waits for the agent.
func (n *busyNode) reload() {
	reloads := func() int { return strings.Count(n.agent.Logs(), "policies reloaded") }
	before := reloads()
	rig.Check(n.t, unix.Renameat2(unix.AT_FDCWD, n.spareDir, unix.AT_FDCWD, n.PolicyDir, unix.RENAME_EXCHANGE))
	rig.Eventually(n.t, "the policies are reloaded", func() bool { return reloads() > before })
}

// replacePod starts a pod, and ends the oldest if there are too many.
func (n *busyNode) replacePod() {
	n.pods++
	n.MakeCgroup(fmt.Sprintf("/kubepods/pod%s/%064x", podUID(n.pods), n.pods))
	n.podEvents <- podEvent("ADDED", n.pods)
	if oldest := n.pods - livePods; oldest > 0 {
		rig.Check(n.t, n.MakeCgroup("/kubepods/pod"+podUID(oldest)).Remove())
		n.podEvents <- podEvent("DELETED", oldest)
	}
	time.Sleep(podInterval)
}

func podUID(pod int) string { return fmt.Sprintf("%08x-1111-2222-3333-444455556666", pod) }

func podEvent(kind string, pod int) string {
	return fmt.Sprintf(`{"type":%q,"object":{"apiVersion":"v1","kind":"Pod","spec":{"containers":[{"name":"app"}]},
		"metadata":{"namespace":"shop","name":"web-%d","uid":%q,"resourceVersion":"2"}}}`, kind, pod, podUID(pod))
}

// serveAPI lists no pods, and then reports them to the watch.
func (n *busyNode) serveAPI(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	if r.FormValue("watch") != "true" {
		fmt.Fprint(w, `{"apiVersion":"v1","kind":"PodList","metadata":{"resourceVersion":"1"}}`)
		return
	}
	for http.NewResponseController(w).Flush() == nil {
		select {
		case event := <-n.podEvents:
			fmt.Fprint(w, event)
		case <-r.Context().Done():
			return
		}
	}
}
