//go:build platform

package platform

import (
	"fmt"
	"testing"
	"time"

	"egress-guard/policy"
	"egress-guard/tests/rig"
)

// wantLoopToEndAmong runs a waiting loop of one function among users, and returns once they have ended.
func wantLoopToEndAmong(t *testing.T, users *crowd, function string) {
	t.Helper()
	users.awaitMore(50)
	wantRefusals(t, users.p.Run(Loop{Through: []string{function}, Shape: Waiting, Over: HTTP, Hops: 500}), "concurrent")

	unwound := users.sent.Load()
	users.awaitMore(150)
	users.stop()
	users.wantServed(unwound)
}

// No window sees more calls than global allows, so only its depth can end this loop.
func TestASlowUntracedLoopEndsAtConcurrent(t *testing.T) {
	t.Parallel()
	const places = 5
	p := Start(t, Config{
		Policy:    fmt.Sprintf("cgroup: %s\nrules: [{matches: '.*', ttl: 1, budget: {local: 2, global: 3, concurrent: %d}}]", Cgroup("*"), places),
		Functions: []Function{{Name: "a", Runtime: Deno}},
	})
	loop := p.Run(Loop{Through: []string{"a"}, Shape: Waiting, Over: HTTP, Hops: 2 * places, Pause: 700 * time.Millisecond})
	rig.Equal(t, "calls that passed", loop.Passed(), places)
	wantRefusals(t, loop, "concurrent")
}

func TestAWaitingLoopEndsAmongHonestUsersAndLeavesNothingSpent(t *testing.T) {
	t.Parallel()
	starter, err := policy.Starter{Cgroups: []string{Cgroup("*")}, Hosts: []string{gatewayName}}.Text()
	rig.Check(t, err)
	p := Start(t, Config{Policy: starter, Functions: []Function{
		{Name: "shop", Runtime: Deno, Traced: true}, {Name: "stock", Runtime: Deno}, {Name: "careless", Runtime: Deno},
	}})

	wantLoopToEndAmong(t, startCrowd(p, 50, 100_000, "shop", "stock"), "careless")

	t.Log("The function that looped serves its own users at once.")
	own := startCrowd(p, 50, 100, "careless", "stock")
	own.users.Wait()
	own.wantServed(0)

	t.Log("Users and a loop can also compete for the places of one function.")
	const places = 80
	p.SetPolicy(rig.Policy("", Cgroup("*"), fmt.Sprint("local: 20, global: unlimited, concurrent: ", places)))
	wantLoopToEndAmong(t, startCrowd(p, 50, 100_000, "careless", "stock"), "careless")

	t.Log("Every place has come back, so a loop that is alone gets them all.")
	rig.Equal(t, "calls that passed", p.Run(Loop{Through: []string{"careless"}, Shape: Waiting, Over: HTTP}).Passed(), places)
}
