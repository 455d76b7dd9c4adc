// Package turns shares the CPU between functions.
//
// Go's scheduler is fair to goroutines, so a function with a thousand connections would
// get a thousand shares. Costly work is therefore done in turns of about a millisecond
// at most. The next turn goes to the function that has had the least time, and one CPU
// is left out of it, for the cheap work that most requests need.
package turns

import (
	"runtime"
	"slices"
	"sync"
	"time"
)

// A Line is where one function's work waits. The zero value is ready for use.
type Line struct {
	used    time.Duration
	waiting []chan struct{}
}

// A Turn is the right to compute. Its holder must not wait for anything.
type Turn struct {
	line  *Line
	began time.Time
}

// cpus is shared by all lines, and its lock guards them too.
var cpus struct {
	sync.Mutex
	running int
	lines   []*Line // those in which something waits
	// floor is what the line that was last served had used. A line that has been idle
	// starts from there: it goes first, but has saved nothing up.
	floor time.Duration
}

// Take waits for a turn, which must be ended.
func (l *Line) Take() Turn {
	procs := runtime.GOMAXPROCS(0)
	cpus.Lock()
	l.used = max(l.used, cpus.floor)
	if cpus.running < max(1, procs-1) {
		cpus.running++
		cpus.floor = l.used
		cpus.Unlock()
		return Turn{l, time.Now()}
	}
	called := make(chan struct{})
	l.waiting = append(l.waiting, called)
	if len(l.waiting) == 1 {
		cpus.lines = append(cpus.lines, l)
	}
	cpus.Unlock()
	<-called
	Pause() // or a long line would keep its CPU from the sockets
	return Turn{l, time.Now()}
}

// Age returns how long the turn has lasted.
func (t Turn) Age() time.Duration { return time.Since(t.began) }

// End passes the turn on.
func (t Turn) End() {
	used := t.Age()
	cpus.Lock()
	defer cpus.Unlock()
	t.line.used += used
	if len(cpus.lines) == 0 {
		cpus.running--
		return
	}
	least := 0
	for i, l := range cpus.lines {
		if l.used < cpus.lines[least].used {
			least = i
		}
	}
	next := cpus.lines[least]
	cpus.floor = max(cpus.floor, next.used)
	close(next.waiting[0])
	next.waiting = next.waiting[1:]
	if len(next.waiting) == 0 {
		cpus.lines = slices.Delete(cpus.lines, least, least+1)
	}
}
