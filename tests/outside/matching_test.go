//go:build outside

package outside

import (
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"egress-guard/tests/rig"
)

func TestLongURLsAtCostlyPatterns(t *testing.T) {
	const budget, clients = 10, 16
	node := rig.NewNode(t)
	store := startRedis(t, node.Remote(), 6379)
	api, healthy := node.Remote().Serve(80, nil), node.Remote().Serve(80, nil)
	node.Policy("noisy.yaml", rig.CostlyPolicy("noisy", "/fn/noisy", fmt.Sprintf("local: %d, global: 0", budget)))
	node.Policy("neighbour.yaml", rig.Policy("neighbour", "/fn/neighbour", "local: 2, global: 0"))
	noisy, neighbour := node.Function("/fn/noisy"), node.Function("/fn/neighbour")
	agent := node.Start("--store", store.url())
	load := rig.StartLoad(t, 2, map[*rig.Function][]string{neighbour: {healthy.URL}})

	for _, length := range []int{8_000, 60_000} {
		url, trace, served := api.URL+"/"+strings.Repeat("a", length), rig.NewTrace(), api.Requests()
		rig.Equal(t, "status of a URL whose last bytes meet a budget of 0", noisy.Get(url+"1!", trace).Status, http.StatusTooManyRequests)

		var admitted atomic.Int64
		var flooding sync.WaitGroup
		for range clients {
			flooding.Go(func() {
				for range 2 {
					if reply, err := noisy.TryGet(url, trace); err != nil {
						t.Error(err)
					} else if reply.Status == http.StatusOK {
						admitted.Add(1)
					}
				}
			})
		}
		load.AwaitProgress()
		flooding.Wait()

		// A request that could not be matched in time has spent nothing.
		rig.Equal(t, "admitted", int(admitted.Load())+noisy.Admitted(budget+1, api.URL, trace), budget)
		rig.Equal(t, "requests upstream", api.Requests()-served, budget)
	}
	load.Stop()
	rig.Equal(t, "the store is up", agent.Metric("egress_guard_store_up"), 1)
}

func TestAURLThatWouldTakeTooLongToMatch(t *testing.T) {
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	rules := "rules:\n"
	for i := range 20 {
		rules += fmt.Sprintf("  - {matches: '[a-z]{1,1000}[0-9]{%d}', ttl: 60, budget: {local: 1, global: 1}}\n", 10+i)
	}
	node.Policy("enforced.yaml", "cgroup: /fn/enforced\n"+rules)
	node.Policy("observed.yaml", "cgroup: /fn/observed\nmode: observe\n"+rules)
	enforced, observed := node.Function("/fn/enforced"), node.Function("/fn/observed")
	agent := node.Start()
	url := api.URL + "/" + strings.Repeat("a", 60_000)

	rig.Equal(t, "budget", rig.Refused(t, enforced.Get(url, rig.NewTrace())).Budget, "matching")
	rig.Equal(t, "requests upstream", api.Requests(), 0)
	rig.Equal(t, "status in observe mode", observed.Get(url, rig.NewTrace()).Status, http.StatusOK)
	rig.Equal(t, "hits", agent.Metric("egress_guard_limit_hits_total", "limit=matching"), 2)
}
