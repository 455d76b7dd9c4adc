package agent

import (
	"context"
	"slices"
	"sync"
)

// A crew is the agent's goroutines and the parts that they use. It sees to it
// that no part is closed while one of them still runs.
type crew struct {
	// work ends when the crew is closed. It outlives the signal to stop, because
	// a drain needs all parts running.
	work    context.Context
	endWork context.CancelFunc
	running sync.WaitGroup
	failed  chan error // has the first failure
	undo    []func()   // in the order of building
}

func newCrew() *crew {
	c := &crew{failed: make(chan error, 1)}
	c.work, c.endWork = context.WithCancel(context.Background())
	return c
}

// background starts a goroutine, which must return soon after c.work ends.
func (c *crew) background(run func()) { c.running.Go(run) }

// spawn is background for a goroutine whose error stops the agent.
func (c *crew) spawn(run func() error) {
	c.background(func() {
		if err := run(); err != nil {
			c.fail(err)
		}
	})
}

// fail stops the agent as a signal would.
func (c *crew) fail(err error) {
	select {
	case c.failed <- err:
	default:
	}
}

// onClose notes how to close a part that has just been built.
func (c *crew) onClose(undo func()) { c.undo = append(c.undo, undo) }

// stop ends the goroutines, and waits for them.
func (c *crew) stop() {
	c.endWork()
	c.running.Wait()
}

// close stops the goroutines, and then closes each part before those that it was
// built on.
func (c *crew) close() {
	c.stop()
	for _, undo := range slices.Backward(c.undo) {
		undo()
	}
}
