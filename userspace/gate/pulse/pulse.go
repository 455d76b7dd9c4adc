// Package pulse gives the kernel a heartbeat for as long as the gate makes progress.
//
// Without one, the kernel stops waiting for the agent, and onAgentDown applies. So
// the beat must end when the gate is stuck, although timers still run. And it must
// not end when the gate is only busy, or a flood would be a way past the budgets.
//
// A goroutine that a timer wakes runs ahead of those that are queued, so a flood
// does not keep the pulse's own goroutine from looking.
package pulse

import (
	"context"
	"runtime/metrics"
	"sync/atomic"
	"time"
)

const (
	// beatsPerTimeout is how many beats in a row must be missed.
	beatsPerTimeout = 10
	// crowd is more goroutines than ever queue for the CPU in an agent that is idle.
	crowd = 16
)

// Options configure a Pulse.
type Options struct {
	// Timeout is how long a beat lasts.
	Timeout time.Duration
	// Beat tells the kernel until when to wait for the agent.
	Beat func(until time.Time)
	// Prod has the gate take a step, even if it has nothing to do. It must not wait.
	Prod func()
	// Recover is called after a stall, and the next beat follows its return.
	Recover func()
	// Recovered is told how long there was no beat.
	Recovered func(silence time.Duration)
}

// Pulse is safe for concurrent use.
type Pulse struct {
	Options
	queued func() uint64 // how many goroutines wait for the CPU

	stepped atomic.Bool
	stalls  atomic.Uint64
	began   time.Time
	last    atomic.Int64 // the last beat, since began
	ended   atomic.Bool
}

// New returns a Pulse that has beaten once.
func New(options Options) *Pulse {
	sample := []metrics.Sample{{Name: "/sched/goroutines/runnable:goroutines"}}
	p := &Pulse{Options: options, began: time.Now(), queued: func() uint64 {
		metrics.Read(sample)
		return sample[0].Value.Uint64()
	}}
	p.beat(p.began)
	return p
}

// Step notes that the gate has made progress.
func (p *Pulse) Step() {
	if !p.stepped.Load() {
		p.stepped.Store(true)
	}
}

// Run beats until ctx ends.
func (p *Pulse) Run(ctx context.Context) {
	defer p.ended.Store(true)
	// The loop allocates nothing, or in a flood it could be made to wait for the collector.
	timer := time.NewTimer(p.Timeout)
	defer timer.Stop()
	for ctx.Err() == nil {
		p.Prod()
		timer.Reset(p.Timeout / beatsPerTimeout)
		select {
		case <-ctx.Done():
		case <-timer.C:
			p.look()
		}
	}
}

func (p *Pulse) look() {
	now := time.Now()
	switch {
	case p.silence(now) >= p.Timeout:
		p.Recover()
		now = time.Now()
		silence := p.silence(now)
		p.beat(now)
		p.stalls.Add(1)
		p.Recovered(silence)
	case p.stepped.Swap(false), p.queued() >= crowd: // in a crowd, the gate waits for its turn
		p.beat(now)
	}
}

func (p *Pulse) beat(now time.Time) {
	p.Beat(now.Add(p.Timeout))
	p.last.Store(int64(now.Sub(p.began)))
}

func (p *Pulse) silence(now time.Time) time.Duration {
	return now.Sub(p.began) - time.Duration(p.last.Load())
}

// Stalled reports whether a beat is overdue. After Run, none is due.
func (p *Pulse) Stalled() bool { return !p.ended.Load() && p.silence(time.Now()) >= p.Timeout }

// Stalls returns how many stalls have ended.
func (p *Pulse) Stalls() uint64 { return p.stalls.Load() }
