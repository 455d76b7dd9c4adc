package loader

import (
	"encoding/binary"
	"net/netip"
)

// Tuple is one direction of a connection. IPv4 addresses are not mapped.
type Tuple struct{ Src, Dst netip.AddrPort }

// Reversed returns the other direction.
func (t Tuple) Reversed() Tuple { return Tuple{t.Dst, t.Src} }

func fromTuple(t gateTuple) Tuple {
	return Tuple{netip.AddrPortFrom(fromAddress(t.Src), t.Sport), netip.AddrPortFrom(fromAddress(t.Dst), t.Dport)}
}

func toTuple(t Tuple) gateTuple {
	return gateTuple{Src: toAddress(t.Src.Addr()), Dst: toAddress(t.Dst.Addr()), Sport: t.Src.Port(), Dport: t.Dst.Port()}
}

func fromAddress(a gateAddress) netip.Addr {
	var bytes [16]byte
	for i, word := range a.Words {
		binary.NativeEndian.PutUint32(bytes[4*i:], word)
	}
	return netip.AddrFrom16(bytes).Unmap()
}

func toAddress(addr netip.Addr) (a gateAddress) {
	bytes := addr.As16()
	for i := range a.Words {
		a.Words[i] = binary.NativeEndian.Uint32(bytes[4*i:])
	}
	return a
}
