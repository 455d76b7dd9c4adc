package arrivals

import (
	"encoding/binary"

	"golang.org/x/net/http2"

	"egress-guard/loader"
	"egress-guard/userspace/wire/packet"
)

// endings finds the streams that an HTTP/2 server ends. It reads only frame headers,
// and is lost for good once it has missed one.
type endings struct {
	followed bool
	next     uint32 // the first byte of a frame header that it has not had
	header   [frameHeaderSize]byte
	have     int
}

// add takes a segment that the function has sent.
func (e *endings) add(s *loader.InboundSegment, ended func(stream int)) {
	for e.followed && packet.After(s.Seq+s.Length, e.next) {
		offset := int(int32(e.next - s.Seq))
		if offset < 0 || offset >= len(s.Payload) {
			e.followed = false
			return
		}
		n := copy(e.header[e.have:], s.Payload[offset:])
		e.next, e.have = e.next+uint32(n), e.have+n
		if e.have < frameHeaderSize {
			continue
		}
		e.next, e.have = e.next+binary.BigEndian.Uint32(e.header[:])>>8, 0
		kind, flags := http2.FrameType(e.header[3]), http2.Flags(e.header[4])
		carriesEnd := kind == http2.FrameData || kind == http2.FrameHeaders
		if kind == http2.FrameRSTStream || carriesEnd && flags.Has(http2.FlagDataEndStream) { // the same bit in both
			ended(streamOf(&e.header))
		}
	}
}

func streamOf(header *[frameHeaderSize]byte) int {
	return int(binary.BigEndian.Uint32(header[5:]) &^ (1 << 31))
}
