package e2e

import (
	"errors"
	"slices"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/btf"

	"egress-guard/tests/rig"
)

// A probe that failed by mistake would show only in the benchmarks.
func TestTheProgramsCastWhereTheKernelCan(t *testing.T) {
	t.Parallel()
	kernel, err := btf.LoadKernelSpec()
	rig.Check(t, err)
	var cast *btf.Func
	var once *btf.Struct // a type that is described twice is an error too
	can := errors.Join(kernel.TypeByName("bpf_rdonly_cast", &cast), kernel.TypeByName("tcp_sock", &once), kernel.TypeByName("sk_buff", &once)) == nil

	var told []string
	for _, info := range rig.NewNode(t).Start().ProgramInfos() {
		maps, _ := info.MapIDs()
		for _, id := range maps {
			if value := constantIn(t, id, "has_cast"); value != nil {
				rig.Equal(t, info.Name+" casts", value[0] != 0, can)
				told = append(told, info.Name)
			}
		}
	}
	if !slices.Contains(told, "on_egress") || !slices.Contains(told, "on_arrival") {
		t.Errorf("only %v have has_cast", told)
	}
}

// constantIn returns nil unless the map holds a program's constants, and that is among them.
func constantIn(t *testing.T, id ebpf.MapID, name string) []byte {
	m, err := ebpf.NewMapFromID(id)
	rig.Check(t, err)
	defer m.Close()
	if info, err := m.Info(); err != nil || info.Name != ".rodata" {
		return nil
	}
	handle, err := m.Handle()
	rig.Check(t, err)
	defer handle.Close()
	types, err := handle.Spec(nil)
	rig.Check(t, err)
	var section *btf.Datasec
	rig.Check(t, types.TypeByName(".rodata", &section))
	values, err := m.LookupBytes(uint32(0))
	rig.Check(t, err)
	for _, v := range section.Vars {
		if v.Type.TypeName() == name {
			return values[v.Offset:][:v.Size]
		}
	}
	return nil
}
