package packet

import (
	"bytes"
	"slices"
	"testing"
)

// plainSum is the sum of RFC 1071, taken a byte at a time.
func plainSum(parts ...[]byte) uint16 {
	total := 0
	for i, b := range slices.Concat(parts...) {
		total += int(b) << (8 * (1 - i%2))
		if total > 0xffff {
			total -= 0xffff
		}
	}
	return uint16(total)
}

// pseudoHeader is that of RFC 9293 for IPv4, and of RFC 8200 for IPv6.
func pseudoHeader(packet []byte, transport int) []byte {
	size := len(packet) - transport
	if packet[0]>>4 == 4 {
		return slices.Concat(packet[12:20], []byte{0, 6, byte(size >> 8), byte(size)})
	}
	return slices.Concat(packet[8:40], []byte{0, 0, byte(size >> 8), byte(size), 0, 0, 0, 6})
}

// checkPacket checks what a receiver would.
func checkPacket(t *testing.T, packet []byte, transport int) {
	t.Helper()
	if packet[0]>>4 == 4 {
		if int(be.Uint16(packet[2:])) != len(packet) || plainSum(packet[:transport]) != 0xffff {
			t.Fatalf("the IPv4 header of %d bytes is wrong: %x", len(packet), packet[:transport])
		}
	} else if int(be.Uint16(packet[4:])) != len(packet)-40 || transport > 40 && packet[42] == 0xc2 {
		t.Fatalf("the IPv6 header of %d bytes is wrong: %x", len(packet), packet[:transport])
	}
	if plainSum(pseudoHeader(packet, transport), packet[transport:]) != 0xffff {
		t.Fatalf("the TCP checksum of %d bytes is wrong", len(packet))
	}
}

func TestWrittenSegmentsHaveTrueLengthsAndChecksums(t *testing.T) {
	const earlier = "odd"
	for _, ip := range [][]byte{ipv4, ipv4WithOptions, ipv6, ipv6Jumbo} {
		for _, size := range []int{0, 1, 2, 3, 4, 5, 1447, 0xffff - len(ip) - len(tcp)} {
			payload := bytes.Repeat([]byte{0xff, 0xfe, 0xfd}, size)[:size]
			s := mustParse(t, ethernet, ip, tcp, payload)

			packet := s.AppendPacket([]byte(earlier))[len(earlier):]
			checkPacket(t, packet, len(ip))
			if !bytes.HasSuffix(packet, payload) || !bytes.Equal(packet[len(ip):][:ChecksumAt], tcp[:ChecksumAt]) {
				t.Errorf("a segment of %d bytes has changed", size)
			}

			// A frame differs in that the device is left to finish the checksum.
			be.PutUint16(packet[len(ip)+ChecksumAt:], plainSum(pseudoHeader(packet, len(ip))))
			if frame := s.AppendFrame([]byte(earlier)); !bytes.Equal(frame, slices.Concat([]byte(earlier), ethernet, packet)) {
				t.Errorf("the frame of %d bytes begins %x", size, frame[:len(frame)-size])
			}
			if !bytes.Equal(s.frame, slices.Concat(ethernet, ip, tcp, payload)) {
				t.Error("writing has changed the segment")
			}
		}
	}
}

func TestPartOfASegmentIsWrittenWithoutItsFIN(t *testing.T) {
	s := mustParse(t, nil, ipv4, tcp, []byte("hello"))
	part := s.Before(s.Seq + 3)
	packet := part.AppendPacket(nil)
	checkPacket(t, packet, len(ipv4))
	if again := mustParse(t, nil, packet); again.FIN || string(again.Payload()) != "hel" {
		t.Errorf("got %q, FIN %t", again.Payload(), again.FIN)
	}
}

func TestIntact(t *testing.T) {
	for _, ip := range [][]byte{ipv4, ipv6} {
		sent := mustParse(t, nil, ip, tcp, []byte("hello"))
		whole, partial := mustParse(t, nil, sent.AppendPacket(nil)), mustParse(t, nil, sent.AppendFrame(nil))
		if !whole.Intact() || !partial.Intact() {
			t.Errorf("with a whole checksum %t, with a partial one %t", whole.Intact(), partial.Intact())
		}
		if partial.Missing = 1; partial.Intact() {
			t.Error("a segment that lacks its end is intact")
		}
		if whole.Payload()[4] ^= 1; whole.Intact() {
			t.Error("a segment with a changed bit is intact")
		}
	}
}

func TestTheLongestSegmentIsSplitIntoSoundPackets(t *testing.T) {
	header := unhex("45000000 00004000 40060000 0a000001 0a000002" + "03e80050 ffffff00 00000001 5011ffff 00000000")
	payload := bytes.Repeat([]byte("0123456"), 130_000/7)
	whole := mustParse(t, nil, header, payload)

	var got []byte
	for part := range whole.Split(50_000) {
		written := part.AppendPacket(nil)
		checkPacket(t, written, 20)
		sent := mustParse(t, nil, written)
		if want := whole.Seq + uint32(len(got)); sent.Seq != want || len(sent.Payload()) > 50_000 {
			t.Errorf("a part of %d bytes begins at %d, want %d", len(sent.Payload()), sent.Seq, want)
		}
		if got = append(got, sent.Payload()...); sent.FIN != (len(got) == len(payload)) {
			t.Errorf("after %d of %d bytes, FIN is %v", len(got), len(payload), sent.FIN)
		}
	}
	if !bytes.Equal(got, payload) {
		t.Errorf("the parts hold %d bytes, which are not the %d of the payload", len(got), len(payload))
	}
}
