package rig

import (
	"errors"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"
)

// SmallDisk is a file system of its own under a node's state directory.
type SmallDisk struct{ node *Node }

// SmallDisk mounts one. Call it before the first agent starts.
func (n *Node) SmallDisk() SmallDisk {
	n.t.Helper()
	Check(n.t, os.Mkdir(n.StateDir, 0o700))
	Check(n.t, unix.Mount("state", n.StateDir, "tmpfs", 0, "size=1m,mode=0700"))
	return SmallDisk{n}
}

func (d SmallDisk) filler() string { return filepath.Join(d.node.StateDir, "filler") }

// Fill leaves no room on the disk.
func (d SmallDisk) Fill() {
	d.node.t.Helper()
	if err := os.WriteFile(d.filler(), make([]byte, 2<<20), 0o600); !errors.Is(err, syscall.ENOSPC) {
		d.node.t.Fatalf("filling the state directory: %v", err)
	}
}

// Free undoes Fill.
func (d SmallDisk) Free() {
	d.node.t.Helper()
	Check(d.node.t, os.Remove(d.filler()))
}

// SetReadOnly makes the disk read-only, or writable again.
func (d SmallDisk) SetReadOnly(readOnly bool) {
	d.node.t.Helper()
	flags := uintptr(unix.MS_REMOUNT)
	if readOnly {
		flags |= unix.MS_RDONLY
	}
	Eventually(d.node.t, "no file is being written", func() bool { return unix.Mount("", d.node.StateDir, "", flags, "") == nil })
}
