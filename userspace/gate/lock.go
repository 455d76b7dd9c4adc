package gate

import "sync"

// lock is a mutex that lets the ring's reader go ahead of the errands that wait for it. A
// flood makes thousands of errands, and every function's requests would otherwise wait for
// them all.
type lock struct{ queue, held sync.Mutex }

func (l *lock) Lock() {
	l.queue.Lock()
	defer l.queue.Unlock()
	l.held.Lock()
}

// LockAhead waits for one other caller at most, besides the holder.
func (l *lock) LockAhead() { l.held.Lock() }

func (l *lock) Unlock() { l.held.Unlock() }
