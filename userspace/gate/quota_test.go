package gate

import "testing"

func fill(q *quota, function string) (admitted int, limit string) {
	for {
		if limit = q.hold(function); limit != "" {
			return admitted, limit
		}
		q.settle(function, true)
		admitted++
	}
}

func TestEachGreedyFunctionLeavesRoomForTheNext(t *testing.T) {
	q := &quota{perFunction: 1 << 20, capacity: 1024, functions: map[string]usage{}}
	for i, want := range []int{768, 192, 48, 12} {
		if got, limit := fill(q, string(rune('a'+i))); got != want || limit != limitDescriptors {
			t.Errorf("function %d got %d connections and then %q, want %d and %q", i, got, limit, want, limitDescriptors)
		}
	}
}

func TestAQuotaIsGivenBack(t *testing.T) {
	q := &quota{perFunction: maxHeld + 1, capacity: 1 << 20, functions: map[string]usage{}}
	for range maxHeld {
		q.hold("a")
	}
	if limit := q.hold("a"); limit != limitHeld {
		t.Fatalf("one more dial met %q, want %q", limit, limitHeld)
	}
	for range maxHeld {
		q.settle("a", false)
	}
	admitted, limit := fill(q, "a")
	if admitted != q.perFunction || limit != limitConnections {
		t.Fatalf("got %d connections and then %q, want %d and %q", admitted, limit, q.perFunction, limitConnections)
	}
	for range admitted {
		q.close("a")
	}
	if q.total != 0 || len(q.functions) != 0 {
		t.Errorf("left: %d connections of %v", q.total, q.functions)
	}
}
