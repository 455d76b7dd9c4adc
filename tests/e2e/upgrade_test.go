package e2e

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"egress-guard/tests/rig"
)

func TestUpgradesUnderLoad(t *testing.T) {
	t.Parallel()
	const budget = 12
	upgrades := rig.Scale(10, 3)
	node := rig.NewNode(t)
	api := servePausing(node.Remote())
	node.Policy("a.yaml", rig.Policy("a", "/fn/*", "local: 12, global: 0"))
	agent := node.Start("--drain-timeout", "1h")
	host, container := node.Function("/fn/host"), node.Container("/fn/container")
	spent, trickled := rig.NewTrace(), rig.NewTrace()
	rig.Equal(t, "admitted", host.Admitted(budget+1, api.URL, spent), budget)

	load := rig.StartLoad(t, budget, map[*rig.Function][]string{host: {api.URL, api.URL6}, container: {api.URL, api.URL6}})
	for range upgrades {
		idle, busy := container.Open(api.Addr).Relay(), host.Open(api.Addr).Relay()
		idle.Get("/", trickled)
		response := busy.Begin("/pause", rig.NewTrace())

		next := node.Launch("--drain-timeout", "1h")

		rig.Equal(t, "the end of an idle connection", idle.AwaitEnd(), io.EOF)
		idle.Close()
		rig.Refused(t, container.Get(api.URL, spent))
		api.finish(t, response)
		busy.Close()
		agent.Success()
		agent = next
		agent.AwaitReady()
		load.AwaitProgress()
	}
	load.Stop()

	rig.Equal(t, "left of a trace that every agent charged", host.Admitted(budget, api.URL, trickled), budget-upgrades)
}

func TestTheMetricsAddressAnswersThroughoutAnUpgrade(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	first := node.Start()
	ctx, stop := context.WithCancel(t.Context())
	var probe sync.WaitGroup
	var probes atomic.Int32
	defer probe.Wait()
	defer stop()
	probe.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(rig.Scale(2*time.Millisecond, 200*time.Millisecond)) {
			if reply, err := first.Fetch("/healthz"); err != nil || reply.Status != http.StatusOK {
				t.Errorf("/healthz: got %d, %v", reply.Status, err)
				return
			}
			probes.Add(1)
		}
	})

	first.Upgrade()

	during := probes.Load()
	rig.Eventually(t, "the successor answers", func() bool { return probes.Load() > during+1 || t.Failed() })
}

func TestASuccessorInheritsTheLastGoodPolicy(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("bad.yaml", rig.Policy("bad", "/fn/bad", twoEach))
	agent := node.Start("--keep-going")
	node.Policy("bad.yaml", policyWithBadRegex)
	agent.AwaitMetric(1, "egress_guard_policy_errors")

	agent = agent.Upgrade()

	wantGuarded(t, node.Function("/fn/bad"), api.URL)
	rig.Equal(t, "policy errors", agent.Metric("egress_guard_policy_errors"), 1)
}

func TestASuccessorThatFailsHarmsNothing(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	node.Listen(9000)
	agent := node.Start()
	a := node.Container("/fn/a")
	session, spent := a.Open(api.Addr), rig.NewTrace()
	awaitLimit(t, session, spent, 2)
	load := rig.StartLoad(t, 2, map[*rig.Function][]string{a: {api.URL}})

	for want, flags := range map[string][]string{
		"nowhere":        {"--policy-dir", node.Dir + "/nowhere"},
		"127.0.0.1:9000": {"--metrics-addr", "127.0.0.1:9000"},
		"cgroup":         {"--cgroup-root", node.Dir},
		"mark":           {"--mark", "0x40"},
	} {
		wantFailure(t, node.Launch(flags...).Wait(), want)
		load.AwaitProgress()
		rig.Refused(t, session.Get("/", spent))
	}
	session.Close()

	agent.Upgrade()
	load.AwaitProgress()
	load.Stop()
	rig.Refused(t, a.Get(api.URL, spent))
}

