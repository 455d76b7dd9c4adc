package netns

import (
	"path/filepath"
	"slices"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// InodeAt returns the inode of the namespace at path without opening it.
func InodeAt(path string) (uint64, error) {
	var stat unix.Stat_t
	err := unix.Stat(path, &stat)
	return stat.Ino, err
}

// Find opens those of the namespaces with these cookies that a process is in,
// or that are mounted, as 'ip netns' does it.
func Find(cookies []uint64) (map[uint64]*Namespace, error) {
	if len(cookies) == 0 {
		return nil, nil
	}
	paths, err := filepath.Glob(procPath("[0-9]*"))
	if err != nil {
		return nil, err
	}
	mounts, err := mountinfo.GetMounts(mountinfo.FSTypeFilter("nsfs"))
	if err != nil {
		return nil, err
	}
	for _, mount := range mounts {
		paths = append(paths, mount.Mountpoint)
	}
	return Search(paths, cookies), nil
}

// Search opens those of the namespaces at paths that have one of these cookies.
// Paths that lead nowhere, as those of processes that just ended, are passed over.
func Search(paths []string, cookies []uint64) map[uint64]*Namespace {
	found := map[uint64]*Namespace{}
	seen := map[uint64]bool{}
	for _, path := range paths {
		if inode, err := InodeAt(path); err != nil || seen[inode] {
			continue
		}
		ns, err := Open(path)
		if err != nil {
			continue
		}
		seen[ns.inode] = true
		if cookie, err := ns.Cookie(); err == nil && slices.Contains(cookies, cookie) && found[cookie] == nil {
			found[cookie] = ns
		} else {
			_ = ns.Close()
		}
		if len(found) == len(cookies) {
			break
		}
	}
	return found
}
