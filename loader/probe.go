package loader

import (
	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/btf"
	"github.com/cilium/ebpf/rlimit"
)

// KernelNeeded is for messages. Nothing is decided by a kernel's version. The JIT
// for arm64 has had the atomic exchanges only since 5.18.
const KernelNeeded = "a kernel with BTF and the features of Linux 5.15, or on arm64 of 5.18"

// Probe reports whether the kernel accepts the programs. It attaches
// and pins nothing.
func Probe() error {
	if err := rlimit.RemoveMemlock(); err != nil {
		return err
	}
	casts := probeCasts(btf.NewCache())
	gate, err := configure(DefaultMark, 1, casts)
	if err != nil {
		return err
	}
	arrivals, err := configureArrivals(casts)
	if err != nil {
		return err
	}
	for _, spec := range []*ebpf.CollectionSpec{gate, arrivals} {
		for _, m := range spec.Maps {
			m.Pinning = ebpf.PinNone
		}
		collection, err := ebpf.NewCollection(spec)
		if err != nil {
			return err
		}
		collection.Close()
	}
	return nil
}

// ProbeNotrack reports whether the kernel accepts the nftables rules. It leaves them in the
// calling thread's namespace, which should be one made for this.
func ProbeNotrack() error { return installNotrack(DefaultMark, true, false, true) }
