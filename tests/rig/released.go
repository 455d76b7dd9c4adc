package rig

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"sync"
)

// releasedBinary finds the last release, which the Makefile builds from git's
// history. A test that make did not start asks make for it.
var releasedBinary = sync.OnceValues(func() (string, error) {
	if given := os.Getenv("EGRESS_GUARD_TEST_RELEASED"); given != "" {
		return given, nil
	}
	var complaints strings.Builder
	build := exec.Command("make", "--silent", "-C", "../..", "released")
	build.Stderr = &complaints
	path, err := build.Output()
	if err != nil {
		return "", fmt.Errorf("make released (or set EGRESS_GUARD_TEST_RELEASED): %w\n%s", err, &complaints)
	}
	return strings.TrimSpace(string(path)), nil
})

// LaunchReleased is Launch for the last release, from which the binary under
// test must be able to take over.
func (n *Node) LaunchReleased(flags ...string) *Agent {
	n.t.Helper()
	binary, err := releasedBinary()
	Check(n.t, err)
	cmd := n.Command(append([]string{"run"}, flags...)...)
	cmd.Path, cmd.Args[0] = binary, binary
	agent := n.LaunchCommand(cmd)
	agent.flags = flags
	return agent
}
