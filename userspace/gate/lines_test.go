package gate

import (
	"slices"
	"strconv"
	"testing"

	"egress-guard/loader"
)

func TestARecordDoesNotWaitBehindAnotherFunctionsFlood(t *testing.T) {
	const flood, neighbour, count = 1, 2, 5000
	var handled []uint64
	ls := lines{
		functionOf: func(cgroup uint64) string { return strconv.FormatUint(cgroup, 10) },
		handle:     func(r *loader.Record) { handled = append(handled, r.Socket) },
	}
	for i := range uint64(count) {
		ls.add(&loader.Record{Kind: loader.Held, Cgroup: flood, Slot: uint32(i), Socket: 1 + i})
	}
	ls.add(&loader.Record{Kind: loader.Closed, Slot: count - 1, Socket: 1 + count})
	ls.add(&loader.Record{Kind: loader.Held, Cgroup: neighbour, Slot: count})

	ls.serve()
	if !slices.Contains(handled, 0) || len(handled) > count/4 {
		t.Errorf("after %d records, the neighbour's has been handled: %v", len(handled), slices.Contains(handled, 0))
	}
	for !ls.empty() {
		ls.serve()
	}
	handled = slices.DeleteFunc(handled, func(socket uint64) bool { return socket == 0 })
	if len(handled) != count+1 || !slices.IsSorted(handled) {
		t.Errorf("%d of the flood's %d records were handled; in order: %v", len(handled), count+1, slices.IsSorted(handled))
	}
}
