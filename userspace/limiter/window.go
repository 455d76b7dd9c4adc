package limiter

import (
	"math"
	"time"
)

// An instant is a reading of a table's monotonic clock.
type instant = time.Duration

// A tally counts the requests to one budget. Its fields stop at their maximum.
// They are exported, like those of window, for the hand-over.
type tally struct {
	Used   uint32 // admitted
	Demand uint32 // admitted or refused
}

// add counts one request. shared is the cluster's count, if that is known.
func (t *tally) add(admitted bool, shared int64) {
	if admitted {
		t.Used = saturate(int64(t.Used) + 1)
	} else {
		shared++
	}
	t.Demand = saturate(max(int64(t.Demand)+1, shared))
}

func saturate(n int64) uint32 {
	return uint32(min(max(n, 0), math.MaxUint32))
}

// A window is a tally that resets. The zero window is closed.
//
// A refused request opens a window too, so that the refusal is logged once and shows in the
// demand. The first admitted request then sets the window's end anew.
type window struct {
	End   instant
	Count tally
	Limit uint32 // of the last rule to use it, for ClosedWindow; 0 if unlimited
	Marks marks
}

// marks are the flags of a window. The flags of the window's trace are kept here too, to
// save room, and they stay when the window is reset.
type marks uint8

const (
	refused         marks = 1 << iota // the window has refused a request
	lifetimeRefused                   // the trace's lifetime budget has refused a request
	waiting                           // the trace's last request was told to wait
)

// set raises m, and reports whether it was down.
func (ms *marks) set(m marks) bool {
	was := *ms
	*ms |= m
	return was&m == 0
}

// A spending is how many requests a budget has admitted, and until when they count.
type spending struct {
	used  int64
	until instant
}

// spent returns what the window has admitted, which is nothing once it has ended.
func (w *window) spent(now instant) spending {
	if w.End <= now || w.Count.Used == 0 {
		return spending{until: never}
	}
	return spending{int64(w.Count.Used), w.End}
}

const never = instant(math.MaxInt64)
