// Package packet reads a TCP segment as the kernel copied it, and writes it out
// again so that it can be sent on. It does no I/O.
//
// A copy is taken before segmentation and checksumming, and may lack the end of
// its payload. So the lengths and checksums in it are never believed: the frame's
// own length counts, and both are made anew when it is written out.
package packet

import (
	"bytes"
	"encoding/binary"
	"errors"
	"iter"
	"net/netip"
)

// ErrMalformed says that a frame is no TCP segment over IPv4 or IPv6.
var ErrMalformed = errors.New("the frame is not a TCP segment")

const (
	protocolTCP = 6
	ipv4Size    = 20
	ipv6Size    = 40
	jumboSize   = 8 // of the header in which BIG TCP keeps an IPv6 packet's length
	tcpSize     = 20

	flagsAt = 13 // in the TCP header
	flagFIN = 0x01
	flagCWR = 0x80
	// ChecksumAt is where the checksum is in the TCP header.
	ChecksumAt = 16

	optionEnd       = 0
	optionNop       = 1
	optionTimestamp = 8
	optionMultipath = 30
)

var be = binary.BigEndian

// jumboStart begins BIG TCP's header: TCP follows, and the only option is the length.
var jumboStart = []byte{protocolTCP, 0, 0xc2, 4}

// Way is how a packet was about to leave.
type Way struct {
	Interface      int
	Mark, Priority uint32
	// SegmentSize is the payload of each packet that the kernel was to cut it
	// into, or 0 if it was to leave whole.
	SegmentSize uint16
}

// Segment is a TCP segment. It points into the frame that it was parsed from.
type Segment struct {
	Way Way
	Seq uint32
	FIN bool
	// Missing is how many bytes at the end of the payload were not copied.
	Missing int

	frame                       []byte
	network, transport, payload int // offsets
}

// Parse reads a frame whose IP header begins after linkHeader bytes.
func Parse(frame []byte, linkHeader int) (Segment, error) {
	if linkHeader < 0 || len(frame)-linkHeader < ipv4Size+tcpSize {
		return Segment{}, ErrMalformed
	}
	s := Segment{frame: frame, network: linkHeader}
	switch ip := frame[linkHeader:]; {
	case ip[0]>>4 == 4 && ip[9] == protocolTCP && ip[0]&0xf >= ipv4Size/4:
		s.transport = linkHeader + int(ip[0]&0xf)*4
	case ip[0]>>4 == 6 && ip[6] == protocolTCP:
		s.transport = linkHeader + ipv6Size
	case ip[0]>>4 == 6 && ip[6] == 0 && be.Uint16(ip[4:]) == 0 && bytes.HasPrefix(ip[ipv6Size:], jumboStart):
		s.transport = linkHeader + ipv6Size + jumboSize
	default:
		return Segment{}, ErrMalformed
	}
	if len(frame) < s.transport+tcpSize {
		return Segment{}, ErrMalformed
	}
	tcp := frame[s.transport:]
	s.payload = s.transport + int(tcp[12]>>4)*4
	if s.payload < s.transport+tcpSize || len(frame) < s.payload {
		return Segment{}, ErrMalformed
	}
	s.Seq, s.FIN = be.Uint32(tcp[4:]), tcp[flagsAt]&flagFIN != 0
	return s, nil
}

// After reports whether sequence number a comes after b. They wrap.
func After(a, b uint32) bool { return int32(a-b) > 0 }

// Payload returns as much of the payload as was copied.
func (s *Segment) Payload() []byte { return s.frame[s.payload:] }

// End returns the sequence number after the whole payload.
func (s *Segment) End() uint32 { return s.Seq + uint32(len(s.frame)-s.payload+s.Missing) }

// Ack returns the sequence number that the sender expects next.
func (s *Segment) Ack() uint32 { return be.Uint32(s.frame[s.transport+8:]) }

// Size returns the bytes that a clone takes.
func (s *Segment) Size() int { return len(s.frame) }

// Link returns the link header, which may be empty.
func (s *Segment) Link() []byte { return s.frame[:s.network] }

