package gate

import (
	"errors"
	"fmt"
	"sync"

	"golang.org/x/sys/unix"

	"egress-guard/loader"
)

var errNoDescriptors = errors.New("the function has had its share of the agent's descriptors")

// quota keeps one function's relayed connections from crowding out the others'.
type quota struct {
	capacity int // for all functions together; it follows from the limit on descriptors

	mu        sync.Mutex
	total     int
	functions map[string]int
}

func newQuota() (*quota, error) {
	var files unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &files); err != nil {
		return nil, fmt.Errorf("read the limit on descriptors: %w", err)
	}
	// A connection takes two. An eighth is kept for namespaces, pipes and files.
	capacity := int(min(files.Cur, 1<<30) * 7 / 8 / 2)
	return &quota{capacity: min(capacity, loader.MaxRelays), functions: map[string]int{}}, nil
}

// take admits one more connection. A function may have three quarters of what the others leave.
func (q *quota) take(function string) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.functions[function] >= 3*(q.capacity-q.total) {
		return false
	}
	q.functions[function]++
	q.total++
	return true
}

func (q *quota) giveBack(function string) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.total--
	q.functions[function]--
	if q.functions[function] == 0 {
		delete(q.functions, function)
	}
}

// idle reports whether all has been given back.
func (q *quota) idle() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.total == 0
}
