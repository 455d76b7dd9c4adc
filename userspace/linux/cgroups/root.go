// Package cgroups finds the cgroup v2 hierarchy and follows it as it changes.
//
// A cgroup has a path, which is how policies name it, and an id, which is how
// the kernel does. One that is removed and made anew keeps the path and gets a
// new id.
package cgroups

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// hostRootID is the id of the hierarchy's real root.
const hostRootID = 1

// Root returns the directory that policies' paths start from: the one named,
// or else the root of the host's hierarchy, wherever that is mounted.
func Root(named string) (string, error) {
	if named != "" {
		var stat unix.Statfs_t
		if err := unix.Statfs(named, &stat); err != nil {
			return "", fmt.Errorf("--cgroup-root %s: %w", named, err)
		}
		if stat.Type != unix.CGROUP2_SUPER_MAGIC {
			return "", fmt.Errorf("--cgroup-root %s is not on cgroup v2; 'findmnt -t cgroup2' shows where that is mounted", named)
		}
		abs, err := filepath.Abs(named)
		if err != nil {
			return "", err
		}
		return filepath.EvalSymlinks(abs)
	}

	mounts, err := mountinfo.GetMounts(mountinfo.FSTypeFilter("cgroup2"))
	if err != nil {
		return "", fmt.Errorf("read the mount table: %w", err)
	}
	if len(mounts) == 0 {
		return "", errors.New("cgroup v2 is not mounted; boot with systemd.unified_cgroup_hierarchy=1, " +
			"or mount it beside v1 (mount -t cgroup2 none /sys/fs/cgroup/unified)")
	}
	for _, mount := range mounts {
		if id, err := idOf(mount.Mountpoint); err == nil && id == hostRootID {
			return mount.Mountpoint, nil
		}
	}
	return "", fmt.Errorf("%s shows only a part of the host's cgroup v2 hierarchy, as in a private cgroup namespace; "+
		"mount the host's /sys/fs/cgroup, or name the root with --cgroup-root", mounts[0].Mountpoint)
}

func idOf(dir string) (uint64, error) {
	var stat unix.Stat_t
	if err := unix.Stat(dir, &stat); err != nil {
		return 0, err
	}
	if stat.Mode&unix.S_IFMT != unix.S_IFDIR {
		return 0, unix.ENOTDIR
	}
	return stat.Ino, nil
}

// Processes returns the processes in the cgroup at dir, without its
// descendants. One in another PID namespace is 0.
func Processes(dir string) ([]int, error) {
	pids, err := readIDs(dir, "cgroup.procs")
	if errors.Is(err, unix.EOPNOTSUPP) { // a threaded cgroup
		return Threads(dir)
	}
	return pids, err
}

// Threads is like Processes, for threads. A cgroup that is gone has none.
func Threads(dir string) ([]int, error) { return readIDs(dir, "cgroup.threads") }

func readIDs(dir, file string) ([]int, error) {
	text, err := os.ReadFile(filepath.Join(dir, file))
	if gone(err) {
		return nil, nil
	}
	var ids []int
	for field := range strings.FieldsSeq(string(text)) {
		if id, err := strconv.Atoi(field); err == nil {
			ids = append(ids, id)
		}
	}
	return ids, err
}

func gone(err error) bool {
	return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENODEV) || errors.Is(err, unix.ENOTDIR)
}

// Join moves the calling process into the cgroup at dir, making that if need be.
func Join(dir string) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, "cgroup.procs"), []byte("0"), 0)
}
