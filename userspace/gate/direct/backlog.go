package direct

import (
	"bytes"
	"slices"

	"egress-guard/userspace/wire/packet"
)

// maxHeld bounds a connection's held segments. TCP has no more in flight than its
// congestion window, which is ten at first.
const maxHeld = 256

// backlog is the function's segments that go past Next, in order and with no gap.
type backlog struct {
	segments []packet.Segment
	seq      uint32 // of data's first byte
	data     []byte // their payloads, as one run
	// borrowed says that the only segment, and data, still point into the caller's memory.
	borrowed bool
	one      [1]packet.Segment // spares the usual case an allocation
}

func (b *backlog) end() uint32 { return b.seq + uint32(len(b.data)) }

// add reports whether the segment brings new bytes. One that leaves a gap is dropped.
func (b *backlog) add(s packet.Segment, next uint32) bool {
	if len(b.segments) == 0 {
		if packet.After(s.Seq, next) || !packet.After(s.End(), next) {
			return false
		}
		b.one[0] = s
		b.segments, b.seq, b.data, b.borrowed = b.one[:], s.Seq, s.Payload(), true
		return true
	}

	end := b.end()
	grows := packet.After(s.End(), end)
	closes := s.FIN && s.End() == end && !b.closes()
	if packet.After(s.Seq, end) || len(b.segments) >= maxHeld || !grows && !closes {
		return false
	}
	b.segments, b.data = append(b.segments, s.Clone()), append(b.data, s.Payload()[end-s.Seq:]...)
	return grows
}

// addStale keeps a segment that brings no new bytes but wants an answer, such as a FIN or
// a probe, unless something else is held.
func (b *backlog) addStale(s packet.Segment, next uint32) {
	if len(b.segments) == 0 && !packet.After(s.End(), next) {
		b.segments, b.seq = []packet.Segment{s.Clone()}, next
	}
}

// closes reports whether the function's FIN is held.
func (b *backlog) closes() bool { return len(b.segments) > 0 && b.segments[len(b.segments)-1].FIN }

// from returns the held bytes from next on.
func (b *backlog) from(next uint32) []byte {
	if len(b.segments) == 0 || packet.After(next, b.end()) {
		return nil
	}
	return b.data[next-b.seq:]
}

// release sends on all that comes before next.
func (b *backlog) release(h Host, next uint32) {
	for len(b.segments) > 0 && !packet.After(b.segments[0].End(), next) {
		h.Release(b.segments[0])
		b.segments = b.segments[1:]
	}
	if len(b.segments) == 0 {
		*b = backlog{}
		return
	}
	if packet.After(next, b.segments[0].Seq) {
		h.Release(b.segments[0].Before(next))
	}
	b.seq, b.data = next, b.from(next)
}

func (b *backlog) releaseAll(h Host) { b.release(h, b.end()) }

// size returns the bytes that the backlog takes once it is detached.
func (b *backlog) size() int {
	size := len(b.data)
	for i := range b.segments {
		size += b.segments[i].Size()
	}
	return size
}

// detach copies what still points into the caller's memory.
func (b *backlog) detach() {
	if b.borrowed {
		b.segments = slices.Clone(b.segments)
		b.segments[0], b.data = b.segments[0].Clone(), bytes.Clone(b.data)
		b.borrowed, b.one[0] = false, packet.Segment{}
	}
}
