package decide

import "sync"

// maxBacklog is how many refusals may wait to be logged.
const maxBacklog = 4096

// A backlog logs refusals in order, away from the requests that were refused.
// A line can take milliseconds, because its chain asks the kernel who listens
// where. The backlog has a goroutine only while it has work.
type backlog struct {
	log func(*refusal)

	mu      sync.Mutex
	waiting []*refusal
	emptied chan struct{} // non-nil while the goroutine runs, which closes it
}

// add never waits. It reports false if there is no room.
func (b *backlog) add(r *refusal) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.waiting) == maxBacklog {
		return false
	}
	b.waiting = append(b.waiting, r)
	if b.emptied == nil {
		b.emptied = make(chan struct{})
		go func() {
			for next := b.take(); next != nil; next = b.take() {
				b.log(next)
			}
		}()
	}
	return true
}

// take returns the oldest refusal. After nil, the goroutine must end.
func (b *backlog) take() *refusal {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.waiting) == 0 {
		close(b.emptied)
		b.waiting, b.emptied = nil, nil
		return nil
	}
	oldest := b.waiting[0]
	b.waiting[0], b.waiting = nil, b.waiting[1:]
	return oldest
}

// flush returns once the backlog is empty and its last line is written.
func (b *backlog) flush() {
	b.mu.Lock()
	emptied := b.emptied
	b.mu.Unlock()
	if emptied != nil {
		<-emptied
	}
}
