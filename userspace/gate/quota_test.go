package gate

import "testing"

func fill(q *quota, function string) (admitted int) {
	for q.take(function) {
		admitted++
	}
	return admitted
}

func TestEachGreedyFunctionLeavesRoomForTheNext(t *testing.T) {
	q := &quota{capacity: 1024, functions: map[string]int{}}
	for i, want := range []int{768, 192, 48, 12} {
		if got := fill(q, string(rune('a'+i))); got != want {
			t.Errorf("function %d got %d connections, want %d", i, got, want)
		}
	}
}

func TestAQuotaIsGivenBack(t *testing.T) {
	q := &quota{capacity: 1024, functions: map[string]int{}}
	admitted := fill(q, "a")
	for range admitted {
		q.giveBack("a")
	}
	if !q.idle() || len(q.functions) != 0 {
		t.Errorf("left: %d connections of %v", q.total, q.functions)
	}
	if again := fill(q, "a"); again != admitted {
		t.Errorf("got %d connections the second time, and %d the first", again, admitted)
	}
}
