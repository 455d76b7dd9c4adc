package direct

import (
	"bytes"
	"testing"

	"egress-guard/userspace/decide"
	"egress-guard/userspace/wire/packet"
)

// witness is a host that checks what is released against the function's stream.
type witness struct {
	*story
	stream []byte
	first  uint32
}

func (w witness) Release(s packet.Segment) {
	if !bytes.HasPrefix(w.stream[s.Seq-w.first:], s.Payload()) {
		w.t.Fatalf("%q is released at %d", s.Payload(), s.Seq-w.first)
	}
	if len(s.Payload()) > 0 && packet.After(s.End(), w.Limit()) && w.Phase != Free && w.Phase != Lost {
		w.t.Fatalf("bytes up to %d are released, and the limit is %d", s.End(), w.Limit())
	}
}

// FuzzEvents gives the machine any parts of any two streams, in any order. Each
// event takes three bytes: its kind, an offset and a size.
func FuzzEvents(f *testing.F) {
	f.Add([]byte(get+get+refused), []byte(ok+ok), []byte{0, 0, 40, 1, 0, 60, 0, 30, 200, 2, 0, 0}, false)
	f.Add([]byte("PUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\nz"), []byte(ok), []byte{0xc0, 0, 48, 4, 0, 0, 0, 9, 99}, true)
	f.Add([]byte(refused+refused+get), []byte(ok), []byte{0x10, 0, byte(len(refused)), 0x10, 0, byte(2 * len(refused)), 3, 0, 9}, false)
	f.Add([]byte(preface), []byte(settings), []byte{3, 0, 9, 0, 0, 5, 5, 0, 0}, false)
	f.Fuzz(func(t *testing.T, function, server, events []byte, adopt bool) {
		s := begin(t, Start)
		if adopt {
			s = begin(t, Adopt)
		}
		host, serverFirst := witness{s, function, s.sent}, s.heard
		for ; len(events) >= 3; events = events[3:] {
			kind, offset, size := events[0], int(events[1]), int(events[2])
			part := func(stream []byte, first uint32) packet.Segment {
				from := min(offset, len(stream))
				return parse(frame(first+uint32(from), s.Next, 0, stream[from:min(from+size, len(stream))], kind&0x20 != 0), 0)
			}
			s.slow, s.noRoom, s.mayAnswer = kind&0x80 != 0, kind&0x40 != 0, kind&0x10 != 0
			view, next, phase := s.now(), s.Next, s.Phase
			switch kind & 7 {
			case 0:
				s.Sent(host, part(function, host.first), view)
			case 1:
				s.Heard(host, part(server, serverFirst), view)
			case 2:
				s.Acked(host, part(nil, host.first), view)
			case 3:
				s.Withheld(host, part(server, serverFirst), view)
			case 4:
				s.Decided(host, decide.Decision{Outcome: decide.Outcome(size % 2)})
			case 5:
				s.GiveUp(host)
			default:
				s.heard += uint32(size)
			}
			if packet.After(next, s.Next) || phase >= Frozen && (s.Phase != phase || s.Next != next) {
				t.Fatalf("Next has gone from %d to %d, and the phase from %d to %d", next, s.Next, phase, s.Phase)
			}
			if takeover := s.Takeover(); s.Phase == Frozen && takeover.Header.Size() != headersSize {
				t.Fatal("the takeover has no header")
			}
		}
	})
}
