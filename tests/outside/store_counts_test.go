//go:build outside

package outside

import (
	"crypto/rand"
	"flag"
	"testing"
	"time"

	"pgregory.net/rapid"

	"egress-guard/policy"
	"egress-guard/tests/rig"
	"egress-guard/userspace/limiter"
	lt "egress-guard/userspace/limiter/limitertest"
	"egress-guard/userspace/limiter/store"
	"egress-guard/userspace/wire/trace"
)

func init() { _ = flag.Set("rapid.seed", "1") } // the command line may still choose another

// Whatever the rules, and whichever node each call leaves from, three nodes admit
// what one table would.
func TestStoreAdmitsWhatOneNodeWould(t *testing.T) {
	onEachTopology(t, func(t *testing.T, _ *rig.Network, servers []*redis) {
		nodes := openStores(t, servers[0].host, store.Options{URL: servers[0].url()}).stores
		rapid.Check(t, func(t *rapid.T) {
			alone := limiter.NewTable(100)
			functions := rapid.SampledFrom([]string{rand.Text(), rand.Text()})
			traces := rapid.SampledFrom([]trace.ID{lt.Charge(lt.NewTrace).Trace, lt.Charge(lt.NewTrace).Trace, {}})
			rules := rapid.SampledFrom(rapid.SliceOfN(anyRule, 1, 3).Draw(t, "rules"))
			for range 30 {
				c := rules.Draw(t, "rule")
				c.Function, c.Trace = functions.Draw(t, "function"), traces.Draw(t, "trace")
				switch rapid.IntRange(0, 19).Draw(t, "kind") {
				case 17: // a call that is charged as it arrives, or a gateway's that passes it on
					if c.Except = limiter.Total; c.Trace.IsZero() {
						c.Except = limiter.Global
					}
				case 18:
					forgetEverywhere(t, alone, nodes, limiter.Reset{Trace: c.Trace})
				case 19:
					forgetEverywhere(t, alone, nodes, limiter.Reset{Function: c.Function, Value: c.Counter.Value})
				}
				got, want := nodes[rapid.IntRange(0, len(nodes)-1).Draw(t, "node")].Charge(c), alone.Charge(c)
				if got.Allowed != want.Allowed {
					t.Fatalf("%+v\n got %+v\nwant %+v", c, got, want)
				}
			}
		})
	})
}

// anyRule draws the part of a charge that comes from a policy.
var anyRule = rapid.Custom(func(t *rapid.T) limiter.Charge {
	limit, name := rapid.SampledFrom([]int64{policy.Unlimited, 5, 3, policy.Unlimited, 1, 0}), rapid.SampledFrom([]string{"", "", "x"})
	return limiter.Charge{
		Counter: limiter.Counter{
			Name: name.Draw(t, "counter"), Scope: name.Draw(t, "scope"), Value: name.Draw(t, "value"),
			TTL: time.Hour, Observe: rapid.Bool().Draw(t, "observe"),
		},
		Limits: policy.Budget{
			Local: limit.Draw(t, "local"), Global: limit.Draw(t, "global"), Total: limit.Draw(t, "total"), Lifetime: limit.Draw(t, "lifetime"),
		},
	}
})

func forgetEverywhere(t *rapid.T, alone *limiter.Table, nodes []*store.Store, reset limiter.Reset) {
	alone.Forget(reset)
	id := rand.Text()
	for _, node := range nodes {
		if err := node.Forget(reset, id); err != nil {
			t.Fatal(err)
		}
	}
}

func TestATotalCountsTheCallsOfAnotherFileOnAnotherNode(t *testing.T) {
	onEachTopology(t, func(t *testing.T, network *rig.Network, servers []*redis) {
		api := network.Remote().Serve(80, nil)
		admitted := func(cgroup, budget string, calls int) int {
			node := network.Node()
			node.Policy("a.yaml", rig.Policy("shop", cgroup, budget))
			node.Start("--store", servers[0].url(), "--store-timeout", patientTimeout.String()).AwaitMetric(1, "egress_guard_store_up")
			return node.Function(cgroup).Admitted(calls, api.URL, rig.NewTrace())
		}
		rig.Equal(t, "calls with no total", admitted("/fn/a", "local: 20, global: 20", 7), 7)
		rig.Equal(t, "calls under the total", admitted("/fn/b", "local: 20, global: 20, total: 10", 9), 3)
	})
}
