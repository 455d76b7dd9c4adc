package decide

import (
	"slices"
	"sync"

	"egress-guard/userspace/limiter"
	"egress-guard/userspace/wire/trace"
)

// maxUnreadConnections is how many of a function's open unread connections are remembered.
const maxUnreadConnections = 4096

// unreadConnections holds the unread connections that a function has opened under a concurrent budget.
//
// TLS does not show whether a call is waiting, so two other counts stand in for that. One is
// the open connections: an HTTP/1 client opens a new one only if its others are busy. The
// other is the requests that the function has not answered, since a function that waits
// cannot answer. Either can be high for an honest reason, such as WebSockets or slow work,
// so the lower one is used. In a loop whose calls wait, both equal the loop's depth.
type unreadConnections struct {
	mu          sync.Mutex
	connections []unreadConnection // oldest first
}

type unreadConnection struct {
	line   lineKey
	isOpen func() bool
}

// add notes a connection, and returns how many of its line are open, itself included.
// One that is refused stays in the count until it closes, which it does at once.
func (d *unreadConnections) add(line lineKey, isOpen func() bool) (open int64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.connections = slices.DeleteFunc(d.connections, func(c unreadConnection) bool { return !c.isOpen() })
	if len(d.connections) == maxUnreadConnections {
		d.connections = slices.Delete(d.connections, 0, 1)
	}
	d.connections = append(d.connections, unreadConnection{line, isOpen})
	for i := range d.connections {
		if d.connections[i].line == line {
			open++
		}
	}
	return open
}

// waitingUnread estimates how many of the function's calls are waiting, including the call
// on a new unread connection.
func (g *Guard) waitingUnread(charge *limiter.Charge, r *request) int64 {
	if g.options.Served == nil || r.from.Policy.IgnoreArrivals {
		return 1
	}
	open := r.from.function.unread.add(lineOf(charge), r.isOpen)
	return min(open, int64(max(g.options.Served.Unanswered(r.from.Function), 1)))
}

// UnreadMayWait is [Caller.MayWait] for an unread connection.
func (c *Caller) UnreadMayWait() bool {
	return c.binding.Load().limitsWaiting || c.MayWait(trace.ID{})
}