// IsIPv4 reports whether the segment is sent over IPv4.
func (s *Segment) IsIPv4() bool { return s.frame[s.network]>>4 == 4 }

// Offsets returns where the TCP header and the payload begin in the frame.
func (s *Segment) Offsets() (transport, payload int) { return s.transport, s.payload }

// ReducesWindow reports whether the segment has the flag CWR, which only the
// first of the packets that it is cut into may keep.
func (s *Segment) ReducesWindow() bool { return s.frame[s.transport+flagsAt]&flagCWR != 0 }

// TrafficClass returns the IP header's DSCP bits, in place and without ECN's.
func (s *Segment) TrafficClass() byte {
	ip := s.frame[s.network:]
	if s.IsIPv4() {
		return ip[1] & 0xfc
	}
	return (ip[0]<<4 | ip[1]>>4) & 0xfc
}

// addresses returns the source and the destination, as they stand side by side.
func (s *Segment) addresses() []byte {
	if s.IsIPv4() {
		return s.frame[s.network+12 : s.network+ipv4Size]
	}
	return s.frame[s.network+8 : s.network+ipv6Size]
}

// Ends returns the source and the destination.
func (s *Segment) Ends() (src, dst netip.AddrPort) {
	both, tcp := s.addresses(), s.frame[s.transport:]
	from, _ := netip.AddrFromSlice(both[:len(both)/2])
	to, _ := netip.AddrFromSlice(both[len(both)/2:])
	return netip.AddrPortFrom(from, be.Uint16(tcp)), netip.AddrPortFrom(to, be.Uint16(tcp[2:]))
}

// option returns the first TCP option of a kind, with its kind and length, or nil.
func (s *Segment) option(kind byte) []byte {
	options := s.frame[s.transport+tcpSize : s.payload]
	for len(options) >= 2 && options[0] != optionEnd {
		size := 1
		if options[0] != optionNop {
			size = int(options[1])
			if size < 2 || size > len(options) {
				return nil
			}
		}
		if options[0] == kind {
			return options[:size]
		}
		options = options[size:]
	}
	return nil
}

// Timestamp returns the sender's clock, if the connection uses timestamps.
func (s *Segment) Timestamp() (clock uint32, ok bool) {
	if option := s.option(optionTimestamp); len(option) == 10 {
		return be.Uint32(option[2:]), true
	}
	return 0, false
}

// DeclineMultipath overwrites a SYN's offer of Multipath TCP, so that both ends
// fall back to plain TCP.
func (s *Segment) DeclineMultipath() {
	option := s.option(optionMultipath)
	for i := range option {
		option[i] = optionNop
	}
}

// Clone returns a segment that has a frame of its own.
func (s Segment) Clone() Segment {
	s.frame = bytes.Clone(s.frame)
	return s
}

// MoveTo copies the frame into buffer, which it returns, grown if need be. From then on
// the segment points there.
func (s *Segment) MoveTo(buffer []byte) []byte {
	s.frame = append(buffer[:0], s.frame...)
	return s.frame
}

// Header returns a segment that has a copy of the headers, and no payload.
func (s Segment) Header() Segment { return s.Before(s.Seq).Clone() }

// Before returns the part of the segment that comes before a sequence number.
func (s Segment) Before(seq uint32) Segment {
	if After(s.End(), seq) {
		keep := min(max(int(int32(seq-s.Seq)), 0), len(s.Payload()))
		s.frame, s.FIN, s.Missing = s.frame[:s.payload+keep], false, 0
	}
	return s
}

// Split yields the segment in parts that have at most size bytes of payload each.
// A part is valid only until the next.
func (s Segment) Split(size int) iter.Seq[Segment] {
	return func(yield func(Segment) bool) {
		part, rest := s, s.Payload()
		part.frame = bytes.Clone(s.frame[:s.payload])
		for len(rest) > 0 {
			n := min(size, len(rest))
			part.frame, rest = append(part.frame[:s.payload], rest[:n]...), rest[n:]
			part.FIN = s.FIN && len(rest) == 0
			be.PutUint32(part.frame[s.transport+4:], part.Seq)
			if !yield(part) {
				return
			}
			part.Seq += uint32(n)
		}
	}
}
