package agent

import (
	"context"
	"time"
)

// The agent's waits are bounded by multiples of --stall-timeout, so that one flag
// suits them all to a slow machine.
const (
	// meetingStalls bounds the wait for another agent that is starting, exiting or busy.
	meetingStalls = 15
	// stepStalls bounds the wait for a step that should take only a moment.
	stepStalls = 5
	// quietWait is how long a wait may take before it is logged.
	quietWait = time.Second
)

// await returns the context for a wait, which is logged if it takes long.
func (a *agent) await(ctx context.Context, stalls int, what string) (context.Context, context.CancelFunc) {
	return a.awaitAtMost(ctx, time.Duration(stalls)*a.StallTimeout, what)
}

func (a *agent) awaitAtMost(ctx context.Context, limit time.Duration, what string) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithTimeout(ctx, limit)
	notice := time.AfterFunc(quietWait, func() { a.Logger.Warn("waiting", "for", what, "atMost", limit.String()) })
	return ctx, func() {
		notice.Stop()
		cancel()
	}
}

// attempt runs a step that cannot be interrupted, and reports whether it has ended
// in time. If not, it is left running.
func (a *agent) attempt(stalls int, what string, step func()) bool {
	ctx, cancel := a.await(context.Background(), stalls, what)
	defer cancel()
	done := make(chan struct{})
	go func() {
		defer close(done)
		step()
	}()
	select {
	case <-done:
		return true
	case <-ctx.Done():
		a.Logger.Warn("gave up waiting", "for", what)
		return false
	}
}
