package loader

import (
	"errors"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/btf"
)

// castFunc spares each packet some calls of helpers. It needs Linux 6.2, and the JIT.
const castFunc = "bpf_rdonly_cast"

// casts has the kernel's ids of the types that the programs cast to. With the zero value
// they call helpers instead.
type casts struct{ tcpSock, skBuff btf.TypeID }

// probeCasts returns the zero value unless the running kernel takes the casts.
func probeCasts(kernelTypes *btf.Cache) casts {
	kernel, err := kernelTypes.Kernel()
	if err != nil {
		return casts{}
	}
	found := findCasts(kernel)
	if found == (casts{}) {
		return found
	}
	var probe struct {
		Program *ebpf.Program `ebpf:"try_cast"`
	}
	spec, err := loadGate()
	if err != nil || found.apply(spec) != nil || spec.LoadAndAssign(&probe, &ebpf.CollectionOptions{Cache: kernelTypes}) != nil {
		return casts{}
	}
	probe.Program.Close()
	return found
}

// findCasts returns the zero value unless the kernel describes the function and each type just once.
func findCasts(kernel *btf.Spec) casts {
	var (
		cast            *btf.Func
		tcpSock, skBuff *btf.Struct
	)
	if errors.Join(kernel.TypeByName(castFunc, &cast), kernel.TypeByName("tcp_sock", &tcpSock), kernel.TypeByName("sk_buff", &skBuff)) != nil {
		return casts{}
	}
	var found casts
	found.tcpSock, _ = kernel.TypeID(tcpSock) // cannot fail for a type of its own
	found.skBuff, _ = kernel.TypeID(skBuff)
	return found
}

// apply tells the programs whether to cast. A kernel that cannot would reject even a call
// that is never reached, so those are taken out.
func (c casts) apply(spec *ebpf.CollectionSpec) error {
	enabled := c != casts{}
	for _, program := range spec.Programs {
		for i, ins := range program.Instructions {
			if !enabled && ins.Reference() == castFunc {
				program.Instructions[i] = asm.Mov.Imm(asm.R0, 0)
			}
		}
	}
	return errors.Join(
		spec.Variables[gateVarHasCast].Set(enabled),
		spec.Variables[gateVarTcpSockId].Set(c.tcpSock),
		spec.Variables[gateVarSkBuffId].Set(c.skBuff),
	)
}
