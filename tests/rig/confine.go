package rig

import (
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// Go cannot set limits between fork and exec, so the test binary stands in as a
// wrapper, under one of these names.
const (
	limitDescriptors = "egress-guard-test-limit-descriptors"
	dropCapabilities = "egress-guard-test-drop-capabilities"
	setSchedule      = "egress-guard-test-set-schedule"
)

func init() {
	var err error
	switch os.Args[0] {
	case limitDescriptors:
		limit, _ := strconv.ParseUint(os.Args[1], 10, 64)
		err = syscall.Setrlimit(unix.RLIMIT_NOFILE, &syscall.Rlimit{Cur: limit, Max: limit})
	case dropCapabilities:
		for capability := uintptr(0); unix.Prctl(unix.PR_CAPBSET_DROP, capability, 0, 0, 0) == nil; {
			capability++
		}
	case setSchedule:
		var attr unix.SchedAttr
		if _, err = fmt.Sscan(os.Args[1], &attr.Policy, &attr.Nice); err == nil {
			err = unix.SchedSetAttr(0, &attr, 0) // init keeps to one thread, which exec keeps
		}
	default:
		return
	}
	if err == nil {
		err = syscall.Exec(os.Args[2], os.Args[3:], os.Environ())
	}
	fmt.Fprintln(os.Stderr, os.Args[0]+":", err)
	os.Exit(127)
}

func wrap(cmd *exec.Cmd, wrapper, argument string) *exec.Cmd {
	cmd.Path, cmd.Args = "/proc/self/exe", append([]string{wrapper, argument, cmd.Path}, cmd.Args...)
	return cmd
}

// WithDescriptors gives cmd a hard limit on open descriptors.
func WithDescriptors(cmd *exec.Cmd, limit int) *exec.Cmd {
	return wrap(cmd, limitDescriptors, strconv.Itoa(limit))
}

// WithoutCapabilities makes cmd root in name only, as in an unprivileged container.
func WithoutCapabilities(cmd *exec.Cmd) *exec.Cmd { return wrap(cmd, dropCapabilities, "") }

// WithSchedule gives cmd a scheduling policy, such as unix.SCHED_BATCH, and a nice value.
func WithSchedule(cmd *exec.Cmd, policy, nice int) *exec.Cmd {
	return wrap(cmd, setSchedule, fmt.Sprint(policy, nice))
}

// AsNobody makes cmd run as an ordinary user, even if only root can reach its file.
func (n *Node) AsNobody(cmd *exec.Cmd) *exec.Cmd {
	n.t.Helper()
	program, err := os.Open(cmd.Path)
	Check(n.t, err)
	n.t.Cleanup(func() { _ = program.Close() })
	cmd.Path, cmd.ExtraFiles = "/proc/self/fd/3", []*os.File{program}
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
	return cmd
}
