//go:build outside

package outside

import (
	"encoding/json"
	"net/http"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"egress-guard/tests/rig"
	"egress-guard/userspace/limiter/store"
)

const (
	fleetLocal  = 20
	fleetGlobal = 30
)

// A fleet is three nodes, each with an agent and an instance of one function.
type fleet struct {
	t         *testing.T
	nodes     []*rig.Node
	agents    []*rig.Agent
	functions []*rig.Function
	api       *rig.Server
}

func startFleet(t *testing.T, network *rig.Network, flags ...string) *fleet {
	f := &fleet{t: t, api: network.Remote().Serve(80, nil)}
	for range 3 {
		node := network.Node()
		node.Policy("a.yaml", rig.Policy("a", "/fn/a", "local: 20, global: 30, total: 1000000"))
		f.nodes = append(f.nodes, node)
		f.agents = append(f.agents, node.Start(flags...))
		f.functions = append(f.functions, node.Function("/fn/a"))
	}
	return f
}

// race has every node make 40 requests of a trace, four at a time, and returns
// how many each admitted, and all of them.
func (f *fleet) race(trace rig.Trace) (each [3]int, all int) {
	var admitted [3]atomic.Int64
	var group sync.WaitGroup
	for i, function := range f.functions {
		for range 4 {
			client := function.Client()
			group.Go(func() {
				defer client.CloseIdleConnections()
				for range 10 {
					switch reply, err := rig.Fetch(client, f.api.URL, trace); {
					case err == nil && reply.Status == http.StatusOK:
						admitted[i].Add(1)
					case err != nil || reply.Status != http.StatusTooManyRequests:
						f.t.Errorf("node %d: %+v, %v", i, reply, err)
					}
				}
			})
		}
	}
	group.Wait()
	for i := range each {
		each[i] = int(admitted[i].Load())
		all += each[i]
	}
	return each, all
}

func (f *fleet) awaitStore(up int) {
	f.t.Helper()
	for _, agent := range f.agents {
		agent.AwaitMetric(up, "egress_guard_store_up")
	}
}

func (f *fleet) awaitSharing() {
	f.t.Helper()
	f.awaitStore(1)
	rig.Eventually(f.t, "the nodes share one budget", func() bool {
		_, all := f.race(rig.NewTrace())
		return all == fleetLocal
	})
}

func (f *fleet) storeStatus(node int) store.Status {
	var status struct{ Store store.Status }
	rig.Check(f.t, json.Unmarshal([]byte(f.nodes[node].CLI("status", "--json")), &status))
	return status.Store
}

func TestStoreGivesThreeNodesOneBudget(t *testing.T) {
	onEachTopology(t, func(t *testing.T, network *rig.Network, servers []*redis) {
		f := startFleet(t, network, "--store", servers[0].url(), "--store-timeout", patientTimeout.String())
		for range 5 { // on a Cluster, these fall to different masters
			_, all := f.race(rig.NewTrace())
			rig.Equal(t, "admitted of one trace", all, fleetLocal)
		}
		_, all := f.race(rig.Untraced)
		rig.Equal(t, "admitted untraced", all, fleetGlobal)
		rig.Equal(t, "requests that reached the server", f.api.Requests(), 5*fleetLocal+fleetGlobal)

		f.agents[0] = f.agents[0].Upgrade()
		_, all = f.race(rig.Untraced)
		rig.Equal(t, "admitted untraced after an upgrade", all, 0)

		// A real loop: each node's function calls the next node's.
		var hops atomic.Int64
		trace := rig.NewTrace()
		next := func(i int) string { return "http://" + f.nodes[(i+1)%3].Addr(8080) }
		for i, function := range f.functions {
			client := function.Client()
			function.Serve(8080, http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
				if hops.Add(1) < 5*fleetLocal {
					_, _ = rig.Fetch(client, next(i), trace)
				}
			}))
		}
		f.functions[0].Get(next(0), trace)
		rig.Equal(t, "hops of a loop around the nodes", hops.Load(), fleetLocal)
	})
}

