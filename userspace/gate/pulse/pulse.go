// Package pulse gives the kernel a heartbeat for as long as the gate makes progress.
//
// Without one, the kernel stops waiting for the agent, and onAgentDown applies. So
// the beat must end when the gate is stuck, although timers still run. And it must
// not end when the gate is only busy, or a flood would be a way past the budgets.
//
// The pulse is woken by a timer, so it nearly always runs ahead of the goroutines that wait
// for the CPU, and can see that many are waiting. Now and then it has to wait too. So while
// many are waiting, each beat lasts longer, by the time that they could all take.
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
	// turn is how long the runtime lets one goroutine run while others wait.
	turn = 10 * time.Millisecond
	// maxLeeway bounds what a crowd adds to a beat.
	maxLeeway = time.Minute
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
	last    time.Time    // of the last beat; belongs to Run
	until   atomic.Int64 // when that runs out, since began
	ended   atomic.Bool
}

// New returns a Pulse that has beaten once.
func New(options Options) *Pulse {
	sample := []metrics.Sample{{Name: "/sched/goroutines/runnable:goroutines"}}
	p := &Pulse{Options: options, began: time.Now(), queued: func() uint64 {
		metrics.Read(sample)
		return sample[0].Value.Uint64()
	}}
	p.beat(p.began, 0)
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
	ticker := time.NewTicker(p.Timeout / beatsPerTimeout)
	defer ticker.Stop()
	for ctx.Err() == nil {
		p.Prod()
		select {
		case <-ctx.Done():
		case <-ticker.C:
			p.look()
		}
	}
}

func (p *Pulse) look() {
	switch leeway, now := p.leeway(), time.Now(); {
	case p.overdue(now):
		p.Recover()
		silence := time.Since(p.last)
		p.beat(time.Now(), leeway)
		p.stalls.Add(1)
		p.Recovered(silence)
	case p.stepped.Swap(false), leeway > 0: // in a crowd, the gate waits for its turn
		p.beat(now, leeway)
	}
}

// leeway returns how long a goroutine may have to queue, or 0 if there is no crowd.
func (p *Pulse) leeway() time.Duration {
	if queued := p.queued(); queued >= crowd {
		return min(time.Duration(queued)*turn, maxLeeway)
	}
	return 0
}

func (p *Pulse) beat(now time.Time, leeway time.Duration) {
	until := now.Add(p.Timeout + leeway)
	p.Beat(until)
	p.last = now
	p.until.Store(int64(until.Sub(p.began)))
}

func (p *Pulse) overdue(now time.Time) bool { return now.Sub(p.began) >= time.Duration(p.until.Load()) }

// Stalled reports whether a beat is overdue. After Run, none is due.
func (p *Pulse) Stalled() bool { return !p.ended.Load() && p.overdue(time.Now()) }

// Stalls returns how many stalls have ended.
func (p *Pulse) Stalls() uint64 { return p.stalls.Load() }
