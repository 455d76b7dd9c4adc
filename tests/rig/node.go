package rig

import (
	"os"
	"os/exec"
	"path/filepath"
	"sync/atomic"
	"testing"

	"egress-guard/userspace/cli/sandbox"
)

// Node is a machine that can run an agent: a host with a cgroup root, a state
// directory and a policy directory of its own.
type Node struct {
	*Host
	*Network
	// Cgroup is the agent's --cgroup-root. Policies name paths below it.
	Cgroup sandbox.Cgroup
	// Dir holds StateDir and PolicyDir, and whatever else a test puts there.
	Dir, StateDir, PolicyDir string

	t          testing.TB
	number     int
	containers atomic.Int32
}

// NewNode makes a node on a network of its own.
func NewNode(t testing.TB) *Node {
	t.Helper()
	return NewNetwork(t).Node()
}

// Node adds a node to the network.
func (n *Network) Node() *Node {
	t := n.t
	t.Helper()
	box, err := box()
	Check(t, err)
	node := &Node{Network: n, t: t}
	node.Host, node.number = n.machine()
	node.forward()
	node.Dir, err = os.MkdirTemp(box.Dir, "node-")
	Check(t, err)
	node.StateDir, node.PolicyDir = filepath.Join(node.Dir, "state"), filepath.Join(node.Dir, "policies")
	Check(t, os.Chmod(node.Dir, 0o755))
	Check(t, os.Mkdir(node.PolicyDir, 0o755))
	node.Cgroup, err = box.Cgroup.Make(filepath.Base(node.Dir))
	Check(t, err)
	t.Cleanup(func() {
		Check(t, node.Cgroup.Remove())
		Check(t, sandbox.RemoveAll(node.Dir))
	})
	return node
}

// Policy writes or replaces a file of the policy directory in one step.
func (n *Node) Policy(file, text string) {
	n.t.Helper()
	draft := filepath.Join(n.Dir, "draft")
	Check(n.t, os.WriteFile(draft, []byte(text), 0o644))
	Check(n.t, os.Rename(draft, filepath.Join(n.PolicyDir, file)))
}

// Command returns an egress-guard command that finds the node's state, policies
// and cgroup root in its environment.
func (n *Node) Command(args ...string) *exec.Cmd {
	n.t.Helper()
	cmd := exec.Command(Binary(n.t), args...)
	cmd.Env = append(os.Environ(),
		"EGRESS_GUARD_STATE_DIR="+n.StateDir,
		"EGRESS_GUARD_POLICY_DIR="+n.PolicyDir,
		"EGRESS_GUARD_CGROUP_ROOT="+string(n.Cgroup),
	)
	cmd.Env = append(cmd.Env, stallTimeout()...)
	return cmd
}

// CLI runs an egress-guard command on the node, and returns its standard
// output. The command must succeed.
func (n *Node) CLI(args ...string) string {
	n.t.Helper()
	return n.Spawn(n.Command(args...)).Success()
}

// TryCLI runs an egress-guard command on the node, however it ends.
func (n *Node) TryCLI(args ...string) Result {
	n.t.Helper()
	return n.Spawn(n.Command(args...)).Wait()
}

// Spawn starts a command on the node, in a cgroup that is no function's.
func (n *Node) Spawn(cmd *exec.Cmd) *Process {
	n.t.Helper()
	return spawn(n.t, cmd, n.Host, n.MakeCgroup("/shell"))
}

// MakeCgroup makes a cgroup of the node, if it does not exist yet.
func (n *Node) MakeCgroup(path string) sandbox.Cgroup {
	n.t.Helper()
	cgroup, err := n.Cgroup.Make(path)
	Check(n.t, err)
	return cgroup
}

// Spawn starts a command on the host, in no node's cgroup: a server, say.
func (h *Host) Spawn(cmd *exec.Cmd) *Process {
	h.t.Helper()
	box, err := box()
	Check(h.t, err)
	dir, err := os.MkdirTemp(string(box.Cgroup), "host-")
	Check(h.t, err)
	h.t.Cleanup(func() { Check(h.t, sandbox.Cgroup(dir).Remove()) })
	return spawn(h.t, cmd, h, sandbox.Cgroup(dir))
}
