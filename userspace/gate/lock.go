package gate

import "sync"

// lock is a mutex for which the ring's reader does not queue behind errands. A flood
// makes thousands of those, and every function's requests would wait for them all.
type lock struct{ queue, held sync.Mutex }

func (l *lock) Lock() {
	l.queue.Lock()
	defer l.queue.Unlock()
	l.held.Lock()
}

// LockAhead waits for one other caller at most, besides the holder.
func (l *lock) LockAhead() { l.held.Lock() }

func (l *lock) Unlock() { l.held.Unlock() }
