package store

import (
	"context"
	"errors"
	"runtime"
	"time"

	"github.com/valkey-io/valkey-go"
)

// deadlineTicks is well above the number of times that a charge changes goroutines
// on its way to the server and back.
const deadlineTicks = 20

var errNoAnswer = errors.New("no answer")

// A deadline ends a wait for the server, and leaves this process's own delays out.
// It counts the ticks that it sees, and does not read the clock. A process that is
// frozen or starved misses ticks, and so has time left to read an answer that came
// long ago. Each tick still counts, so a dead server is found out under any load.
type deadline struct {
	ctx    context.Context // ends at stop
	cancel context.CancelFunc
	ticker *time.Ticker
	left   int
}

func newDeadline(timeout time.Duration) *deadline {
	// The client has a faster path for a lone command, if its context has a deadline.
	ctx, cancel := context.WithTimeout(context.Background(), timeout+time.Hour)
	return &deadline{ctx, cancel, time.NewTicker(max(timeout/deadlineTicks, 1)), deadlineTicks}
}

func (d *deadline) stop() {
	d.ticker.Stop()
	d.cancel()
}

// await returns the next result, or errNoAnswer.
func (d *deadline) await(results <-chan valkey.ValkeyResult) (valkey.ValkeyResult, error) {
	for d.left > 0 || len(results) > 0 {
		select {
		case result := <-results:
			return result, nil
		case <-d.ticker.C:
			d.left--
			// A timer wakes its goroutine ahead of others. This goes to the back of
			// the queue, where the goroutine that reads the answer has to wait too.
			runtime.Gosched()
		}
	}
	return valkey.ValkeyResult{}, errNoAnswer
}
