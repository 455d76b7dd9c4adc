package rig

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"

	"egress-guard/userspace/cli/sandbox"
)

// ChartMemory is the agent's memory limit in the chart, with the default values.
const ChartMemory = 744 << 20

const memoryV1 = "/sys/fs/cgroup/memory"

// A MemoryCgroup limits a node's agent. It is in cgroup v1 if the machine has the
// memory controller there.
type MemoryCgroup struct {
	node *Node
	dir  string
	v1   bool
}

// StartWithin is Start for an agent whose cgroup has a memory limit. The test fails if
// the agent does not survive, or if the kernel ever charges it more than that.
func (n *Node) StartWithin(limit int, flags ...string) (*Agent, *MemoryCgroup) {
	n.t.Helper()
	m := n.memoryCgroup()
	cmd := n.Command(append([]string{"run"}, flags...)...)
	if m.v1 {
		m.write("memory.limit_in_bytes", limit)
		m.write("memory.kmem.tcp.limit_in_bytes", limit) // v1 counts sockets apart, and only if they have a limit
		joined := exec.Command("sh", append([]string{"-c", `echo $$ >"$0/cgroup.procs" && exec "$@"`, m.dir}, cmd.Args...)...)
		cmd.Path, cmd.Args = joined.Path, joined.Args
	} else {
		m.write("memory.max", limit)
	}
	agent := n.LaunchCommand(cmd)
	agent.AwaitReady()
	n.t.Cleanup(func() {
		if peak := m.Peak(); !agent.Running() || peak >= limit {
			n.t.Errorf("the agent took %d MiB of %d; still running: %v", peak>>20, limit>>20, agent.Running())
		} else {
			n.t.Logf("the agent took %d MiB of %d", peak>>20, limit>>20)
		}
	})
	return agent, m
}

func (n *Node) memoryCgroup() *MemoryCgroup {
	n.t.Helper()
	own, err := os.ReadFile("/proc/self/cgroup")
	Check(n.t, err)
	if _, rest, v1 := strings.Cut(string(own), ":memory:"); v1 {
		path, _, _ := strings.Cut(rest, "\n")
		dir, err := os.MkdirTemp(filepath.Join(memoryV1, path), "egress-guard-test-")
		Check(n.t, err)
		n.t.Cleanup(func() { Eventually(n.t, "the memory cgroup is removed", func() bool { return os.Remove(dir) == nil }) })
		return &MemoryCgroup{node: n, dir: dir, v1: true}
	}
	box, err := box()
	Check(n.t, err)
	for _, parent := range []sandbox.Cgroup{box.Cgroup, n.Cgroup} {
		if err := os.WriteFile(filepath.Join(string(parent), "cgroup.subtree_control"), []byte("+memory"), 0); err != nil {
			n.t.Fatalf("this test needs the memory controller in %s: %v", parent, err)
		}
	}
	return &MemoryCgroup{node: n, dir: string(n.MakeCgroup(AgentCgroup))}
}

// Peak returns the most that the cgroup has been charged, sockets included. In v1 it is
// the sum of two peaks, which may not have come together.
func (m *MemoryCgroup) Peak() int {
	if m.v1 {
		return m.read("memory.max_usage_in_bytes", "") + m.read("memory.kmem.tcp.max_usage_in_bytes", "")
	}
	return m.read("memory.peak", "")
}

// Sockets returns what the queues of the cgroup's sockets take now.
func (m *MemoryCgroup) Sockets() int {
	if m.v1 {
		return m.read("memory.kmem.tcp.usage_in_bytes", "")
	}
	return m.read("memory.stat", "\nsock ")
}

func (m *MemoryCgroup) read(file, after string) (value int) {
	text, err := os.ReadFile(filepath.Join(m.dir, file))
	Check(m.node.t, err)
	_, rest, _ := strings.Cut(string(text), after)
	_, err = fmt.Sscan(rest, &value)
	Check(m.node.t, err)
	return value
}

func (m *MemoryCgroup) write(file string, value int) {
	Check(m.node.t, os.WriteFile(filepath.Join(m.dir, file), []byte(strconv.Itoa(value)), 0))
}