// draining is an agent that has been told to leave, and waits for one response.
type draining struct {
	agent    *rig.Agent
	busy     *rig.Session
	response *http.Response
}

// beginDrain starts a response that agent relays, calls leave, and returns once the
// agent has begun to end connections.
func beginDrain(agent *rig.Agent, f *rig.Function, api pausingServer, leave func()) draining {
	idle, busy := f.Open(api.Addr).Relay(), f.Open(api.Addr).Relay()
	d := draining{agent, busy, busy.Begin("/pause", rig.NewTrace())}
	leave()
	idle.AwaitEnd()
	idle.Close()
	return d
}

func (d draining) finish(t *testing.T, api pausingServer) {
	t.Helper()
	api.finish(t, d.response)
	d.busy.Close()
	d.agent.Success()
}

func TestASuccessorsLongerDrainTimeoutCounts(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := servePausing(node.Remote())
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	first := node.Start("--drain-timeout", "100ms")

	// An idle connection is closed after a quiet that is far longer than 100 ms.
	d := beginDrain(first, node.Container("/fn/a"), api, func() { node.Launch("--drain-timeout", "1h") })

	d.finish(t, api)
}

func TestAgentsThatOverlapInAnyOrderLeaveTheLastInCharge(t *testing.T) {
	t.Parallel()
	type world struct {
		*rig.Node
		a      *rig.Function
		api    pausingServer
		first  *rig.Agent
		launch func()
	}
	for name, overlap := range map[string]func(*testing.T, world){
		"SIGTERM follows the takeover": func(t *testing.T, w world) {
			d := beginDrain(w.first, w.a, w.api, w.launch)
			w.first.Signal(syscall.SIGTERM)
			d.finish(t, w.api)
		},
		"the takeover follows SIGTERM": func(t *testing.T, w world) {
			d := beginDrain(w.first, w.a, w.api, func() { w.first.Signal(syscall.SIGTERM) })
			w.Start()
			d.finish(t, w.api)
		},
		"the predecessor is killed": func(_ *testing.T, w world) {
			beginDrain(w.first, w.a, w.api, w.launch)
			w.first.Kill()
		},
		"a third arrives while the first drains": func(t *testing.T, w world) {
			var second *rig.Agent
			d := beginDrain(w.first, w.a, w.api, func() { second = w.Launch() })
			w.Launch().AwaitOutput("takeover=true")
			d.finish(t, w.api)
			second.Success()
		},
		"two successors race": func(t *testing.T, w world) {
			second, third := w.Launch(), w.Launch()
			w.first.Success()
			rig.Eventually(t, "one successor is left", func() bool { return second.Running() != third.Running() })
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := world{Node: rig.NewNode(t)}
			w.api, w.a, w.launch = servePausing(w.Remote()), w.Container("/fn/a"), func() { w.Launch() }
			w.Policy("a.yaml", rig.Policy("a", "/fn/*", twoEach))
			w.first = w.Start("--drain-timeout", "1h")
			spent := rig.NewTrace()
			rig.Equal(t, "admitted", w.a.Admitted(3, w.api.URL, spent), 2)

			overlap(t, w)

			rig.Refused(t, w.a.Get(w.api.URL, spent))
			wantGuarded(t, w.a, w.api.URL6)
			wantGuarded(t, w.Container("/fn/new"), w.api.URL)
		})
	}
}

func TestContainersBornDuringAnUpgradeAreCounted(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("all.yaml", rig.Policy("", "/*/*", twoEach))
	agent := node.Start()

	// As in Kubernetes, the successor has a cgroup of its own. Here the policy
	// even selects it, which must not get its connections guarded.
	next := node.Function("/system/successor").Spawn(node.Command("run"))
	for i, after := 0, 0; after < 3; i++ {
		c := node.Container(fmt.Sprint("/fn/", i))
		rig.Equal(t, "admitted", c.Admitted(3, api.URL, rig.Untraced), 2)
		c.Remove()
		if !agent.Running() || !next.Running() || i > 2000 {
			after++
		}
	}
	agent.Success()
}
