//go:build outside

package outside

import (
	"fmt"
	"net/http"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"egress-guard/tests/rig"
	"egress-guard/userspace/limiter"
	lt "egress-guard/userspace/limiter/limitertest"
	"egress-guard/userspace/limiter/store"
)

func TestStoreWorksOnServersThatForbidCommands(t *testing.T) {
	t.Parallel()
	const password = "requirepass hunter2"
	for name, settings := range map[string][]string{
		"no CLIENT":          {password, `rename-command CLIENT ""`},
		"no CLIENT or HELLO": {password, `rename-command CLIENT ""`, `rename-command HELLO ""`},
		"no administration":  {password, `rename-command CLUSTER ""`, `rename-command SCRIPT ""`, `rename-command INFO ""`, `rename-command CONFIG ""`},
		"only the scripts":   {"user default on >hunter2 ~egress-guard:* +evalsha +eval +time +hget +hmget +hset +pexpire +del"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := startRedis(t, rig.NewNetwork(t).Remote(), 6379, settings...)
			nodes := openStores(t, r.host, store.Options{URL: r.url(), Password: "hunter2"})
			rig.Await(t, "nodes that use the store", nodes.up, 3)
			rig.Equal(t, "sharing", nodes.sharing(), true)
			rig.Check(t, nodes.stores[0].WriteOrders([]byte("[]"), time.Hour))
			book, err := nodes.stores[1].ReadOrders()
			rig.Check(t, err)
			rig.Equal(t, "the orders", string(book), "[]")
		})
	}
}

func TestStoreChargesInTwoStepsAfterCrossSlot(t *testing.T) {
	t.Parallel()
	r := startShardedRedis(t, rig.NewNetwork(t).Remote())
	nodes := openStores(t, r.host, store.Options{URL: r.url()})
	rig.Await(t, "nodes that use the store", nodes.up, 3)
	rig.Equal(t, "mode", nodes.stores[0].Status().Mode, "standalone")
	rig.Equal(t, "admitted", lt.Admitted(nodes, 30, lt.Charge(lt.NewTrace, lt.Total(4))), 4)
	wantText(t, r.text("INFO", "errorstats"), "errorstat_CROSSSLOT:count=3\r")
}

func TestADeadMasterAffectsOnlyItsOwnSlots(t *testing.T) {
	t.Parallel()
	masters := startRedisCluster(t, rig.NewNetwork(t).Remote())
	nodes := openStores(t, masters[0].host, store.Options{URL: masters[0].url()})
	// charge returns a new one, whose trace and function are each on the second master or not.
	charge := func(deadTrace, deadFunction bool, options ...lt.Option) limiter.Charge {
		isDead := func(tag string) bool {
			reply := masters[0].do("CLUSTER", "KEYSLOT", tag)
			slot, _ := reply.AsInt64()
			return slot >= 5461 && slot <= 10922
		}
		c := lt.With(lt.Charge(options...), lt.NewTrace)
		for isDead(c.Trace.String()) != deadTrace {
			lt.NewTrace(&c)
		}
		for isDead(c.Function) != deadFunction {
			lt.NewFunction(&c)
		}
		return c
	}

	masters[1].Kill()
	rig.Equal(t, "admitted as the fault is found", lt.Admitted(nodes, 30, charge(true, false, lt.Local(4))), 12)
	rig.Equal(t, "nodes that report no fault", nodes.up(), 0)
	status := nodes.stores[0].Status()
	wantText(t, status.Error, "only for the slots of "+masters[1].addr())

	// The two live masters must not pass for the whole: wait for some attempts.
	connections := masters[0].info("total_connections_received")
	rig.Eventually(t, "attempts to reconnect", func() bool {
		connections++ // this one
		return masters[0].info("total_connections_received") >= connections+6
	})
	rig.Equal(t, "the last change of state", nodes.stores[0].Status().Since, status.Since)

	rig.Equal(t, "a live trace", lt.Admitted(nodes, 30, charge(false, false, lt.Local(4))), 4)
	rig.Equal(t, "a live trace of a dead function", lt.Admitted(nodes, 30, charge(false, true, lt.Local(4))), 4)
	rig.Equal(t, "a dead total", lt.Admitted(nodes, 30, charge(false, true, lt.Total(4))), 12)
	loop := charge(true, false, lt.Local(2), lt.Total(10))
	rig.Equal(t, "a dead trace", lt.Admitted(nodes, 30, loop), 6)
	rig.Equal(t, "what it has left of a live total", lt.Admitted(nodes, 30, lt.With(loop, lt.Untraced)), 4)

	masters[1].start()
	rig.Await(t, "nodes that report no fault", nodes.up, 3)
	rig.Equal(t, "a trace on the master that is back", lt.Admitted(nodes, 30, charge(true, true, lt.Local(4))), 4)
}

