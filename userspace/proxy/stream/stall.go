package stream

import (
	"errors"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// StallTime is how long a write may wait before it counts as a long stall, and
	// how long the bytes from an end that has failed wait for the other to take them.
	StallTime = time.Second

	// A long stall takes longStallCost from the allowance, or the size of its socket buffers
	// divided by kernelShare if that is more. Those buffers count as the agent's memory too,
	// and a fast transfer grows them to megabytes.
	longStallCost = 64 << 10
	kernelShare   = 4
)

var errStalled = errors.New("too many of the function's connections are not being read")

// stall is a write that waits for the far end to read.
type stall struct {
	active atomic.Bool

	mu       sync.Mutex
	timer    *time.Timer
	reserved int
}

// beginStall is called each time that a write has to wait, with the bytes that
// it holds. The goroutine that waits is the one that would notice the other
// socket fail, so a timer takes over that job.
func (s *socket) beginStall(holds int) error {
	if s.stall.active.Swap(true) {
		return nil
	}
	s.pair.measureSoon()
	s.stall.mu.Lock()
	defer s.stall.mu.Unlock()
	if s.stall.timer == nil {
		s.stall.timer = time.AfterFunc(StallTime, s.checkStall)
	} else {
		s.stall.timer.Reset(StallTime)
	}
	return s.reserveForStall(holds)
}

func (s *socket) checkStall() {
	s.stall.mu.Lock()
	hopeless := false
	if s.stall.active.Load() {
		hopeless = s.peer.failed() || s.reserveForStall(s.longStallCost()) != nil
		s.stall.timer.Reset(StallTime)
	}
	s.stall.mu.Unlock()
	if hopeless {
		s.pair.Abort()
	}
}

func (s *socket) longStallCost() int {
	return max(longStallCost, (s.peer.queued()+s.queued())/kernelShare)
}

// reserveForStall brings what the stall has reserved up to total.
func (s *socket) reserveForStall(total int) error {
	if more := total - s.stall.reserved; more > 0 {
		if !s.pair.allowance.Reserve(more) {
			return errStalled
		}
		s.stall.reserved = total
	}
	return nil
}

// endStall is called at the end of every write.
func (s *socket) endStall() {
	if !s.stall.active.Load() {
		return
	}
	s.stall.mu.Lock()
	defer s.stall.mu.Unlock()
	s.stall.active.Store(false)
	s.stall.timer.Stop()
	s.pair.allowance.Release(s.stall.reserved)
	s.stall.reserved = 0
}
