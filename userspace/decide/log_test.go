package decide

import (
	"fmt"
	"testing"
	"testing/synctest"

	"egress-guard/userspace/decide/callgraph"
	"egress-guard/userspace/wire/trace"
)

// stallListeners makes every question about listeners wait for resume. The
// answer is always yes.
func (w *world) stallListeners() (resume func()) {
	resumed := make(chan struct{})
	w.chains = callgraph.New(func(_, _, _ string) bool {
		<-resumed
		return true
	})
	return func() { close(resumed) }
}

func TestARefusalDoesNotWaitForItsLogLine(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, 10)
		resume := w.stallListeners()
		c := w.caller("a", "local: 3, global: 0")
		equal(t, "forwarded", forwarded(c, 9, trace.ID{1}), 3)
		equal(t, "reported", w.reported, []string{"/fn/a local"})

		resume()
		equal(t, "lines with the chain as it was at the refusal", w.lines(`chain="a → a, 4 times"`), 1)
	})
}

func TestRefusalsPastTheBacklogAreCountedInTheNextLine(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, 2*maxBacklog)
		resume := w.stallListeners()
		const budget = "local: 0, global: 0"
		// One line is being written, and the others fill the backlog.
		for i := range 1 + maxBacklog {
			forwarded(w.caller(fmt.Sprint(i/refusalLogBurst), budget), 1, trace.ID{1, byte(i), byte(i >> 8)})
			synctest.Wait()
		}
		late := w.caller("late", budget)
		forwarded(late, 1, trace.ID{2})
		forwarded(late, 1, trace.ID{3})

		resume()
		equal(t, "lines", w.lines("request refused"), 1+maxBacklog)
		forwarded(late, 1, trace.ID{4})
		equal(t, "lines that count the dropped ones", w.lines("lines_dropped=2"), 1)
	})
}