// The answers are on their way when the agent is frozen for longer than the timeout.
func TestAFrozenAgentDoesNotBlameTheStore(t *testing.T) {
	t.Parallel()
	const calls, timeout = 20, 4 * time.Second
	network := rig.NewNetwork(t)
	r, api, node := startRedis(t, network.Remote(), 6379), network.Remote().Serve(80, nil), network.Node()
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", "local: 100, global: 100"))
	function, agent := node.Function("/fn/a"), node.Start("--store", r.url(), "--store-timeout", timeout.String())
	agent.AwaitMetric(1, "egress_guard_store_up")

	r.Signal(syscall.SIGSTOP)
	var waiting sync.WaitGroup
	for range calls {
		waiting.Go(func() {
			if reply, err := function.TryGet(api.URL, rig.NewTrace()); err != nil || reply.Status != http.StatusOK {
				t.Errorf("a call that waited: %+v, %v", reply, err)
			}
		})
	}
	rig.Await(t, "open connections", agent.OpenConnections, calls)
	agent.Signal(syscall.SIGSTOP)
	r.Signal(syscall.SIGCONT)
	time.Sleep(timeout) // this is the fault
	agent.Signal(syscall.SIGCONT)
	waiting.Wait()

	rig.Eventually(t, "the store decides a call", func() bool { return agent.Metric("egress_guard_store_charges_total", "source=store") > 0 })
	rig.Equal(t, "errors", agent.Metric("egress_guard_store_errors_total"), 0)
	rig.Equal(t, "the store was taken for away", strings.Contains(agent.Logs(), "store is away"), false)
}

// Each turn of the scheduler takes longer than the timeout here. The test is not
// parallel, because it starves the whole process.
func TestAStarvedAgentDoesNotBlameTheStore(t *testing.T) {
	r := startRedis(t, rig.NewNetwork(t).Remote(), 6379)
	c := lt.Charge(lt.NewTrace, lt.Local(1))
	rig.Equal(t, "admitted by another node", lt.Admitted(openStore(t, r.host, store.Options{URL: r.url()}), 1, c), 1)
	s := openStore(t, r.host, store.Options{URL: r.url(), Timeout: store.DefaultTimeout})
	rig.Eventually(t, "the store is up", func() bool { return s.Status().Up })

	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	var fed atomic.Bool
	defer fed.Store(true)
	for range 20 {
		go func() {
			for end := time.Now().Add(rig.Patience); !fed.Load() && time.Now().Before(end); {
				continue
			}
		}()
	}
	rig.Equal(t, "admitted by the starved node", lt.Admitted(s, 1, c), 0)
}

func TestOrdersReachAnotherNodeOnEachKindOfServer(t *testing.T) {
	test := func(t *testing.T, network *rig.Network, url string) {
		f := startFleet(t, network, "--store", url, "--store-timeout", patientTimeout.String())
		f.awaitStore(1)
		loop, far := rig.NewTrace(), f.functions[2]
		rig.Equal(t, "calls of a trace", far.Admitted(fleetLocal+1, f.api.URL, loop), fleetLocal)

		f.nodes[0].CLI("block", "a")
		f.agents[2].AwaitOutput("function blocked")
		rig.Equal(t, "budget", rig.Refused(t, far.Get(f.api.URL, rig.NewTrace())).Budget, "blocked")
		f.nodes[0].CLI("reset", string(loop))
		f.nodes[0].CLI("unblock", "a")
		f.agents[2].AwaitOutput("function unblocked")
		rig.Equal(t, "calls after the reset", far.Admitted(fleetLocal+1, f.api.URL, loop), fleetLocal)
	}
	t.Parallel()
	t.Run("cluster", func(t *testing.T) {
		t.Parallel()
		network := rig.NewNetwork(t)
		test(t, network, startRedisCluster(t, network.Remote())[0].url())
	})
	t.Run("sentinel", func(t *testing.T) {
		t.Parallel()
		network := rig.NewNetwork(t)
		host := startRedis(t, network.Remote(), 6379).host
		sentinel := startRedis(t, host, 26379, fmt.Sprintf("sentinel monitor main %s 6379 1", host.IP))
		test(t, network, sentinel.url()+"?master_set=main")
	})
}
