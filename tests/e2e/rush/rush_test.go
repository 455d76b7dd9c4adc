// Package rush tests how the agent is scheduled under load. It stands apart from the other tests
// of the binary because a rush is a rate, which an emulated machine reaches only by a clock that
// counts instructions. That clock would slow the others down.
package rush

import (
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"egress-guard/tests/rig"
)

// schedules lists the policies and nice values that the agent's threads have.
func schedules(t *testing.T, agent *rig.Agent) string {
	t.Helper()
	threads, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", agent.PID))
	rig.Check(t, err)
	names, found := map[uint32]string{unix.SCHED_NORMAL: "normal", unix.SCHED_BATCH: "batch"}, map[string]bool{}
	for _, thread := range threads {
		id, _ := strconv.Atoi(thread.Name())
		if attr, err := unix.SchedGetAttr(id, 0); err == nil { // or else it has ended
			found[fmt.Sprint(names[attr.Policy], " ", attr.Nice)] = true
		}
	}
	return strings.Join(slices.Sorted(maps.Keys(found)), ", ")
}

// rushWorld starts an agent under a scheduling policy and a nice value.
// pour has it refuse requests as fast as it can.
func rushWorld(t *testing.T, policy int) (agent *rig.Agent, pour func()) {
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", "local: 0, global: 0"))
	agent = node.LaunchCommand(rig.WithSchedule(node.Command("run"), policy, 1))
	agent.AwaitReady()

	conn := node.Function("/fn/a").Dial(api.Addr)
	go func() { _, _ = io.Copy(io.Discard, conn) }()
	return agent, func() {
		const requests = 1000
		before := agent.Requests("a", "refused")
		_, err := io.WriteString(conn, strings.Repeat("GET / HTTP/1.1\r\nHost: a\r\n\r\n", requests))
		rig.Check(t, err)
		rig.Await(t, "refused", func() int { return agent.Requests("a", "refused") }, before+requests)
	}
}

func TestTheAgentIsScheduledForARushOnlyDuringOne(t *testing.T) {
	agent, pour := rushWorld(t, unix.SCHED_NORMAL)
	usual := schedules(t, agent)
	rig.Await(t, "in a rush", func() string { pour(); return schedules(t, agent) }, strings.Replace(usual, "normal", "batch", 1))
	rig.Await(t, "after it", func() string { return schedules(t, agent) }, usual)
	if !strings.HasPrefix(usual, "normal") {
		t.Errorf("outside a rush it is %q", usual)
	}
}

func TestTheOperatorsPolicyOutlastsARush(t *testing.T) {
	chosen, pourIntoChosen := rushWorld(t, unix.SCHED_BATCH)
	other, pour := rushWorld(t, unix.SCHED_NORMAL)
	before, usual := schedules(t, chosen), schedules(t, other)
	rig.Eventually(t, "a rush begins", func() bool { pourIntoChosen(); pour(); return schedules(t, other) != usual })
	rig.Await(t, "the other agent, after it", func() string { return schedules(t, other) }, usual)
	rig.Equal(t, "the agent with a policy", schedules(t, chosen), before)
}
