//go:build soak

// Package soak has two long tests, which "make soak" runs side by side. One keeps an
// agent under light traffic, reloads and container churn, to show what grows slowly.
// The other brings about faults at random, to show that none harms the traffic.
package soak

import (
	"flag"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"egress-guard/tests/rig"
)

var duration = flag.Duration("duration", 15*time.Minute, "how long to soak")

const (
	budget = 9
	// A round is one container and one reload.
	roundEvery = 200 * time.Millisecond
)

// policy has a short window, so that the table must empty as fast as it fills.
// Each version has another first rule, which no request matches.
func policy(selector string, version int) string {
	return fmt.Sprintf(`%s
rules:
  - {matches: "/version/%d$", ttl: 1, budget: {local: 0, global: 0}}
  - {matches: ".*", ttl: 10, budget: {local: %d, global: 2}}
skip: {ports: [%d]}
`, selector, version, budget, 1000+version%1000)
}

func reload(t *testing.T, node *rig.Node, round int) {
	switch round % 5 {
	case 0:
		node.Policy("steady.yaml", policy("key: steady\ncgroup: /steady/*", round))
	case 1:
		node.Policy("containers.yaml", policy("cgroup: /containers/*", round))
	case 2:
		node.Policy("passing.yaml", policy(fmt.Sprintf("key: passing-%d\ncgroup: /passing", round), round))
	case 3:
		node.Policy("steady.yaml", "rules: [broken")
	case 4:
		rig.Check(t, os.Remove(filepath.Join(node.PolicyDir, "passing.yaml")))
	}
}

// abandon removes a container while it has a connection open, which then ends
// in one of several ways.
func abandon(t *testing.T, c *rig.Function, api *rig.Server, round int) {
	var options []rig.DialOption
	if round%7 == 0 {
		options = append(options, rig.MPTCP())
	}
	session := c.Open(api.Addr, options...)
	rig.Equal(t, "status", session.Get("/", rig.NewTrace()).Status, http.StatusOK)
	switch round % 4 {
	case 1:
		rig.Check(t, session.SetLinger(0))
	case 2:
		rig.Refused(t, session.Get("/", rig.Untraced))
	case 3:
		_, err := io.WriteString(session, "GET / HTTP/1.1\r\nHo")
		rig.Check(t, err)
	}
	c.Remove()
	rig.Check(t, session.Close())
}

func TestSoak(t *testing.T) {
	t.Parallel()
	if *duration < 30*time.Second {
		t.Fatal("a soak of under 30s shows only the warm-up")
	}
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	reload(t, node, 0)
	reload(t, node, 1)
	node.MakeCgroup("/containers")
	passing := node.MakeCgroup("/passing")
	host, container := node.Function("/steady/host"), node.Container("/steady/container")
	agent := node.Start("--rate-limit-table-cleanup-interval", "2")
	steady := map[*rig.Function][]string{host: {api.URL}, container: {api.URL6}}

	type resources struct{ Descriptors, MapEntries, Slots, Seats, OpenConnections, Series, Interfaces int }
	measure := func() resources {
		series := agent.Metrics().Series()
		return resources{
			agent.SettledDescriptors(), agent.MapEntries(), agent.UsedSlots(), agent.TakenSeats(), agent.OpenConnections(), series, node.Links(),
		}
	}
	warmUp := rig.StartLoad(t, budget, steady)
	rig.Eventually(t, "both clients are at work", func() bool { return api.Requests() > 4*budget })
	answered := warmUp.Stop()
	// The warm-up's relays are removed a moment after their connections have ended.
	rig.Await(t, "slots in use", agent.UsedSlots, 0)
	rig.Await(t, "relays", agent.Relays, 0)
	before := measure()

	load := rig.StartLoad(t, budget, steady)
	var memory []int
	rounds, began, reported := 0, time.Now(), time.Now()
	tick := time.Tick(roundEvery)
	// It ends after a whole cycle of reloads.
	for ; (time.Since(began) < *duration || rounds%5 != 0) && !t.Failed(); rounds++ {
		<-tick
		reload(t, node, rounds)
		c := node.Container(fmt.Sprint("/containers/", rounds))
		rig.Equal(t, "admitted from a new container", c.Admitted(3, api.URL, rig.Untraced), 2)
		abandon(t, c, api, rounds)
		memory = append(memory, agent.Memory())
		if time.Since(reported) > *duration/15 {
			reported = time.Now()
			t.Logf("%6v: %5d containers, %7d requests upstream, %5.1f MiB, %3d descriptors, %2d threads, %4d table entries, %2d slots",
				time.Since(began).Round(time.Second), rounds+1, api.Requests(), mebibytes(agent.Memory()),
				agent.Descriptors(), agent.Threads(), agent.Metric("egress_guard_table_entries"), agent.UsedSlots())
		}
	}
	answered += load.Stop()
	if t.Failed() {
		return
	}

	traces := answered / (budget + 1)
	rig.Equal(t, "allowed", agent.Requests("steady", "allowed"), traces*budget)
	rig.Equal(t, "refused", agent.Requests("steady", "refused"), traces)
	rig.Equal(t, "requests upstream", api.Requests(), traces*budget+3*rounds)

	reload(t, node, 0)
	agent.AwaitMetric(0, "egress_guard_policy_errors")
	agent.AwaitMetric(0, "egress_guard_table_entries")
	// Connections outlive their policy, so a cgroup that was selected keeps a link until it goes.
	rig.Check(t, os.Remove(string(passing)))
	node.MakeCgroup("/passing")
	rig.Await(t, "descriptors, map entries, slots, series and interfaces", measure, before)

	// The first quarter is warm-up. Medians leave out the collector's sawtooth.
	early, late := median(memory[rounds/4:rounds/2]), median(memory[3*rounds/4:])
	t.Logf("%d containers and reloads, %d requests; %.1f MiB in the second quarter, %.1f MiB in the last",
		rounds, answered+4*rounds, mebibytes(early), mebibytes(late))
	if late > early+early/10 {
		t.Error("memory grew by more than a tenth")
	}
	agent.Stop()
}

func median(samples []int) int { return slices.Sorted(slices.Values(samples))[len(samples)/2] }

func mebibytes(bytes int) float64 { return float64(bytes) / (1 << 20) }
