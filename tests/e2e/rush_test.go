package e2e

import (
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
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

// rushWorld starts an agent under a nice value. pour has it refuse requests as fast as it can.
func rushWorld(t *testing.T, nice int, wrapper ...string) (agent *rig.Agent, pour func()) {
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", "local: 0, global: 0"))
	own, err := unix.SchedGetAttr(0, 0)
	rig.Check(t, err)
	run := node.Command("run")
	cmd := exec.Command("nice", slices.Concat([]string{"-n", strconv.Itoa(nice - int(own.Nice))}, wrapper, run.Args)...)
	cmd.Env = run.Env
	agent = node.LaunchCommand(cmd)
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
	agent, pour := rushWorld(t, 0)
	rig.Equal(t, "at first", schedules(t, agent), "normal 0")
	rig.Await(t, "in a rush", func() string { pour(); return schedules(t, agent) }, "batch -10")
	rig.Await(t, "after it", func() string { return schedules(t, agent) }, "normal 0")
}

func TestTheOperatorsNiceValueHoldsInARush(t *testing.T) {
	usual, pourIntoUsual := rushWorld(t, 0)
	nicer, pour := rushWorld(t, -1)
	rig.Await(t, "the other agent", func() string { pour(); pourIntoUsual(); return schedules(t, usual) }, "batch -10")
	rig.Equal(t, "in a rush", schedules(t, nicer), "normal -1")
}

func TestAnAgentThatMayNotRushSaysSoAndGoesOn(t *testing.T) {
	agent, pour := rushWorld(t, 0, "setpriv", "--bounding-set", "-sys_nice")
	rig.Eventually(t, "it warns", func() bool { pour(); return strings.Contains(agent.Logs(), "CAP_SYS_NICE") })
	pour()
	rig.Equal(t, "in a rush", schedules(t, agent), "normal 0")
}