func TestStoreFailuresFailNoRequest(t *testing.T) {
	t.Parallel()
	type step = func(*redis)
	for name, fault := range map[string]struct{ inject, fix step }{
		"killed": {func(r *redis) { r.Kill() }, (*redis).start},
		"frozen": {func(r *redis) { r.Signal(syscall.SIGSTOP) }, func(r *redis) { r.Signal(syscall.SIGCONT) }},
		"out of memory": {
			func(r *redis) { r.do("CONFIG", "SET", "maxmemory", "1") },
			func(r *redis) { r.do("CONFIG", "SET", "maxmemory", "0") },
		},
		"restarted empty": {func(r *redis) { r.Kill(); r.start() }, nil},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			network := rig.NewNetwork(t)
			r := startRedis(t, network.Remote(), 6379)
			f := startFleet(t, network, "--store", r.url())
			f.awaitSharing()

			// Honest load, which must never be refused or fail.
			var load sync.WaitGroup
			var stop atomic.Bool
			defer load.Wait()
			defer stop.Store(true)
			for _, function := range f.functions {
				client := function.Client()
				load.Go(func() {
					for n := 0; n < 20_000 && !stop.Load(); n++ {
						if reply, err := rig.Fetch(client, f.api.URL, rig.NewTrace()); err != nil || reply.Status != http.StatusOK {
							t.Errorf("honest request: %+v, %v", reply, err)
							return
						}
						time.Sleep(5 * time.Millisecond) // leave CPU for the other tests
					}
				})
			}

			// Each node spends a little of one trace, and is never refused, so
			// only its table knows that when the server no longer does.
			loop, spent := rig.NewTrace(), [3]int{}
			for i, function := range f.functions {
				spent[i] = function.Admitted(5, f.api.URL, loop)
			}
			spend := func() {
				each, _ := f.race(loop)
				for i := range spent {
					spent[i] += each[i]
				}
			}

			fault.inject(r)
			if fault.fix != nil {
				spend()
				f.awaitStore(0)
				rig.Equal(t, "admitted by each node alone", spent, [3]int{fleetLocal, fleetLocal, fleetLocal})
				if status := f.storeStatus(0); status.Up || status.Error == "" {
					t.Errorf("status = %+v", status)
				}
				fault.fix(r)
			}
			f.awaitSharing()
			spend()
			for i, n := range spent {
				if n > fleetLocal {
					t.Errorf("node %d admitted %d in one window", i, n)
				}
			}
			for _, agent := range f.agents {
				if logs := agent.Logs(); strings.Count(logs, "store is away") > strings.Count(logs, "store is up") {
					t.Errorf("an outage was logged more than once:\n%s", logs)
				}
			}
		})
	}
}

func TestASlowStoreStallsOnlyTheRequestsThatNeedIt(t *testing.T) {
	t.Parallel()
	const waiting = 200
	network := rig.NewNetwork(t)
	r := startRedis(t, network.Remote(), 6379)
	node, remote := network.Node(), network.Remote()
	billing, other := remote.Serve(80, nil), remote.Serve(81, tellUploadSize)
	node.Policy("all.yaml", "cgroup: /fn/*\nrules: [{matches: /billing, ttl: 3600, budget: {local: 150, global: 0}}]")
	a, neighbour := node.Function("/fn/a"), node.Function("/fn/neighbour")
	agent := node.Start("--store", r.url(), "--store-timeout", "1h")
	agent.AwaitMetric(1, "egress_guard_store_up")

	r.Signal(syscall.SIGSTOP)
	var calls sync.WaitGroup
	var admitted atomic.Int64
	defer calls.Wait()
	defer r.Signal(syscall.SIGCONT)
	trace := rig.NewTrace()
	for range waiting {
		calls.Go(func() {
			switch reply, err := a.TryGet(billing.URL+"/billing", trace); {
			case err == nil && reply.Status == http.StatusOK:
				admitted.Add(1)
			case err != nil || reply.Status != http.StatusTooManyRequests:
				t.Errorf("a call that waited: %+v, %v", reply, err)
			}
		})
	}
	rig.Await(t, "open connections", agent.OpenConnections, waiting)
	rig.Eventually(t, "TCP sends the held requests again", func() bool { return node.TCPCounter("TCPTimeouts") >= waiting })

	// No rule matches these, so they need only the agent.
	for _, f := range []*rig.Function{neighbour, a} {
		rig.Equal(t, "admitted meanwhile", f.Admitted(20, other.URL, rig.NewTrace()), 20)
	}
	rig.Equal(t, "requests that passed undecided", billing.Requests(), 0)

	r.Signal(syscall.SIGCONT)
	calls.Wait()
	rig.Equal(t, "admitted", admitted.Load(), 150)
	rig.Equal(t, "requests upstream", billing.Requests(), 150)
	rig.Equal(t, "allowed", agent.Requests("/fn/a", "allowed"), 150)
	rig.Equal(t, "refused", agent.Requests("/fn/a", "refused"), waiting-150)
}

func TestStoreMayComeAfterTheAgent(t *testing.T) {
	t.Parallel()
	network := rig.NewNetwork(t)
	r := startRedis(t, network.Remote(), 6379, "requirepass hunter2")
	r.Signal(syscall.SIGSTOP) // it accepts connections, and never replies

	node, api := network.Node(), network.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", "local: 3, global: 3"))
	cmd := node.Command("run", "--store", r.url())
	cmd.Env = append(cmd.Env, "EGRESS_GUARD_STORE_PASSWORD=hunter2")
	agent := node.LaunchCommand(cmd)
	agent.AwaitReady()
	rig.Equal(t, "admitted alone", node.Function("/fn/a").Admitted(9, api.URL, rig.NewTrace()), 3)
	rig.Equal(t, "store_up", agent.Metric("egress_guard_store_up"), 0)
	shown := node.CLI("status")
	if !strings.Contains(shown, r.url()) {
		t.Errorf("status does not speak of the store:\n%s", shown)
	}

	r.Signal(syscall.SIGCONT)
	agent.AwaitMetric(1, "egress_guard_store_up")
	scrape, err := agent.Fetch("/metrics")
	rig.Check(t, err)
	lint := exec.Command("promtool", "check", "metrics")
	lint.Stdin = strings.NewReader(scrape.Body)
	node.Spawn(lint).Success()
	rig.Equal(t, "lines about the outage", strings.Count(agent.Logs(), "store is away"), 1)
	if shown += node.CLI("status", "--json") + agent.Logs(); strings.Contains(shown, "hunter2") {
		t.Errorf("the password shows:\n%s", shown)
	}
}
