package pulse

import (
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

const timeout = 2 * time.Second

// world is a gate that steps when it is prodded, unless it is stuck, and a kernel.
type world struct {
	*Pulse
	stuck  atomic.Bool
	freed  chan struct{}
	queued atomic.Uint64

	mu    sync.Mutex
	until time.Time
}

func newWorld(t *testing.T) *world {
	w := &world{freed: make(chan struct{})}
	w.Pulse = New(Options{
		Timeout: timeout,
		Beat: func(until time.Time) {
			w.mu.Lock()
			defer w.mu.Unlock()
			w.until = until
		},
		Prod: func() {
			if !w.stuck.Load() {
				w.Step()
			}
		},
		Recover:   func() { <-w.freed },
		Recovered: func(time.Duration) {},
	})
	w.Pulse.queued = w.queued.Load
	go w.Run(t.Context())
	return w
}

func (w *world) want(t *testing.T, after time.Duration, alive bool, stalls uint64) {
	t.Helper()
	time.Sleep(after)
	synctest.Wait()
	w.mu.Lock()
	defer w.mu.Unlock()
	if got := time.Now().Before(w.until); got != alive || w.Stalled() == alive || w.Stalls() != stalls {
		t.Errorf("alive to the kernel: %v, stalled: %v, stalls: %d; want alive: %v, stalls: %d", got, w.Stalled(), w.Stalls(), alive, stalls)
	}
}

func TestAStuckGateHasNoBeatUntilItHasRecovered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t)
		w.want(t, time.Hour, true, 0)

		w.stuck.Store(true)
		w.want(t, timeout, true, 0)
		w.want(t, timeout/beatsPerTimeout, false, 0)

		w.stuck.Store(false)
		w.Step()
		w.want(t, time.Hour, false, 0)

		close(w.freed)
		w.want(t, 0, true, 1)
		w.want(t, time.Hour, true, 1)
	})
}

func TestAGateThatWaitsForTheCPUIsNotStalled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t)
		defer close(w.freed)
		w.stuck.Store(true)
		w.queued.Store(500)
		w.want(t, time.Hour, true, 0)

		// The last beat in the crowd allows for a turn of each.
		w.queued.Store(crowd - 1)
		w.want(t, timeout+500*turn-1, true, 0)
		w.want(t, 1, false, 0)
	})
}

func TestTheRuntimeShowsACrowd(t *testing.T) {
	p := New(Options{Beat: func(time.Time) {}})
	var done atomic.Bool
	var spinners sync.WaitGroup
	defer spinners.Wait()
	defer done.Store(true)
	for range 1000 {
		spinners.Go(func() {
			for !done.Load() {
			}
		})
		if p.queued() >= crowd {
			return
		}
	}
	t.Errorf("%d of 1,000 busy goroutines are queued", p.queued())
}
