//go:build k8s

package k8s

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/cilium/ebpf"
)

// processes returns the ids of the VM's processes with this name.
func (c cluster) processes(name string) []int {
	files, err := filepath.Glob("/proc/[0-9]*/comm")
	c.check(err)
	var pids []int
	for _, file := range files {
		if comm, _ := os.ReadFile(file); string(comm) == name+"\n" {
			pid, err := strconv.Atoi(filepath.Base(filepath.Dir(file)))
			c.check(err)
			pids = append(pids, pid)
		}
	}
	return pids
}

func (c cluster) process(name string) int {
	c.Helper()
	pids := c.processes(name)
	if len(pids) != 1 {
		c.Fatalf("processes named %s: %v, want one", name, pids)
	}
	return pids[0]
}

// nodeState describes all that the agent changes on a node and in the
// workloads' network namespaces.
func (c cluster) nodeState() string {
	var lines []string
	for _, pattern := range []string{"/sys/fs/bpf/*", "/run/egress-guard/*"} {
		files, err := filepath.Glob(pattern)
		c.check(err)
		lines = append(lines, files...)
	}
	for id, err := ebpf.ProgramGetNextID(0); !errors.Is(err, os.ErrNotExist); id, err = ebpf.ProgramGetNextID(id) {
		c.check(err)
		program, err := ebpf.NewProgramFromID(id)
		if errors.Is(err, os.ErrNotExist) {
			continue
		}
		c.check(err)
		if program.Type() != ebpf.CGroupDevice { // runc's and systemd's
			lines = append(lines, program.String())
		}
		program.Close()
	}
	for _, pid := range c.processes("function") {
		state := c.run(fmt.Sprintf("nsenter --net=/proc/%d/ns/net sh -c", pid), `set -e
			ip -4 rule; ip -6 rule; cat /proc/sys/net/ipv4/conf/lo/accept_local /proc/sys/net/ipv4/conf/lo/route_localnet
			{ ip route show table all; tc qdisc; nft list tables; } | grep -E 'local default|clsact|egress' || true`)
		lines = append(lines, fmt.Sprint(pid, strings.Fields(state)))
	}
	slices.Sort(lines)
	return strings.Join(lines, "\n")
}
