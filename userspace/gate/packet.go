package gate

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"egress-guard/loader"
)

const (
	hopLimit     = 64
	tcpChecksum  = 16 // offsets in the headers
	icmpChecksum = 2
)

// replay returns the SYN as an IP packet. Any Fast Open data is left out, and
// the sender repeats that after the handshake.
func replay(syn *loader.SYN) []byte {
	return ipPacket(syn.Wire.Src.Addr(), syn.Wire.Dst.Addr(), unix.IPPROTO_TCP, syn.Header, tcpChecksum)
}

// reset returns what a closed port answers to the SYN (RFC 9293, 3.10.7.1).
func reset(syn *loader.SYN) []byte {
	const rstAck = 0x14
	header := make([]byte, 20)
	binary.BigEndian.PutUint16(header[0:], syn.Wire.Dst.Port())
	binary.BigEndian.PutUint16(header[2:], syn.Wire.Src.Port())
	binary.BigEndian.PutUint32(header[8:], binary.BigEndian.Uint32(syn.Header[4:])+1)
	header[12], header[13] = 5<<4, rstAck
	return ipPacket(syn.Wire.Dst.Addr(), syn.Wire.Src.Addr(), unix.IPPROTO_TCP, header, tcpChecksum)
}

// The "destination unreachable" codes that Linux turns into each error.
var (
	unreachableCodes4 = map[unix.Errno]byte{unix.ENETUNREACH: 0, unix.EHOSTUNREACH: 1, unix.ENOPROTOOPT: 2, unix.EHOSTDOWN: 7}
	unreachableCodes6 = map[unix.Errno]byte{unix.ENETUNREACH: 0, unix.EACCES: 1, unix.EHOSTUNREACH: 3}
)

// unreachable returns the ICMP message that makes the SYN's connect fail with
// errno, if there is one.
func unreachable(syn *loader.SYN, errno unix.Errno) ([]byte, bool) {
	protocol, kind, codes := byte(unix.IPPROTO_ICMP), byte(3), unreachableCodes4
	if syn.Wire.Dst.Addr().Is6() {
		protocol, kind, codes = unix.IPPROTO_ICMPV6, 1, unreachableCodes6
	}
	code, ok := codes[errno]
	if !ok {
		return nil, false
	}
	message := append([]byte{kind, code, 0, 0, 0, 0, 0, 0}, replay(syn)...)
	return ipPacket(syn.Wire.Dst.Addr(), syn.Wire.Src.Addr(), protocol, message, icmpChecksum), true
}

// ipPacket wraps a copy of payload, and fills in the checksum at sumAt in it.
func ipPacket(src, dst netip.Addr, protocol byte, payload []byte, sumAt int) []byte {
	addresses := slices.Concat(src.AsSlice(), dst.AsSlice())
	var header []byte
	if src.Is4() {
		header = append([]byte{0x45, 0, 0, 0, 0, 0, 0x40, 0, hopLimit, protocol, 0, 0}, addresses...)
		binary.BigEndian.PutUint16(header[2:], uint16(len(header)+len(payload)))
		binary.BigEndian.PutUint16(header[10:], checksum(0, header))
	} else {
		header = append([]byte{0x60, 0, 0, 0, 0, 0, protocol, hopLimit}, addresses...)
		binary.BigEndian.PutUint16(header[4:], uint16(len(payload)))
	}
	packet := slices.Concat(header, payload)
	payload = packet[len(header):]

	var pseudoHeader uint32
	if protocol != unix.IPPROTO_ICMP {
		pseudoHeader = uint32(^checksum(uint32(protocol)+uint32(len(payload)), addresses))
	}
	binary.BigEndian.PutUint16(payload[sumAt:], 0)
	binary.BigEndian.PutUint16(payload[sumAt:], checksum(pseudoHeader, payload))
	return packet
}

// checksum is that of RFC 1071, for data of even length.
func checksum(sum uint32, data []byte) uint16 {
	for word := range slices.Chunk(data, 2) {
		sum += uint32(binary.BigEndian.Uint16(word))
	}
	for sum > 0xffff {
		sum = sum>>16 + sum&0xffff
	}
	return ^uint16(sum)
}
