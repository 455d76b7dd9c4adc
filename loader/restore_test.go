package loader

import (
	"os"
	"slices"
	"sync"
	"testing"

	"egress-guard/userspace/linux/disk"
)

func TestTwoAgentsCanWriteOneRecordAtOnce(t *testing.T) {
	state := State(t.TempDir())
	file := state.undoFile(7)

	// The records differ in length, so that a mix of the two is not valid JSON.
	var agents sync.WaitGroup
	for _, qdiscs := range [][]int{{1}, {1, 2, 3, 4, 5, 6, 7, 8}} {
		agents.Go(func() {
			for round := range 100 {
				err := file.update(func(r *undoList) { r.Qdiscs = append(slices.Clone(qdiscs), round) })
				if err != nil {
					t.Errorf("round %d: %v", round, err)
					return
				}
			}
		})
	}
	agents.Wait()
	disk.State.Flush()

	if r, raw, err := file.read(); err != nil || !slices.Contains(r.Qdiscs, 99) {
		t.Errorf("the record is %q (%v), want the last one of either agent", raw, err)
	}
	if files, err := os.ReadDir(state.undoDir()); err != nil || len(files) != 1 {
		t.Errorf("the directory holds %v (%v), want only the record", files, err)
	}
}
