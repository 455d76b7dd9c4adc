package loader

import (
	"fmt"
	"path/filepath"

	"github.com/cilium/ebpf/link"
)

// AttachedCgroup returns the id of the cgroup that some agent's programs are attached
// to. It is 0 if there are none, or if that cgroup has been removed.
func (s State) AttachedCgroup() (uint64, error) {
	pins, _ := filepath.Glob(filepath.Join(s.bpffs(), "*", gateProgOnEgress))
	if len(pins) == 0 {
		return 0, nil
	}
	l, err := link.LoadPinnedLink(pins[0], nil)
	if err != nil {
		return 0, fmt.Errorf("open %s: %w", pins[0], err)
	}
	defer l.Close()
	info, err := l.Info()
	if err != nil {
		return 0, fmt.Errorf("read %s: %w", pins[0], err)
	}
	return info.Cgroup().CgroupId, nil
}
