package agent

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// mountBPFFS mounts a bpffs on dir unless it is one. The mount is the machine's from
// then on: other programs may pin things in it, so nothing unmounts it. From a
// container it reaches the machine only if dir is a shared mount.
func mountBPFFS(dir string) error {
	var stat unix.Statfs_t
	if unix.Statfs(dir, &stat) == nil && stat.Type == unix.BPF_FS_MAGIC {
		return nil
	}
	if files, err := os.ReadDir(dir); err != nil {
		return fmt.Errorf("mount a bpffs: %w", err)
	} else if len(files) > 0 {
		return fmt.Errorf("a bpffs on %s would hide the files there; give --bpffs an empty directory", dir)
	}
	if err := unix.Mount("bpf", dir, "bpf", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, "mode=0700"); err != nil {
		return fmt.Errorf("mount a bpffs on %s: %w", dir, err)
	}
	return nil
}
