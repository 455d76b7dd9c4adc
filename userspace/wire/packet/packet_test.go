package packet

import (
	"bytes"
	"encoding/hex"
	"errors"
	"math"
	"net/netip"
	"slices"
	"strings"
	"testing"
)

func unhex(text string) []byte {
	data, err := hex.DecodeString(strings.ReplaceAll(text, " ", ""))
	if err != nil {
		panic(err)
	}
	return data
}

// These headers have wrong lengths and checksums, as the kernel's copies may.
var (
	ethernet        = unhex("020000000001 020000000002 0800")
	ipv4            = unhex("45b9 0000 1234 4000 4006 dead c0000201 c6336402")
	ipv4WithOptions = unhex("46b9 0000 1234 4000 4006 dead c0000201 c6336402 01010100")
	ipv6            = unhex("6b900000 0000 0640 20010db8000000000000000000000001 20010db8000000000000000000000002")
	ipv6Jumbo       = slices.Concat(changed(ipv6, 6, 0), unhex("0600 c204 00020000"))
	// It has the flags CWR, ACK, PSH and FIN, a timestamp, and a sequence number that is about to wrap.
	tcp = unhex("9c40 0050 fffffffe 00000457 8099 01f5 beef 0000 0101 080a 00bc614e 00000001")
)

func changed(data []byte, at int, to byte) []byte {
	data = bytes.Clone(data)
	data[at] = to
	return data
}

func mustParse(t *testing.T, link []byte, parts ...[]byte) Segment {
	t.Helper()
	s, err := Parse(slices.Concat(link, slices.Concat(parts...)), len(link))
	if err != nil {
		t.Fatal(err)
	}
	return s
}

func TestParse(t *testing.T) {
	const ends4, ends6 = "192.0.2.1:40000 198.51.100.2:80", "[2001:db8::1]:40000 [2001:db8::2]:80"
	for _, c := range []struct {
		ip   []byte
		ends string
	}{{ipv4, ends4}, {ipv4WithOptions, ends4}, {ipv6, ends6}, {ipv6Jumbo, ends6}} {
		for _, link := range [][]byte{nil, ethernet} {
			s := mustParse(t, link, c.ip, tcp, []byte("hello"))
			if s.Seq != 0xfffffffe || s.End() != 3 || s.Ack() != 1111 || !s.FIN || !s.ReducesWindow() || string(s.Payload()) != "hello" {
				t.Errorf("%x: the TCP header is read as %+v", c.ip, s)
			}
			src, dst := s.Ends()
			if src.String()+" "+dst.String() != c.ends || s.IsIPv4() != (c.ends == ends4) || s.TrafficClass() != 0xb8 {
				t.Errorf("%x: from %v to %v in class %#x", c.ip, src, dst, s.TrafficClass())
			}
			transport, payload := s.Offsets()
			if !bytes.Equal(s.Link(), link) || transport != len(link)+len(c.ip) || payload != transport+len(tcp) || s.Size() != payload+5 {
				t.Errorf("%x: the parts begin at %d and %d of %d", c.ip, transport, payload, s.Size())
			}
		}
	}
}

func TestWhatIsNoSegment(t *testing.T) {
	check := func(name string, frame []byte, link int) {
		if _, err := Parse(frame, link); !errors.Is(err, ErrMalformed) {
			t.Errorf("%s: %v", name, err)
		}
	}
	for name, headers := range map[string][2][]byte{
		"UDP":                      {changed(ipv4, 9, 17), tcp},
		"UDP over IPv6":            {changed(ipv6, 6, 17), tcp},
		"jumbo UDP":                {changed(ipv6Jumbo, ipv6Size, 17), tcp},
		"other hop-by-hop options": {changed(ipv6Jumbo, 5, 40), tcp},
		"longer hop-by-hop header": {changed(ipv6Jumbo, ipv6Size+1, 1), tcp},
		"another version":          {changed(ipv4, 0, 0x55), tcp},
		"short IP header":          {changed(ipv4, 0, 0x44), tcp},
		"short TCP header":         {ipv4, changed(tcp, 12, 0x40)},
	} {
		check(name, slices.Concat(headers[:]...), 0)
	}
	for _, ip := range [][]byte{ipv4, ipv4WithOptions, ipv6, ipv6Jumbo} {
		frame := slices.Concat(ethernet, ip, tcp)
		for n := range frame {
			check("cut in its headers", frame[:n], len(ethernet))
		}
		check("negative link header", frame, -1)
	}
}

func TestAfterWraps(t *testing.T) {
	for _, pair := range [][2]uint32{{1, 0}, {0, 1<<32 - 1}, {1 << 31, 1<<31 - 1}, {1<<31 - 1, 0}} {
		if later, earlier := pair[0], pair[1]; !After(later, earlier) || After(earlier, later) || After(later, later) {
			t.Errorf("%d does not come after %d", later, earlier)
		}
	}
}

