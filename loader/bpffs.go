package loader

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// EnsureBPFFS mounts a bpffs on dir unless it is one. The mount is the machine's from
// then on: other programs may pin things in it, so nothing unmounts it. From a
// container it reaches the machine only if dir is a shared mount.
func EnsureBPFFS(dir string) error {
	if isBPFFS(dir) {
		return nil
	}
	if files, err := os.ReadDir(dir); err != nil {
		return fmt.Errorf("mount a bpffs: %w", err)
	} else if len(files) > 0 {
		return fmt.Errorf("a bpffs on %s would hide the files there; give --bpffs an empty directory", dir)
	}
	if err := mountBPFFS("bpf", dir); err != nil {
		return fmt.Errorf("mount a bpffs on %s: %w", dir, err)
	}
	return nil
}

// CheckBPFFS returns an error that names the fix, unless dir is on a bpffs.
func CheckBPFFS(dir string) error {
	if !isBPFFS(dir) {
		return fmt.Errorf("%s is not a bpffs; mount one there (mount -t bpf bpf %[1]s), or leave --bpffs out", dir)
	}
	return nil
}

func isBPFFS(path string) bool {
	var stat unix.Statfs_t
	return unix.Statfs(path, &stat) == nil && stat.Type == unix.BPF_FS_MAGIC
}

func mountBPFFS(source, dir string) error {
	return unix.Mount(source, dir, "bpf", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, "mode=0700")
}
