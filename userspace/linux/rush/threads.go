package rush

import (
	"errors"
	"fmt"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// A schedule is how the kernel treats a thread.
type schedule struct {
	policy uint32
	nice   int32
}

var (
	usual   = schedule{policy: unix.SCHED_NORMAL}
	rushing = schedule{policy: unix.SCHED_BATCH, nice: -10}
)

// Schedule moves the threads of this process into the schedule of a rush, or back. It leaves
// alone those that the operator has given a policy or a nice value.
func Schedule(rush bool) error {
	from, to := usual, rushing
	if !rush {
		from, to = to, from
	}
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

func move(thread int, from, to schedule) (moved bool, _ error) {
	// Under the /proc of another PID namespace, the number may be that of a stranger.
	if err := unix.Tgkill(os.Getpid(), thread, 0); err != nil {
		return false, err
	}
	attr, err := unix.SchedGetAttr(thread, 0)
	if err != nil || (schedule{attr.Policy, attr.Nice}) != from {
		return false, err
	}
	err = unix.SchedSetAttr(thread, &unix.SchedAttr{Policy: to.policy, Nice: to.nice, Flags: attr.Flags}, 0)
	return err == nil, err
}
