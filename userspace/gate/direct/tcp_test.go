package direct

import (
	"encoding/binary"
	"math/rand/v2"
	"slices"

	"egress-guard/userspace/wire/packet"
)

// span is a segment, as offsets in the two streams. A FIN takes the offset after
// the last byte.
type span struct{ from, to, ack int }

// peer is one end of a TCP connection. It cuts its stream anew for each segment.
type peer struct {
	speech
	first       uint32 // the sequence number of offset 0
	acked, sent int

	received int // with no gap
	beyond   []span
	owesAck  bool
}

func (p *peer) seq(offset int) uint32 { return p.first + uint32(offset) }
func (p *peer) offset(seq uint32) int { return int(int32(seq - p.first)) }

// written returns how far the peer may send by now.
func (p *peer) written() (end int) {
	for _, w := range p.writes {
		if p.received < w.after {
			return end
		}
		end = w.end
	}
	if p.closes {
		end++
	}
	return end
}

func (p *peer) idle() bool { return p.acked == p.written() && !p.owesAck }

// send returns new bytes, old ones, or an acknowledgement. It sends nothing that
// TCP would not, so that a machine which waits for more is seen to stall.
func (p *peer) send(r *rand.Rand, mss int) (span, bool) {
	s, limit := span{p.sent, p.sent, p.received}, min(p.written(), p.acked+10*mss)
	size := pick(r, mss, mss, 1+r.IntN(mss))
	switch {
	case p.acked < p.sent && r.IntN(6) == 0:
		s.from = pick(r, p.acked, p.acked, p.acked+r.IntN(p.sent-p.acked))
		s.to = min(s.from+size, p.sent)
	case p.sent < limit:
		s.to = min(s.from+size, limit)
	case !p.owesAck:
		return span{}, false
	}
	p.sent, p.owesAck = max(p.sent, s.to), false
	return s, true
}

func (p *peer) receive(s span) {
	p.acked = max(p.acked, s.ack)
	if s.from == s.to {
		return
	}
	p.owesAck, p.beyond = true, append(p.beyond, s)
	slices.SortFunc(p.beyond, func(a, b span) int { return a.from - b.from })
	for len(p.beyond) > 0 && p.beyond[0].from <= p.received {
		p.received, p.beyond = max(p.received, p.beyond[0].to), p.beyond[1:]
	}
}

// payload returns the bytes of a segment of the peer's, and whether it has the FIN.
func (p *peer) payload(s span) (data []byte, fin bool) {
	size := len(p.bytes)
	return p.bytes[min(s.from, size):min(s.to, size)], s.from < s.to && s.to > size
}

// path is one direction of a network.
type path struct{ flying []span }

// deliver loses, repeats and reorders segments, each in so many cases of 100.
func (p *path) deliver(r *rand.Rand, trouble int) (span, bool) {
	if len(p.flying) == 0 {
		return span{}, false
	}
	at := 0
	if r.IntN(100) < trouble {
		at = r.IntN(len(p.flying))
	}
	s := p.flying[at]
	if r.IntN(100) >= trouble {
		p.flying = slices.Delete(p.flying, at, at+1)
	}
	return s, r.IntN(100) >= trouble
}

const headersSize = 52

// frame returns an IPv4 packet with a timestamp, and with the partial checksum that
// the kernel leaves in one.
func frame(seq, ack, clock uint32, payload []byte, fin bool) []byte {
	b := make([]byte, headersSize, headersSize+len(payload))
	b[0], b[9], b[32], b[33] = 0x45, 6, 8<<4, 0x10
	if fin {
		b[33] |= 1
	}
	binary.BigEndian.PutUint32(b[24:], seq)
	binary.BigEndian.PutUint32(b[28:], ack)
	binary.BigEndian.PutUint16(b[36:], uint16(6+headersSize-20+len(payload)))
	copy(b[40:], "\x01\x01\x08\x0a")
	binary.BigEndian.PutUint32(b[44:], clock)
	return append(b, payload...)
}

// parse reads a frame that lacks so many bytes at its end.
func parse(frame []byte, missing int) packet.Segment {
	s, err := packet.Parse(frame, 0)
	if err != nil {
		panic(err)
	}
	s.Missing = missing
	return s
}
