//go:build bench

package bench

import (
	"math/rand/v2"
	"os/exec"
	"reflect"
	"slices"
	"strings"
	"syscall"
	"time"

	"egress-guard/tests/rig"
)

// A shared machine changes its speed from one second to the next, by more than the
// differences that are measured here. So the loads that are compared run at the same
// time, and take short turns.
const (
	turnLength = 100 * time.Millisecond
	// turnGap ends each turn. In it the requests that were in flight are served.
	turnGap = 10 * time.Millisecond
)

// A runner is a load program that takes turns with others.
type runner struct {
	client  *rig.Function
	command []string

	process *rig.Process
	out     strings.Builder // kept from the rig, which would print it after any failure
	stopped time.Time

	paused time.Duration
	share  float64 // of the time in which all runners were alive, the part in which it ran
	// These are the seconds for which the two CPUs were busy in its turns. They include
	// the kernel's work, which no process owns.
	proxyBusy, loadBusy float64
}

// inTurns runs programs that end by themselves after about the given seconds.
func (b *bench) inTurns(seconds int, runners ...*runner) {
	// Work that an agent puts off falls into the next turn, so that must not always be the same runner's.
	runners = slices.Clone(runners)
	rand.Shuffle(len(runners), reflect.Swapper(runners))
	alive := func(r *runner) bool { return r.process == nil || r.process.Running() }
	began, ran := time.Now(), make([]time.Duration, len(runners))
	for turn := 0; slices.ContainsFunc(runners, alive); turn++ {
		i := turn % len(runners)
		ran[i] += b.takeTurn(runners[i], began.Add(time.Duration(turn+1)*turnLength))
		if i == len(runners)-1 && time.Since(began) < time.Duration(seconds)*time.Second {
			for i, r := range runners {
				r.share = float64(ran[i]) / float64(time.Since(began))
			}
		}
		if time.Since(began) > time.Duration(seconds)*time.Second+rig.Patience {
			b.t.Fatalf("%s does not end", runners[i].command[0])
		}
	}
	for _, r := range runners {
		if r.process.Wait().Code != 0 {
			b.t.Fatalf("%s failed:\n%s", r.command[0], &r.out)
		}
	}
}

func (b *bench) takeTurn(r *runner, end time.Time) (ran time.Duration) {
	proxyBusy, loadBusy := b.busy(func() {
		if r.process == nil {
			cmd := exec.Command(r.command[0], r.command[1:]...)
			cmd.Stdout, cmd.Stderr = &r.out, &r.out
			r.process = r.client.Spawn(cmd)
		} else if r.signal(syscall.SIGCONT) {
			r.paused += time.Since(r.stopped)
		}
		began := time.Now()
		time.Sleep(time.Until(end.Add(-turnGap)))
		r.signal(syscall.SIGSTOP)
		r.stopped, ran = time.Now(), time.Since(began)
		time.Sleep(time.Until(end))
	})
	r.proxyBusy, r.loadBusy = r.proxyBusy+proxyBusy, r.loadBusy+loadBusy
	return ran
}

// signal reports false if the program has ended.
func (r *runner) signal(signal syscall.Signal) bool {
	return r.process.Running() && syscall.Kill(r.process.PID, signal) == nil
}
