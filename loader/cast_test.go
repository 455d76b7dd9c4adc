package loader

import (
	"slices"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/btf"
)

// Some builds of the kernel describe a type twice. The copies agree on all but their ids.
func TestTheProgramsFitAKernelThatDescribesItsTypesTwice(t *testing.T) {
	kernel, err := btf.LoadKernelSpec()
	must(t, err)
	builder, err := btf.NewBuilder(nil, nil)
	must(t, err)
	for _, name := range []string{"tcp_sock", "sk_buff", "sock", "net"} {
		namesakes, err := kernel.AnyTypesByName(name)
		must(t, err)
		for _, namesake := range namesakes {
			if original, ok := namesake.(*btf.Struct); ok {
				_, err := builder.Add(new(*original))
				must(t, err)
			}
		}
	}
	_, err = builder.Add(&btf.Func{Name: castFunc, Type: &btf.FuncProto{Return: &btf.Void{}}})
	must(t, err)
	twice, err := builder.Spec()
	must(t, err)

	if found := findCasts(twice); found != (casts{}) {
		t.Errorf("the programs would cast to %+v", found)
	}
	for _, load := range []func() (*ebpf.CollectionSpec, error){loadGate, loadArrivals} {
		spec, err := load()
		must(t, err)
		var relocations []*btf.CORERelocation
		for _, program := range spec.Programs {
			for _, ins := range program.Instructions {
				relocations = append(relocations, btf.CORERelocationMetadata(&ins))
			}
		}
		relocations = slices.DeleteFunc(relocations, func(r *btf.CORERelocation) bool { return r == nil })
		if len(relocations) == 0 {
			t.Fatal("the programs have no relocations")
		}
		_, err = btf.CORERelocate(relocations, []*btf.Spec{twice}, spec.ByteOrder, spec.Types.TypeID)
		must(t, err)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
