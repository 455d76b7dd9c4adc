package rush

import (
	"errors"
	"fmt"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// Batch moves the threads of this process to SCHED_BATCH, and returns how to move them back. It
// does nothing if the operator has chosen a policy.
func Batch() (undo func() error, _ error) {
	if attr, err := unix.SchedGetAttr(os.Getpid(), 0); err != nil || attr.Policy != unix.SCHED_NORMAL {
		return func() error { return nil }, err
	}
	return func() error { return moveAll(unix.SCHED_BATCH, unix.SCHED_NORMAL) }, moveAll(unix.SCHED_NORMAL, unix.SCHED_BATCH)
}

func moveAll(from, to uint32) error {
	// A new thread takes after the one that made it, which may not have been moved by then.
	for again := true; again; {
		threads, err := os.ReadDir("/proc/self/task")
		if err != nil {
			return err
		}
		again = false
		for _, thread := range threads {
			id, _ := strconv.Atoi(thread.Name())
			moved, err := move(id, from, to)
			if err != nil && !errors.Is(err, unix.ESRCH) {
				return fmt.Errorf("schedule thread %d: %w", id, err)
			}
			again = again || moved
		}
	}
	return nil
}

func move(thread int, from, to uint32) (moved bool, _ error) {
	// Under the /proc of another PID namespace, the number may be that of a stranger.
	if err := unix.Tgkill(os.Getpid(), thread, 0); err != nil {
		return false, err
	}
	attr, err := unix.SchedGetAttr(thread, 0)
	if err != nil || attr.Policy != from {
		return false, err
	}
	err = unix.SchedSetAttr(thread, &unix.SchedAttr{Policy: to, Nice: attr.Nice, Flags: attr.Flags}, 0)
	return err == nil, err
}
