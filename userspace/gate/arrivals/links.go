package arrivals

import (
	"bytes"
	"time"

	"egress-guard/userspace/decide/callgraph"
)

// links finds the paths by which functions under `traces: inherited` call each other with no
// trace. A gateway may change all of a path but its last segment, so only that segment is
// compared. Two paths that hash to the same entry replace each other, and the only harm is
// that one call is not recognised.
type links [1024]link

type link struct {
	leaf              uint32
	called, arrivedAt time.Time
}

// called notes a call, and reports whether such calls have lately arrived at a function.
func (l *links) called(url []byte, now time.Time) bool {
	entry, leaf := l.entry(url)
	if entry == nil {
		return false
	}
	if entry.leaf != leaf {
		*entry = link{leaf: leaf}
	}
	entry.called = now
	return now.Sub(entry.arrivedAt) < Retention
}

// arrived notes an untraced request, and reports whether it may be a call that has just left.
func (l *links) arrived(target []byte, now time.Time) bool {
	entry, leaf := l.entry(target)
	if entry == nil || entry.leaf != leaf || now.Sub(entry.called) >= causeTime {
		return false
	}
	entry.arrivedAt = now
	return true
}

// entry returns nil for a path that ends in a slash, because too many paths do for that to
// identify a call.
func (l *links) entry(target []byte) (_ *link, leaf uint32) {
	name := leafOf(target)
	if len(name) == 0 {
		return nil, 0
	}
	leaf = callgraph.Checksum(name)
	return &l[leaf%uint32(len(l))], leaf
}

// leafOf returns the last segment of the path of a URL or a request target.
func leafOf(target []byte) []byte {
	path := callgraph.WithoutQuery(target)
	return path[bytes.LastIndexByte(path, '/')+1:]
}
