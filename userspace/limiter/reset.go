package limiter

import (
	"slices"

	"egress-guard/userspace/wire/trace"
)

// A Reset says which counts to forget.
type Reset struct {
	// Trace, unless it is zero, loses its local and lifetime counts under all counters.
	Trace trace.ID
	// Function, unless it is nil, picks the names that lose their global and total
	// counts. It is called with the table locked.
	Function func(name string) bool
}

// Forget drops counts. For each it returns a charge that would have met it, so
// that a shared store can find its own.
func (t *Table) Forget(r Reset) (forgotten []Charge) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !r.Trace.IsZero() {
		for _, counter := range slices.Clone(t.traces.counters.keys) {
			if s := t.traces.find(r.Trace, counter); s != 0 {
				t.forget(s)
				forgotten = append(forgotten, Charge{Trace: r.Trace, Counter: counter})
			}
		}
	}
	if r.Function == nil {
		return forgotten
	}
	for key, counts := range t.accounts {
		if r.Function(key.Function) {
			t.closeWindow(&counts.Global, Global, key.Function)
			t.closeWindow(&counts.Total, Total, key.Function)
			forgotten = append(forgotten, Charge{Function: key.Function, Counter: key.Counter})
		}
	}
	return forgotten
}
