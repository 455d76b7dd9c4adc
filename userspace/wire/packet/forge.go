package packet

import "net/netip"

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

// Answer returns a segment for the sender of s, as from its peer.
func (s *Segment) Answer(seq, ack uint32, flags Flags, payload []byte) Segment {
	var options []byte
	if stamps := s.option(optionTimestamp); len(stamps) == 10 {
		options = be.AppendUint32([]byte{optionNop, optionNop, optionTimestamp, 10}, be.Uint32(stamps[6:])+clockLead)
		options = append(options, stamps[2:6]...)
	}
	src, dst := s.Ends()
	return forge(dst, src, seq, ack, flags, options, payload)
}

// Reset returns a reset for the receiver of s, which must expect seq next.
func (s *Segment) Reset(seq uint32) Segment {
	src, dst := s.Ends()
	return forge(src, dst, seq, 0, RST, nil, nil)
}

// forge leaves the lengths and checksums to be filled in when the segment is written out.
func forge(src, dst netip.AddrPort, seq, ack uint32, flags Flags, options, payload []byte) Segment {
	const dontFragment = 0x40
	frame := []byte{6 << 4, 0, 0, 0, 0, 0, protocolTCP, hopLimit}
	if src.Addr().Is4() {
		frame = []byte{4<<4 | ipv4Size/4, 0, 0, 0, 0, 0, dontFragment, 0, hopLimit, protocolTCP, 0, 0}
	}
	frame = append(append(frame, src.Addr().AsSlice()...), dst.Addr().AsSlice()...)
	transport := len(frame)
	frame = be.AppendUint16(be.AppendUint16(frame, src.Port()), dst.Port())
	frame = be.AppendUint32(be.AppendUint32(frame, seq), ack)
	frame = be.AppendUint16(append(frame, byte((tcpSize+len(options))/4<<4), byte(flags)), maxWindow)
	frame = append(be.AppendUint32(frame, 0), options...)
	return Segment{Seq: seq, FIN: flags&FIN != 0, transport: transport, payload: len(frame), frame: append(frame, payload...)}
}
