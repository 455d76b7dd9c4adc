package loader

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/btf"
)

// A successor uses its predecessor's pinned maps as they are. So lines may be added to
// testdata/pinned.txt for a new map, but those of a released map never change.
func TestPinnedMapsKeepTheirLayout(t *testing.T) {
	pinned := map[string]*ebpf.MapSpec{}
	for _, load := range []func() (*ebpf.CollectionSpec, error){loadGate, loadArrivals} {
		spec, err := load()
		if err != nil {
			t.Fatal(err)
		}
		maps.Copy(pinned, spec.Maps)
	}
	var got strings.Builder
	for _, name := range slices.Sorted(maps.Keys(pinned)) {
		if m := pinned[name]; m.Pinning == ebpf.PinByName {
			fmt.Fprintf(&got, "%s: %v of %d, flags %#x\n", name, m.Type, m.MaxEntries, m.Flags)
			fmt.Fprintf(&got, "\tkey of %d bytes%s\n\tvalue of %d bytes%s\n", m.KeySize, fields(m.Key), m.ValueSize, fields(m.Value))
		}
	}
	want, err := os.ReadFile("testdata/pinned.txt")
	if err != nil {
		t.Fatal(err)
	}
	if got.String() != string(want) {
		t.Errorf("a map that changes needs a new name; the pinned maps are now:\n%s", &got)
	}
}

// fields lists a struct's fields with their offsets.
func fields(typ btf.Type) (text string) {
	if s, ok := btf.As[*btf.Struct](typ); ok {
		for _, m := range s.Members {
			text += fmt.Sprintf(" %s@%d", m.Name, m.Offset.Bytes())
		}
	}
	return text
}
