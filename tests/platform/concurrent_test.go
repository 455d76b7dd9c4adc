//go:build platform

package platform

import (
	"testing"

	"egress-guard/tests/rig"
)

func TestAWaitingLoopEndsAmongHonestUsersAndLeavesNothingSpent(t *testing.T) {
	t.Parallel()
	p := Start(t, Config{
		Policy:    rig.Policy("", Cgroup("*"), "local: 20, global: 100000, concurrent: 100"),
		Functions: []Function{{Name: "shop", Runtime: Deno}, {Name: "stock", Runtime: Deno}},
	})
	users := startCrowd(p, 50, 100_000, "shop", "stock")
	users.awaitMore(100)

	loop := p.Run(Loop{Through: []string{"shop"}, Shape: Waiting, Over: HTTP})
	wantRefusals(t, loop, "concurrent")

	unwound := users.sent.Load()
	users.awaitMore(200)
	users.stop()
	users.wantServed(unwound)

	t.Log("Every place has come back, so a loop that is alone gets them all.")
	rig.Equal(t, "calls that passed", p.Run(Loop{Through: []string{"shop"}, Shape: Waiting, Over: HTTP}).Passed(), 100)
}
