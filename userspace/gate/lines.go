package gate

import (
	"slices"
	"sync"
	"unsafe"

	"egress-guard/loader"
)

const (
	// inOrderBytes is how many bytes of records are handled in the order of the ring before
	// any are lined up. That takes about a millisecond.
	inOrderBytes = 128 << 10
	// roundBytes is how many bytes of each function's line are handled in one round.
	roundBytes = 16 << 10
	// maxLinedUp bounds all lines together. Past it the ring is left to fill, and the kernel
	// limits each function's share of the ring.
	maxLinedUp = 4 << 20
	// maxSpareFrame keeps short records from being put in long frames, which maxLinedUp would not count.
	maxSpareFrame = 2 << 10
)

// lines shares the ring's reader between functions. When the ring holds more than can be
// handled in a moment, its records are sorted into a line for each function, and the
// lines are served in rounds. So one record does not wait behind a thousand of another
// function's. Each function's own records stay in order.
type lines struct {
	functionOf func(cgroup uint64) string
	handle     func(*loader.Record)

	inOrder int // bytes handled as they came, since the last round
	bytes   int // in all lines
	round   []*line
	byName  map[string]*line
	bySlot  map[uint32]string // for the record that closes a slot, which names no cgroup
}

type line struct {
	function    string
	first, last *linedUp
}

// linedUp is a copy of a record that waits in a line.
type linedUp struct {
	loader.Record
	frame []byte // the memory of its segment
	next  *linedUp
}

// spareRecords keeps a flood from making garbage, whose collection would delay everyone.
var spareRecords = sync.Pool{New: func() any { return new(linedUp) }}

func (l *line) push(r *loader.Record) {
	added := spareRecords.Get().(*linedUp)
	added.Record, added.next = *r, nil
	added.frame = added.Segment.MoveTo(added.frame)
	if l.first == nil {
		l.first = added
	} else {
		l.last.next = added
	}
	l.last = added
}

func weigh(r *loader.Record) int { return int(unsafe.Sizeof(*r)) + r.Segment.Size() }

// add takes a record that is valid only during the call.
func (ls *lines) add(r *loader.Record) {
	if ls.bytes == 0 && ls.inOrder < inOrderBytes {
		ls.inOrder += weigh(r)
		ls.handle(r)
		return
	}
	if ls.bytes == 0 {
		ls.byName, ls.bySlot = map[string]*line{}, map[uint32]string{}
	}
	function := ls.functionOf(r.Cgroup)
	switch r.Kind {
	case loader.Closed:
		function = ls.bySlot[r.Slot]
	case loader.Held, loader.Ack, loader.Copy, loader.Withheld:
		ls.bySlot[r.Slot] = function
	default:
	}
	l := ls.byName[function]
	if l == nil {
		l = &line{function: function}
		ls.byName[function], ls.round = l, append(ls.round, l)
	}
	l.push(r)
	ls.bytes += weigh(r)
}

func (ls *lines) empty() bool { return ls.bytes == 0 }
func (ls *lines) full() bool  { return ls.bytes >= maxLinedUp }

// serve handles up to roundBytes from each line.
func (ls *lines) serve() {
	ls.inOrder = 0
	ls.round = slices.DeleteFunc(ls.round, func(l *line) bool {
		for served := 0; served < roundBytes && l.first != nil; {
			r := l.first
			l.first, served, ls.bytes = r.next, served+weigh(&r.Record), ls.bytes-weigh(&r.Record)
			ls.handle(&r.Record)
			if cap(r.frame) <= maxSpareFrame {
				spareRecords.Put(r)
			}
		}
		if l.first == nil {
			delete(ls.byName, l.function)
		}
		return l.first == nil
	})
}
