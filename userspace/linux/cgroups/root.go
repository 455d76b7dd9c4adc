// Package cgroups finds the cgroup v2 hierarchy and follows it as it changes.
//
// A cgroup has a path, which is how policies name it, and an id, which is how
// the kernel does. One that is removed and made anew keeps the path and gets a
// new id.
package cgroups

import (
	"errors"
	"fmt"
	"path/filepath"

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
		if id, err := ID(mount.Mountpoint); err == nil && id == hostRootID {
			return mount.Mountpoint, nil
		}
	}
	return "", fmt.Errorf("%s shows only a part of the host's cgroup v2 hierarchy, as in a private cgroup namespace; "+
		"mount the host's /sys/fs/cgroup, or name the root with --cgroup-root", mounts[0].Mountpoint)
}

// ID returns the number by which the kernel knows the cgroup at dir.
func ID(dir string) (uint64, error) {
	var stat unix.Stat_t
	if err := unix.Stat(dir, &stat); err != nil {
		return 0, fmt.Errorf("stat %s: %w", dir, err)
	}
	if stat.Mode&unix.S_IFMT != unix.S_IFDIR {
		return 0, fmt.Errorf("stat %s: %w", dir, unix.ENOTDIR)
	}
	return stat.Ino, nil
}

func gone(err error) bool {
	return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENODEV) || errors.Is(err, unix.ENOTDIR)
}
