package loader

import (
	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/rlimit"
)

// Probe reports whether the kernel accepts the programs. It attaches
// and pins nothing.
func Probe() error {
	if err := rlimit.RemoveMemlock(); err != nil {
		return err
	}
	spec, err := configure(DefaultMark, 1)
	if err != nil {
		return err
	}
	for _, m := range spec.Maps {
		m.Pinning = ebpf.PinNone
	}
	collection, err := ebpf.NewCollection(spec)
	if err != nil {
		return err
	}
	collection.Close()
	return nil
}
