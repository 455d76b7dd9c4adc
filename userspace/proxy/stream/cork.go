package stream

import (
	"sync"
	"sync/atomic"
)

// maxOwed is the most that a corked socket keeps back.
const maxOwed = 4 << 10

var owedBuffers = sync.Pool{New: func() any { return new([maxOwed]byte) }}

// A cork keeps a socket's short writes back until the end of a round. The kernel's code for
// sending pushes other code out of the CPU's caches, so it is best run many times in a row.
type cork struct {
	on   atomic.Bool // whoever sets it must later call uncork
	owes atomic.Bool // Write may have accepted bytes that are not sent
	// lost says why those never will be. No later ones are sent.
	lost atomic.Pointer[error]

	owed []byte // belongs to the socket's writeMu
}

// keep reports whether it has taken p, to be sent later. It needs writeMu.
func (c *cork) keep(p []byte) bool {
	if !c.on.Load() || c.lost.Load() != nil || len(c.owed)+len(p) > maxOwed {
		return false
	}
	// In this order, either uncork sees the debt or this sees the cork gone.
	if c.owes.Store(true); !c.on.Load() {
		return false
	}
	if c.owed == nil {
		c.owed = owedBuffers.Get().(*[maxOwed]byte)[:0]
	}
	c.owed = append(c.owed, p...)
	return true
}

// uncork sends what was kept back, and never waits. If it reports false, settle must follow.
func (s *socket) uncork() (sent bool) {
	if s.cork.on.Store(false); !s.cork.owes.Load() {
		return true
	}
	if !s.writeMu.TryLock() {
		return false
	}
	defer s.writeMu.Unlock()
	return s.sendOwed(s.sendOnceFunc) == nil && s.cork.owed == nil
}

// settle is uncork that waits until all is sent, or lost.
func (s *socket) settle() error {
	if s.cork.on.Store(false); !s.cork.owes.Load() {
		return nil
	}
	s.writeMu.Lock()
	defer s.writeMu.Unlock()
	return s.sendOwed(s.sendFunc)
}

// sendOwed must come before any other write. It needs writeMu.
func (s *socket) sendOwed(send func(fd uintptr) bool) error {
	c := &s.cork
	if !c.owes.Load() {
		return nil
	}
	if lost := c.lost.Load(); lost != nil {
		return *lost
	}
	if c.owed != nil {
		n, err := s.write(c.owed, send)
		if n < len(c.owed) && err == nil {
			c.owed = c.owed[:copy(c.owed, c.owed[n:])]
			return nil
		}
		owedBuffers.Put((*[maxOwed]byte)(c.owed[:maxOwed]))
		if c.owed = nil; err != nil {
			c.lost.Store(new(err)) // a copy, so that err itself stays off the heap
			return err
		}
	}
	c.owes.Store(false)
	return nil
}
