package upgrade

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// An agent that is starting or exiting holds the lock, but takes no successor.
// Claim asks it again every claimInterval.
const claimInterval = 50 * time.Millisecond

// Claim makes the state directory this agent's, or finds the agent to take it
// over from. Either way the lock is held until the file is closed. The
// predecessor is nil if no agent was running. It waits until ctx ends.
func Claim(ctx context.Context, dir string) (lock *os.File, previous *Predecessor, err error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, nil, fmt.Errorf("make the state directory: %w", err)
	}
	for {
		lock, err = Lock(dir)
		if !errors.Is(err, unix.EWOULDBLOCK) {
			return lock, nil, err
		}
		lock, previous, err = meet(ctx, dir)
		if err == nil || errors.Is(err, errProtocol) {
			return lock, previous, err
		}
		select {
		case <-ctx.Done():
			if errors.Is(ctx.Err(), context.Canceled) {
				return nil, nil, ctx.Err()
			}
			return nil, nil, fmt.Errorf("another agent holds %s and does not hand it over; stop that one, or use another --state-dir (%w)", dir, err)
		case <-time.After(claimInterval):
		}
	}
}

// Lock keeps agents away from a state directory until the file is closed. It
// fails with [unix.EWOULDBLOCK] if one is running there.
func Lock(dir string) (*os.File, error) {
	lock, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		_ = lock.Close()
		return nil, fmt.Errorf("lock %s: %w", dir, err)
	}
	return lock, nil
}
