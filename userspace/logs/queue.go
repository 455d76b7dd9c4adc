package logs

import (
	"io"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// maxQueued bounds the bytes that wait to be written.
	maxQueued = 1 << 20
	// Flush waits for flushLooks times flushPause. Unlike one deadline, that does not
	// run out while the process gets no CPU.
	flushLooks = 20
	flushPause = 50 * time.Millisecond
)

// A Queue stands before a writer that may block, such as a pipe that nobody reads.
// It takes each line at once, and drops it whole if too many are waiting. It is safe
// for concurrent use, and has a goroutine only while it has work.
type Queue struct {
	out     io.Writer
	dropped atomic.Uint64

	mu      sync.Mutex
	lines   []string
	bytes   int
	emptied chan struct{} // non-nil while the goroutine runs, which closes it
}

// NewQueue returns a Queue that writes to out.
func NewQueue(out io.Writer) *Queue { return &Queue{out: out} }

// Write takes one line. It never waits, and never fails.
func (q *Queue) Write(line []byte) (int, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.bytes+len(line) > maxQueued {
		q.dropped.Add(1)
		return len(line), nil
	}
	q.lines, q.bytes = append(q.lines, string(line)), q.bytes+len(line)
	if q.emptied == nil {
		q.emptied = make(chan struct{})
		go q.writeAll()
	}
	return len(line), nil
}

func (q *Queue) writeAll() {
	for line, ok := q.take(); ok; line, ok = q.take() {
		if _, err := io.WriteString(q.out, line); err != nil {
			q.dropped.Add(1)
		}
	}
}

// take returns the oldest line. If there is none, the goroutine must end.
func (q *Queue) take() (line string, ok bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.lines) == 0 {
		close(q.emptied)
		q.lines, q.emptied = nil, nil
		return "", false
	}
	line, q.lines[0] = q.lines[0], ""
	q.lines, q.bytes = q.lines[1:], q.bytes-len(line)
	return line, true
}

// Dropped returns how many lines found no room, or could not be written.
func (q *Queue) Dropped() uint64 { return q.dropped.Load() }

// Flush returns once all lines are written, or after a second.
func (q *Queue) Flush() {
	q.mu.Lock()
	emptied := q.emptied
	q.mu.Unlock()
	for looks := 0; emptied != nil && looks < flushLooks; looks++ {
		select {
		case <-emptied:
			return
		case <-time.After(flushPause):
		}
	}
}
