package memory

import "testing"

func TestOnlyASmallHeapMayDouble(t *testing.T) {
	for inUse, want := range map[uint64]int{0: 100, 16 << 20: 100, 24 << 20: 50, 40 << 20: 25, 1 << 40: 25} {
		if got := percentFor(inUse); got != want {
			t.Errorf("a heap of %d MiB may grow by %d%%, want %d%%", inUse>>20, got, want)
		}
	}
}
