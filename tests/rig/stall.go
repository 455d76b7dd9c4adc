package rig

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
)

// NeverStalls is the flag for an agent that a test freezes to keep packets held.
const NeverStalls = "--stall-timeout=1h"

// stallTimeout keeps an agent from counting as down because emulation starves it.
// Otherwise the default stands.
func stallTimeout() []string { return Scale(nil, []string{"EGRESS_GUARD_STALL_TIMEOUT=1m"}) }

// Suspend sends SIGSTOP, and waits until every thread has stopped.
func (p *Process) Suspend() {
	p.t.Helper()
	p.Signal(syscall.SIGSTOP)
	Eventually(p.t, "all threads have stopped", func() bool {
		threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/status", p.PID))
		for _, thread := range threads {
			if status, err := os.ReadFile(thread); err == nil && !strings.Contains(string(status), "\nState:\tT") {
				return false
			}
		}
		return true
	})
}

// Resume undoes Suspend.
func (p *Process) Resume() {
	p.t.Helper()
	p.Signal(syscall.SIGCONT)
}
