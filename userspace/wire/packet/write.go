package packet

// AppendFrame appends the segment with its link header. Its TCP checksum covers
// only the pseudo-header, which is how a device expects to be handed it.
func (s *Segment) AppendFrame(dst []byte) []byte {
	dst = s.appendPacket(append(dst, s.Link()...))
	tcp := dst[len(dst)-(len(s.frame)-s.transport):]
	be.PutUint16(tcp[ChecksumAt:], fold(s.pseudoHeaderSum()))
	return dst
}

// AppendPacket appends the segment from its IP header on, with a whole checksum.
func (s *Segment) AppendPacket(dst []byte) []byte {
	dst = s.appendPacket(dst)
	tcp := dst[len(dst)-(len(s.frame)-s.transport):]
	be.PutUint16(tcp[ChecksumAt:], 0)
	be.PutUint16(tcp[ChecksumAt:], ^fold(sum(s.pseudoHeaderSum(), tcp)))
	return dst
}

// Intact reports whether a received segment is as it was sent. One that was merged
// from several, or sent from this machine, has only the pseudo-header's sum, and
// has been checked already.
func (s *Segment) Intact() bool {
	tcp, pseudo := s.frame[s.transport:], s.pseudoHeaderSum()
	return s.Missing == 0 && (be.Uint16(tcp[ChecksumAt:]) == fold(pseudo) || fold(sum(pseudo, tcp)) == 0xffff)
}

// appendPacket makes the IP header and the FIN flag true of what the segment now holds.
func (s *Segment) appendPacket(dst []byte) []byte {
	start := len(dst)
	dst = append(dst, s.frame[s.network:]...)
	ip := dst[start:]
	if s.IsIPv4() {
		be.PutUint16(ip[2:], uint16(len(ip)))
		be.PutUint16(ip[10:], 0)
		be.PutUint16(ip[10:], ^fold(sum(0, ip[:s.transport-s.network])))
	} else {
		be.PutUint16(ip[4:], uint16(len(ip)-ipv6Size))
		if s.transport-s.network > ipv6Size {
			clear(ip[ipv6Size+2 : ipv6Size+jumboSize]) // a packet may not have two lengths, so this one becomes padding
		}
	}
	if !s.FIN {
		ip[s.transport-s.network+flagsAt] &^= flagFIN
	}
	return dst
}

func (s *Segment) pseudoHeaderSum() uint64 {
	return sum(protocolTCP+uint64(len(s.frame)-s.transport), s.addresses())
}

// sum adds data to a checksum of RFC 1071 that has not been folded yet.
func sum(total uint64, data []byte) uint64 {
	for ; len(data) >= 4; data = data[4:] {
		total += uint64(be.Uint32(data))
	}
	var last [4]byte
	copy(last[:], data)
	return total + uint64(be.Uint32(last[:]))
}

func fold(total uint64) uint16 {
	for total > 0xffff {
		total = total>>16 + total&0xffff
	}
	return uint16(total)
}
