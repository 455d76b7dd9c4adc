package arrivals

import (
	"bytes"
	"cmp"
	"slices"

	"egress-guard/loader"
)

const (
	// maxPieces bounds the out-of-order segments of one connection.
	maxPieces = 1024
	// earlyOverhead is what an early piece costs besides its payload.
	earlyOverhead = 64
	// maxWindow is further than any receive window reaches in practice. A
	// segment further off than that belongs to another connection.
	maxWindow = 1 << 27
)

// A piece is part of a stream. Its payload is nil if we do not have it.
type piece struct {
	start, end int64
	payload    []byte
	held       bool // the kernel has held it, so the function does not have it
}

// A stream puts one connection's segments in order for its reader. Positions
// count bytes from where we began to follow it, and so never wrap.
type stream struct {
	origin  uint32 // the sequence number of position 0
	floor   int64  // we know nothing of what lies before this
	highest int64  // the end of the furthest segment
	// next is the first position that the reader wants. It runs ahead of
	// highest during a body, whose segments then look like retransmissions.
	next int64
	// unread is the end of the last bytes that we could not read, or 0.
	unread int64

	early      []piece // those past next, by start
	earlyBytes int
	reader     reader
	held       bool // the piece that the reader is reading was held
}

func (s *stream) position(seq uint32) int64 {
	return s.highest + int64(int32(seq-s.sequence(s.highest)))
}

func (s *stream) sequence(position int64) uint32 { return s.origin + uint32(position) }

// covers reports whether a segment can belong to this connection.
func (s *stream) covers(seq uint32) bool {
	distance := s.position(seq) - s.highest
	return -maxWindow < distance && distance < maxWindow
}

// buffered returns the memory that the stream holds.
func (s *stream) buffered() int { return s.earlyBytes + s.reader.buffered() }

// add takes a segment, and holds at most room more bytes afterwards.
func (s *stream) add(segment *loader.InboundSegment, room int, out findings) {
	start := s.position(segment.Seq)
	copied, end := start+int64(len(segment.Payload)), start+int64(segment.Length)
	if copied > start {
		s.addPiece(piece{start, copied, segment.Payload, segment.Held}, segment.Expected, room, out)
	}
	if end > copied {
		s.addPiece(piece{start: copied, end: end}, segment.Expected, room, out)
	}
}

func (s *stream) addPiece(p piece, expected uint32, room int, out findings) {
	fresh := p.start >= s.highest
	s.highest = max(s.highest, p.end)

	if s.reader.following() && p.start > s.next && s.position(expected) > s.next {
		// The function has bytes that never came our way.
		s.abandon(reasonLost, out)
	}
	if fresh && s.reader.resume(p.payload) {
		s.floor, s.next = p.start, p.start
	}

	switch {
	case p.start < s.floor && s.reader.following():
		out.unreadable(reasonOlder) // it may be a request that was overtaken
	case !s.reader.following():
		if p.end > s.next || p.start < s.floor {
			s.unread = s.highest
			out.unreadable(s.reader.why)
		}
	case p.start > s.next:
		s.keepEarly(p, room, out)
	default:
		s.deliver(p, room, out)
	}
}

func (s *stream) keepEarly(p piece, room int, out findings) {
	if len(s.early) == maxPieces || room < earlyOverhead {
		s.abandon(reasonLost, out)
		return
	}
	if room < earlyOverhead+len(p.payload) {
		p.payload = nil // it may yet turn out to be part of a body
	}
	p.payload = bytes.Clone(p.payload)
	at, _ := slices.BinarySearchFunc(s.early, p.start, func(early piece, start int64) int {
		return cmp.Compare(early.start, start)
	})
	s.early = slices.Insert(s.early, at, p)
	s.earlyBytes += earlyOverhead + len(p.payload)
}

// deliver reads p, and then the early pieces that it has brought within reach.
func (s *stream) deliver(p piece, room int, out findings) {
	limit := s.buffered() + room
	for {
		if p.end > s.next {
			if p.payload == nil {
				s.abandon(reasonLost, out)
				return
			}
			s.held = p.held
			s.next += s.reader.read(p.payload[s.next-p.start:], out)
		}
		if !s.reader.following() {
			s.early, s.earlyBytes = nil, 0
			if s.highest > s.next {
				s.unread = s.highest
				out.unreadable(s.reader.why)
			}
			return
		}
		if len(s.early) == 0 || s.early[0].start > s.next {
			break
		}
		p = s.early[0]
		s.early[0] = piece{}
		s.early = s.early[1:]
		s.earlyBytes -= earlyOverhead + len(p.payload)
	}
	if len(s.early) == 0 {
		s.early = nil
	}
	if s.buffered() > limit {
		s.abandon(reasonLost, out)
	}
}

// abandon gives up until a segment begins with a request.
func (s *stream) abandon(why reason, out findings) {
	s.reader = reader{why: why}
	s.early, s.earlyBytes = nil, 0
	s.unread = s.highest
	out.unreadable(why)
}
