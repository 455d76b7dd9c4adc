package sockets

import (
	"encoding/hex"
	"net/netip"
	"strings"
	"testing"
)

// A reply as a little-endian kernel lays it out: family and state, ports,
// addresses, interface, cookie, four unused words, inode, and two attributes.
var reply, _ = hex.DecodeString("02010000" + "1f900050" +
	"0a000001" + strings.Repeat("00", 12) + "0a000002" + strings.Repeat("00", 12) +
	"00000000" + "0300000004000000" + strings.Repeat("ff", 16) + "05000000" +
	"0500080000000000" + "0c0015000600000000000000")

func TestDecode(t *testing.T) {
	want := Socket{
		State: Established, Local: netip.MustParseAddrPort("10.0.0.1:8080"), Remote: netip.MustParseAddrPort("10.0.0.2:80"),
		Cookie: 4<<32 | 3, Inode: 5, Cgroup: 6, family: 2, id: [48]byte(reply[4:]),
	}
	if got, err := decode(reply); err != nil || got != want {
		t.Errorf("got %+v, %v; want %+v", got, err, want)
	}
	for _, length := range []int{0, 71, len(reply) - 1} {
		if _, err := decode(reply[:length]); err == nil {
			t.Errorf("a reply cut to %d bytes was accepted", length)
		}
	}
}

func FuzzDecode(f *testing.F) {
	f.Add(reply)
	f.Fuzz(func(t *testing.T, data []byte) {
		socket, err := decode(data)
		if err != nil {
			return
		}
		for _, end := range []netip.AddrPort{socket.Local, socket.Remote} {
			if !end.IsValid() || end.Addr().Is4In6() {
				t.Errorf("endpoint %v", end)
			}
		}
	})
}
