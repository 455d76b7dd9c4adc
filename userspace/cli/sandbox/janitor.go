package sandbox

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// JanitorCommand is the hidden subcommand of egress-guard that calls [Janitor].
// Its arguments are the cgroup and the directory.
const JanitorCommand = "janitor"

// Janitor waits for the end of lifeline, which the sandbox's maker holds open.
// Then it kills all that runs in the sandbox, and removes its cgroup and its
// directory. It refuses a pair that [New] could not have named.
func Janitor(lifeline io.Reader, cgroup Cgroup, dir string) error {
	if name := filepath.Base(dir); !strings.HasPrefix(name, namePrefix) || name != filepath.Base(string(cgroup)) {
		return fmt.Errorf("%s and %s are not a sandbox", cgroup, dir)
	}
	_, _ = io.Copy(io.Discard, lifeline) // however it ends, the maker has gone
	return errors.Join(cgroup.Remove(), RemoveAll(dir))
}

func (s *Sandbox) startJanitor(program string) (err error) {
	s.janitor = exec.Command(program, JanitorCommand, string(s.Cgroup), s.Dir)
	s.janitor.Stderr = os.Stderr
	// Its own session keeps the terminal's Ctrl-C away from it.
	s.janitor.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if s.lifeline, err = s.janitor.StdinPipe(); err != nil {
		return err
	}
	return s.janitor.Start()
}

// RemoveAll removes a directory, after unmounting whatever is mounted in it.
func RemoveAll(dir string) error {
	dir, err := filepath.EvalSymlinks(dir) // the mount table has real paths
	if err != nil {
		return err
	}
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(dir))
	if err != nil {
		return fmt.Errorf("read the mount table: %w", err)
	}
	for _, mount := range slices.Backward(mounts) {
		if err := unix.Unmount(mount.Mountpoint, unix.MNT_DETACH); err != nil {
			return fmt.Errorf("unmount %s: %w", mount.Mountpoint, err)
		}
	}
	return os.RemoveAll(dir)
}
