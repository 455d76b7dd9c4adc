package loader

import (
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
)

// Linux 5.15 is the oldest that users have, and no test boots it. This keeps out
// what is plainly newer. It cannot speak for that kernel's verifier.
func TestTheProgramsNeedNothingNewerThanLinux515(t *testing.T) {
	const (
		lastHelper, lastMap, lastProgram = asm.FnTaskPtRegs, ebpf.TaskStorage, ebpf.Syscall
		probed                           = asm.FnSetRetval
	)
	for _, load := range []func() (*ebpf.CollectionSpec, error){loadGate, loadArrivals} {
		spec, err := load()
		if err != nil {
			t.Fatal(err)
		}
		if err := (casts{}).apply(spec); err != nil {
			t.Fatal(err)
		}
		for name, m := range spec.Maps {
			if m.Type > lastMap {
				t.Errorf("map %s is a %v", name, m.Type)
			}
		}
		for name, program := range spec.Programs {
			if program.Type > lastProgram {
				t.Errorf("%s is a %v", name, program.Type)
			}
			for _, ins := range program.Instructions {
				helper := asm.BuiltinFunc(ins.Constant)
				if ins.IsKfuncCall() || ins.IsBuiltinCall() && helper > lastHelper && helper != probed || isVersion4(ins) {
					t.Errorf("%s has %v", name, ins)
				}
			}
		}
	}
}

// isVersion4 reports whether an instruction is of the set that came with Linux 6.6.
func isVersion4(ins asm.Instruction) bool {
	switch op := ins.OpCode; {
	case op.Class().IsALU():
		signed := op.ALUOp() == asm.SDiv || op.ALUOp() == asm.SMod ||
			op.ALUOp() == asm.MovSX8 || op.ALUOp() == asm.MovSX16 || op.ALUOp() == asm.MovSX32
		return signed || op.Class() == asm.ALU64Class && op.ALUOp() == asm.Swap
	case op.Class().IsJump():
		return op.Class() == asm.Jump32Class && op.JumpOp() == asm.Ja
	default:
		return op.Mode() == asm.MemSXMode
	}
}
