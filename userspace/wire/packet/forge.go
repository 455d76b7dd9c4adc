package packet

import (
	"bytes"
	"net/netip"
)

// Flags are those of a TCP header.
type Flags byte

// The flags that a forged segment may have.
const (
	FIN Flags = flagFIN
	RST Flags = 0x04
	PSH Flags = 0x08
	ACK Flags = 0x10

	syn Flags = 0x02
)

const (
	hopLimit  = 64
	maxWindow = 0xffff
	// clockLead keeps an answer's timestamp ahead of any that the real peer has sent
	// since the one that is echoed.
	clockLead = 1 << 10
)

// Opens reports whether the segment is a SYN.
func (s *Segment) Opens() bool { return Flags(s.frame[s.transport+flagsAt])&syn != 0 }

// Resets reports whether the segment is a reset.
func (s *Segment) Resets() bool { return Flags(s.frame[s.transport+flagsAt])&RST != 0 }

// Fields are what a forged segment says in its headers.
type Fields struct {
	Src, Dst netip.AddrPort
	Seq, Ack uint32
	Flags    Flags
	Window   uint16
	// Stamped gives it the timestamps Clock and Echo.
	Stamped     bool
	Clock, Echo uint32
}

// Forge appends a segment to a link header, which may be empty. Its lengths and checksums
// are filled in when it is written out.
func Forge(link []byte, f Fields, payload []byte) Segment {
	const dontFragment, stampsSize = 0x40, 12
	s := Segment{Seq: f.Seq, FIN: f.Flags&FIN != 0, network: len(link)}
	var frame []byte
	if f.Src.Addr().Is4() {
		src, dst := f.Src.Addr().As4(), f.Dst.Addr().As4()
		frame = append(link, 4<<4|ipv4Size/4, 0, 0, 0, 0, 0, dontFragment, 0, hopLimit, protocolTCP, 0, 0)
		frame = append(append(frame, src[:]...), dst[:]...)
	} else {
		src, dst := f.Src.Addr().As16(), f.Dst.Addr().As16()
		frame = append(link, 6<<4, 0, 0, 0, 0, 0, protocolTCP, hopLimit)
		frame = append(append(frame, src[:]...), dst[:]...)
	}
	s.transport, s.payload = len(frame), len(frame)+tcpSize
	if f.Stamped {
		s.payload += stampsSize
	}
	frame = be.AppendUint16(be.AppendUint16(frame, f.Src.Port()), f.Dst.Port())
	frame = be.AppendUint32(be.AppendUint32(frame, f.Seq), f.Ack)
	frame = be.AppendUint16(append(frame, byte((s.payload-s.transport)/4<<4), byte(f.Flags)), f.Window)
	frame = be.AppendUint32(frame, 0)
	if f.Stamped {
		frame = be.AppendUint32(be.AppendUint32(append(frame, optionNop, optionNop, optionTimestamp, 10), f.Clock), f.Echo)
	}
	s.frame = append(frame, payload...)
	return s
}

// AppendLinkBack appends the link header of a segment that goes the other way.
func (s *Segment) AppendLinkBack(dst []byte) []byte {
	const address = 6 // of Ethernet, whose header is the only kind
	if link := s.Link(); len(link) >= 2*address {
		dst = append(append(append(dst, link[address:2*address]...), link[:address]...), link[2*address:]...)
	}
	return dst
}

// Answer returns a segment for the sender of s, as from its peer.
func (s *Segment) Answer(seq, ack uint32, flags Flags, payload []byte) Segment {
	f := Fields{Seq: seq, Ack: ack, Flags: flags, Window: maxWindow}
	f.Dst, f.Src = s.Ends()
	if stamps := s.option(optionTimestamp); len(stamps) == 10 {
		f.Stamped, f.Clock, f.Echo = true, be.Uint32(stamps[6:])+clockLead, be.Uint32(stamps[2:])
	}
	return Forge(nil, f, payload)
}

// Reset returns a reset that goes the way of s, to a receiver that expects seq next.
func (s *Segment) Reset(seq uint32) Segment {
	f := Fields{Seq: seq, Flags: RST, Window: maxWindow}
	f.Src, f.Dst = s.Ends()
	reset := Forge(bytes.Clone(s.Link()), f, nil)
	reset.Way = s.Way
	return reset
}
