package loader

import (
	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/btf"
)

// canCast reports whether the kernel takes bpf_rdonly_cast, which spares each packet some calls
// of helpers. That needs Linux 6.2, and the JIT.
func canCast(kernelTypes *btf.Cache) bool {
	// To miss it while loading would take a search through every module.
	var cast *btf.Func
	if kernel, err := kernelTypes.Kernel(); err != nil || kernel.TypeByName("bpf_rdonly_cast", &cast) != nil {
		return false
	}
	spec, err := loadGate()
	if err != nil {
		return false
	}
	var probe struct {
		Program *ebpf.Program `ebpf:"try_cast"`
	}
	return spec.LoadAndAssign(&probe, &ebpf.CollectionOptions{Cache: kernelTypes}) == nil && probe.Program.Close() == nil
}

// setCasts tells the programs whether to cast. A kernel that cannot would reject even a call
// that is never reached, so those are taken out.
func setCasts(spec *ebpf.CollectionSpec, casts bool) error {
	for _, program := range spec.Programs {
		for i, ins := range program.Instructions {
			if !casts && ins.IsKfuncCall() {
				program.Instructions[i] = asm.Mov.Imm(asm.R0, 0)
			}
		}
	}
	return spec.Variables[gateVarHasCast].Set(casts)
}
