// Package rush has the kernel run the agent in long stretches while requests pour in.
//
// When no CPU is idle, a task that is woken takes the CPU from the task that woke it. So the
// agent interrupts a function for each request, and both handle one message at a time, with cold
// caches.
//
// In a rush the agent's threads run under SCHED_BATCH, so that they interrupt nobody. Their share
// of the CPU stays the same. The price is that a request may wait some milliseconds for a busy
// CPU, and that is why it is done only in a rush. While a CPU is idle, it changes nothing.
package rush

import (
	"context"
	"errors"
	"sync/atomic"
	"time"
)

const (
	// It is a rush when so many requests come within so short a time: about 5,000 a second.
	rushRequests = 256
	rushTime     = 50 * time.Millisecond
	// calmTime is how long that must not have happened for the rush to be over.
	calmTime = time.Second
)

// A Gauge tells a rush by the requests that it counts. It is safe for concurrent use.
type Gauge struct {
	began    time.Time
	requests atomic.Uint64
	marked   atomic.Int64 // when the count was last a multiple of rushRequests, since began
	rushed   chan struct{}
}

// NewGauge returns a Gauge that has counted nothing.
func NewGauge() *Gauge { return &Gauge{began: time.Now(), rushed: make(chan struct{}, 1)} }

// Count counts a request. It never waits.
func (g *Gauge) Count() {
	if g.requests.Add(1)%rushRequests != 0 {
		return
	}
	now := int64(time.Since(g.began))
	if took := now - g.marked.Swap(now); took < int64(rushTime) {
		select {
		case g.rushed <- struct{}{}:
		default:
		}
	}
}

// Follow calls begin when a rush begins, and the result when it ends, until ctx ends or either fails.
func (g *Gauge) Follow(ctx context.Context, begin func() (end func() error, _ error)) error {
	for ctx.Err() == nil {
		select {
		case <-ctx.Done():
			return nil
		case <-g.rushed:
		}
		end, err := begin()
		if err == nil {
			g.awaitCalm(ctx)
		}
		if err := errors.Join(err, end()); err != nil {
			return err
		}
	}
	return nil
}

func (g *Gauge) awaitCalm(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(calmTime):
		}
		select {
		case <-g.rushed:
		default:
			return
		}
	}
}
