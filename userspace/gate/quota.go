package gate

import (
	"fmt"
	"sync"

	"golang.org/x/sys/unix"
)

// maxHeld is how many of a function's connections may wait for their dial.
const maxHeld = 1024

// The limits, as the metrics name them.
const (
	limitHeld        = "held_connections"
	limitConnections = "connections"
	limitDescriptors = "descriptors"
)

// quota keeps one function's connections from crowding out the others'.
type quota struct {
	perFunction int
	capacity    int // of all functions, by the limit on descriptors

	mu        sync.Mutex
	total     int
	functions map[string]usage
}

type usage struct{ held, open int } // open includes held

func newQuota(perFunction int) (*quota, error) {
	var files unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &files); err != nil {
		return nil, fmt.Errorf("read the limit on descriptors: %w", err)
	}
	// A connection takes two. An eighth is kept for namespaces, pipes and files.
	capacity := min(files.Cur, 1<<30) * 7 / 8 / 2
	return &quota{perFunction: perFunction, capacity: int(capacity), functions: map[string]usage{}}, nil
}

// hold admits a new connection, or names the limit that it is past.
func (q *quota) hold(function string) (limit string) {
	q.mu.Lock()
	defer q.mu.Unlock()
	u := q.functions[function]
	switch {
	case u.held >= maxHeld:
		return limitHeld
	case u.open >= q.perFunction:
		return limitConnections
	case u.open >= 3*(q.capacity-q.total): // it may take three quarters of what the others leave
		return limitDescriptors
	}
	q.add(function, 1, 1)
	return ""
}

// settle ends a hold. A connection that is relayed counts until close.
func (q *quota) settle(function string, relayed bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if relayed {
		q.add(function, -1, 0)
	} else {
		q.add(function, -1, -1)
	}
}

func (q *quota) close(function string) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.add(function, 0, -1)
}

func (q *quota) add(function string, held, open int) {
	u := q.functions[function]
	u.held += held
	u.open += open
	q.total += open
	if q.functions[function] = u; u.open == 0 {
		delete(q.functions, function)
	}
}

func (q *quota) used(function string) int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.functions[function].open
}
