//go:build soak

package soak

import (
	"flag"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"net"
	"net/http"
	"os/exec"
	"slices"
	"testing"
	"time"

	"egress-guard/tests/rig"
)

var seed = flag.Uint64("seed", 0, "chooses the faults; 0 takes a new one")

// A world is a node with a store, under traffic.
type world struct {
	*traffic
	random  *rand.Rand
	node    *rig.Node
	agent   *rig.Agent
	flags   []string
	startup time.Duration // how long the first agent took
	api     *rig.Server
	caller  *rig.Function

	disk rig.SmallDisk
	full bool

	storeHost *rig.Host
	store     *rig.Process
	fixStore  func() // nil while it works
}

// The faults of the store and the disk last until they are drawn again, so that they
// meet the others. Counts must be exact through all that is not inside an outage.
var faults = map[string]func(*world){
	"kill": func(w *world) {
		w.outage(func() {
			w.agent.Kill()
			w.wantCallsToPass()
			w.agent = w.node.Start(w.flags...)
		})
	},
	"freeze": func(w *world) {
		w.outage(func() {
			stalls := w.agent.Metric("egress_guard_stalls_total")
			w.agent.Suspend()
			w.wantCallsToPass()
			w.agent.Resume()
			w.agent.AwaitMetric(stalls+1, "egress_guard_stalls_total")
		})
	},
	"freeze for about the stall timeout": func(w *world) {
		w.outage(func() {
			w.agent.Suspend()
			time.Sleep(1500*time.Millisecond + w.upTo(time.Second))
			w.agent.Resume()
			w.agent.AwaitReady()
		})
	},
	"freeze for a moment": func(w *world) {
		w.agent.Suspend()
		time.Sleep(w.upTo(500 * time.Millisecond))
		w.agent.Resume()
	},
	"upgrade": func(w *world) { w.agent = w.agent.Upgrade() },
	"kill the old agent in an upgrade": func(w *world) {
		w.outage(func() {
			next := w.node.Launch(w.flags...)
			time.Sleep(w.upTo(w.startup * 3 / 2))
			w.agent.Kill()
			next.AwaitOutput("msg=guarding")
			w.agent = next
		})
	},
	"kill the successor in an upgrade": func(w *world) {
		w.outage(func() {
			doomed := w.node.Launch(w.flags...)
			time.Sleep(w.upTo(w.startup * 3 / 2))
			doomed.Kill()
			next := w.node.Launch(w.flags...)
			next.AwaitOutput("msg=guarding")
			w.agent.Success()
			w.agent = next
		})
	},
	"break or fix the store": func(w *world) {
		switch kill := w.random.IntN(2) == 0; {
		case w.fixStore != nil:
			w.fixStore()
			w.fixStore = nil
			w.agent.AwaitMetric(1, "egress_guard_store_up")
		case kill:
			w.store.Kill()
			w.fixStore = w.startStore
		default:
			w.store.Suspend()
			w.fixStore = w.store.Resume
		}
	},
	"fill or free the state directory": func(w *world) {
		if w.full = !w.full; w.full {
			w.disk.Fill()
		} else {
			w.disk.Free()
		}
	},
}

func (w *world) upTo(d time.Duration) time.Duration { return time.Duration(w.random.Int64N(int64(d))) }

func (w *world) outage(fault func()) {
	w.outages.Add(1)
	fault()
	w.outages.Add(1)
}

// wantCallsToPass checks that nothing waits for an agent that is down.
func (w *world) wantCallsToPass() {
	rig.Equal(w.t, "admitted with the agent down", w.caller.Admitted(budget+1, w.api.URL, rig.NewTrace()), budget+1)
	w.awaitProgress()
}

func (w *world) startStore() {
	w.store = w.storeHost.Spawn(exec.Command("redis-server", "--save", "", "--protected-mode", "no", "--dir", w.node.Dir))
	w.store.AwaitOutput("Ready to accept connections")
}

func newWorld(t *testing.T, seed uint64) *world {
	node := rig.NewNode(t)
	remote := node.Remote()
	w := &world{random: rand.New(rand.NewPCG(seed, 0)), node: node, disk: node.SmallDisk(), storeHost: node.Remote()}
	w.api = remote.Serve(80, http.HandlerFunc(serveEcho))
	echo := remote.ServeTCP(7, func(conn *net.TCPConn) { _, _ = io.Copy(conn, struct{ io.Reader }{conn}) })
	node.Policy("all.yaml", fmt.Sprintf("cgroup: /fn/*\nrules: [{matches: .*, ttl: 120, budget: {local: %d, global: 0}}]", budget))
	host, container := node.Function("/fn/host"), node.Container("/fn/container")
	w.startStore()
	w.caller, w.flags = container, []string{"--store", "redis://" + w.storeHost.Addr(6379)}
	began := time.Now()
	w.agent = node.Start(w.flags...)
	w.startup = time.Since(began)

	w.traffic = newTraffic(t)
	for i, f := range []*rig.Function{host, container} {
		w.post(f.Dial([]string{w.api.Addr, w.api.Addr6}[i]), rand.New(rand.NewPCG(seed, uint64(1+i))))
		w.download(f.Open(w.api.Addr))
		w.chat(f.Dial(echo))
		w.spend(f, []string{w.api.URL6, w.api.URL}[i])
		w.hammer(f, []string{w.api.URL, w.api.URL6}[i])
	}
	return w
}

// round brings about a fault, and then checks that all is guarded: a connection from
// before it, a new container, and the steady traffic.
func (w *world) round(number int, fault func(*world)) {
	older := w.caller.Open(w.api.Addr)
	defer older.Close()
	older.Get("/", rig.NewTrace())

	fault(w)

	rig.Check(w.t, older.SetDeadline(time.Now().Add(hang)))
	trace := rig.NewTrace()
	for range budget {
		rig.Equal(w.t, "status on an older connection", older.Get("/", trace).Status, http.StatusOK)
	}
	rig.Refused(w.t, older.Get("/", trace))

	born := w.node.Container(fmt.Sprint("/fn/", number))
	rig.Equal(w.t, "admitted from a new container", born.Admitted(budget+2, w.api.URL, rig.NewTrace()), budget)
	born.Remove()

	goal := w.exact.Load() + 2
	rig.Eventually(w.t, "more traces are counted exactly", func() bool { return w.exact.Load() >= goal || w.t.Failed() })
	w.awaitProgress()
}

func TestFaults(t *testing.T) {
	t.Parallel()
	if *seed == 0 {
		*seed = rand.Uint64()
	}
	t.Logf("to draw the same faults again: make soak SOAKSEED=%d", *seed)
	w := newWorld(t, *seed)
	names, rounds := slices.Sorted(maps.Keys(faults)), 0
	for began := time.Now(); time.Since(began) < *duration && !t.Failed(); rounds++ {
		name := names[w.random.IntN(len(names))]
		t.Logf("%s: %s", time.Now().Format(time.TimeOnly), name)
		w.round(rounds, faults[name])
	}
	w.end()
	t.Logf("%d faults, %d requests upstream, %d traces counted exactly", rounds, w.api.Requests(), w.exact.Load())
	w.agent.Stop()
}
