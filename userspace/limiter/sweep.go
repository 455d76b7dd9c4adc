package limiter

import (
	"context"
	"time"
)

const (
	// batch is the most entries that are removed under one hold of the lock.
	batch = 256
	// pause is the rest between batches. It is a sleep, since runtime.Gosched
	// would not let a busy scheduler poll the network; and no shorter, since a
	// timer that is due before the scheduler runs has the same effect.
	pause = 500 * time.Microsecond
	// crowdedInterval is the time between sweeps of a crowded table. There a new
	// trace may have to wait for all that has expired to be removed, which after
	// a whole interval could take seconds.
	crowdedInterval = 100 * time.Millisecond
)

// Sweep removes expired entries every interval, and gives their memory back,
// until ctx ends; and sooner while the table is crowded. interval must be positive.
func (t *Table) Sweep(ctx context.Context, interval time.Duration) {
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	often := time.NewTicker(crowdedInterval)
	defer often.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
			t.sweep(ctx)
		case <-often.C:
			if t.crowded(t.Len()) {
				t.sweep(ctx)
			}
		}
	}
}

func (t *Table) sweep(ctx context.Context) {
	t.mu.Lock()
	defer t.mu.Unlock()
	now, steps := t.now(), 0
	step := func() {
		steps++
		if steps%batch == 0 {
			t.yield()
		}
	}
	for key, a := range t.accounts {
		if a.Global.End <= now {
			t.closeWindow(&a.Global, Global, key.Function)
		}
		if a.Total.End <= now {
			t.closeWindow(&a.Total, Total, key.Function)
		}
		if *a == (account{}) {
			delete(t.accounts, key)
		}
		step()
	}
	for s := t.traces.expired(now); s != 0 && ctx.Err() == nil; s = t.traces.expired(now) {
		t.forget(s)
		step()
	}
	for t.traces.trim() {
		t.yield()
	}
}

// yield lets waiting charges have the lock, which the caller holds.
func (t *Table) yield() {
	t.mu.Unlock()
	time.Sleep(pause)
	t.mu.Lock()
}
