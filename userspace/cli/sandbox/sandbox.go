// Package sandbox makes throwaway hosts and cgroups, and starts processes in
// them. The demo and the tests use it to run a real agent on a real kernel
// without touching the machine's own interfaces or workloads.
//
// A [Host] is a network namespace without a name, so the kernel removes it with
// its last user. Cgroups, files and mounts outlive their maker, so a [Sandbox]
// keeps them under two roots and starts a janitor process, which removes both
// when the maker ends: by Close, by a signal, by a panic or by kill -9.
package sandbox

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	"github.com/moby/sys/mountinfo"
)

// namePrefix begins the name of every sandbox's cgroup and directory.
const namePrefix = "egress-guard-"

// Sandbox is a cgroup and a directory that end with this process.
type Sandbox struct {
	Cgroup Cgroup
	Dir    string

	janitor  *exec.Cmd
	lifeline io.Closer
}

// New makes a sandbox whose cgroup and directory have purpose in their names.
// program is an egress-guard binary, which is run as the janitor.
func New(purpose, program string) (*Sandbox, error) {
	mounts, err := mountinfo.GetMounts(mountinfo.FSTypeFilter("cgroup2"))
	if err != nil {
		return nil, fmt.Errorf("read the mount table: %w", err)
	}
	if len(mounts) == 0 {
		return nil, errors.New("cgroup v2 is not mounted: boot with systemd.unified_cgroup_hierarchy=1")
	}
	cgroup, err := os.MkdirTemp(mounts[0].Mountpoint, namePrefix+purpose+"-")
	if errors.Is(err, os.ErrPermission) {
		return nil, fmt.Errorf("making cgroups and network namespaces needs root, so try sudo: %w", err)
	} else if err != nil {
		return nil, fmt.Errorf("make a cgroup: %w", err)
	}
	s := &Sandbox{Cgroup: Cgroup(cgroup), Dir: filepath.Join(os.TempDir(), filepath.Base(cgroup))}
	if err := os.Mkdir(s.Dir, 0o755); err != nil {
		return nil, errors.Join(err, os.Remove(cgroup))
	}
	if err := s.startJanitor(program); err != nil {
		return nil, errors.Join(fmt.Errorf("start the janitor: %w", err), os.Remove(cgroup), os.Remove(s.Dir))
	}
	return s, nil
}

// Close kills every process in the sandbox, and returns once it is all gone.
func (s *Sandbox) Close() error {
	if err := errors.Join(s.lifeline.Close(), s.janitor.Wait()); err != nil {
		return fmt.Errorf("remove %s and %s: %w", s.Cgroup, s.Dir, err)
	}
	return nil
}

// Start starts cmd on host, inside cgroup from its first instruction. It gets a
// process group of its own, so that only its starter sees a Ctrl-C.
func Start(cmd *exec.Cmd, host *Host, cgroup Cgroup) error {
	dir, err := os.Open(string(cgroup))
	if err != nil {
		return err
	}
	defer dir.Close()
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	cmd.SysProcAttr.UseCgroupFD = true
	cmd.SysProcAttr.CgroupFD = int(dir.Fd())
	cmd.SysProcAttr.Setpgid = !cmd.SysProcAttr.Setsid
	return host.Do(cmd.Start)
}