func TestBefore(t *testing.T) {
	for _, c := range []struct {
		missing, offset int
		payload         string
		whole           bool
	}{{0, -1, "", false}, {0, 0, "", false}, {0, 3, "hel", false}, {0, 5, "hello", true}, {0, 6, "hello", true}, {4, 7, "hello", false}, {4, 9, "hello", true}} {
		s := mustParse(t, nil, ipv4, tcp, []byte("hello"))
		s.Missing = c.missing
		part, end := s.Before(s.Seq+uint32(c.offset)), s.Seq+uint32(len(c.payload))
		if c.whole {
			end += uint32(c.missing)
		}
		if string(part.Payload()) != c.payload || part.FIN != c.whole || part.End() != end {
			t.Errorf("%+v: got %q up to %d, FIN %t", c, part.Payload(), part.End(), part.FIN)
		}
	}
}

func TestCloneHasItsOwnFrame(t *testing.T) {
	s := mustParse(t, nil, ipv4, tcp, []byte("hello"))
	clone := s.Clone()
	clear(s.frame)
	if src, _ := clone.Ends(); string(clone.Payload()) != "hello" || src != netip.MustParseAddrPort("192.0.2.1:40000") {
		t.Errorf("the clone has %q from %v", clone.Payload(), src)
	}
}

func withOptions(t *testing.T, options string) Segment {
	header := slices.Concat(tcp[:tcpSize], unhex(options))
	return mustParse(t, nil, ipv4, changed(header, 12, byte(len(header)/4<<4)), unhex("080a 00000009 00000009"))
}

func TestTimestamp(t *testing.T) {
	for options, want := range map[string]uint32{
		"0101 080a 00000007 00000001":          7,
		"020405b4 0402 080a 00000007 00000001": 7,
		"":                                     0,
		"0001 080a 00000007 00000001":          0, // after the end of the options
		"0200 080a 00000007 00000001":          0, // after an option with no length
		"0101 0806 00000007":                   0, // too short
		"0101 080a 00000007":                   0, // longer than the header
	} {
		s := withOptions(t, options)
		if clock, ok := s.Timestamp(); clock != want || ok != (want != 0) {
			t.Errorf("%s: got %d, %t", options, clock, ok)
		}
	}
}

func TestDeclineMultipathChangesOnlyThatOption(t *testing.T) {
	for options, want := range map[string]string{
		"020405b4 1e040101 01030307": "020405b4 01010101 01030307",
		"02041e04 01030307":          "02041e04 01030307",
	} {
		s := withOptions(t, options)
		if s.DeclineMultipath(); !bytes.Equal(s.frame, withOptions(t, want).frame) {
			t.Errorf("%s: the frame is now %x", options, s.frame)
		}
	}
}

// FuzzParse checks that whatever is read as a segment can be looked at, cut, and
// written out as a valid packet with the same bytes.
func FuzzParse(f *testing.F) {
	for _, ip := range [][]byte{ipv4, ipv4WithOptions, ipv6, ipv6Jumbo} {
		f.Add(slices.Concat(ip, tcp, []byte("hello")), 0, uint16(3))
		f.Add(slices.Concat(ethernet, ip, tcp), len(ethernet), uint16(0))
	}
	f.Add(slices.Concat(ipv4, tcp), math.MaxInt, uint16(0))
	f.Fuzz(func(t *testing.T, frame []byte, link int, keep uint16) {
		s, err := Parse(bytes.Clone(frame[:min(len(frame), 0xffff)]), link)
		if err != nil {
			return
		}
		s.DeclineMultipath()
		part := s.Before(s.Seq + uint32(keep))
		checkPacket(t, part.AppendPacket(nil), part.transport-link)
		if part.transport-link == ipv6Size+jumboSize && !part.IsIPv4() {
			return // it is no jumbogram any more, and Parse takes no other hop-by-hop header
		}

		again, err := Parse(part.AppendFrame(nil), link)
		if err != nil {
			t.Fatal(err)
		}
		if !again.Intact() || !bytes.Equal(again.Payload(), s.Payload()[:min(int(keep), len(s.Payload()))]) || again.FIN != part.FIN {
			t.Fatalf("%+v has become %+v", part, again)
		}
		facts := func(s Segment) [7]any {
			src, dst := s.Ends()
			clock, _ := s.Timestamp()
			return [...]any{src, dst, clock, s.Seq, s.Ack(), s.TrafficClass(), string(s.Link())}
		}
		if facts(again) != facts(s) {
			t.Fatalf("%v has become %v", facts(s), facts(again))
		}
	})
}
