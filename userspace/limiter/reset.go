package limiter

import (
	"slices"

	"egress-guard/userspace/wire/trace"
)

// A Reset says which counts to forget.
type Reset struct {
	// Trace, unless it is zero, loses its local and lifetime counts under all counters.
	Trace trace.ID
	// Function, unless it is empty, loses its global and total counts: those of one
	// Value of "per", or all of them if that is empty.
	Function, Value string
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
	if r.Function == "" {
		return forgotten
	}
	for key, counts := range t.accounts {
		if key.Function == r.Function && (r.Value == "" || key.Counter.Value == r.Value) {
			t.closeWindow(&counts.Global, Global, key.Function)
			t.closeWindow(&counts.Total, Total, key.Function)
			forgotten = append(forgotten, Charge{Function: key.Function, Counter: key.Counter})
		}
	}
	return forgotten
}
