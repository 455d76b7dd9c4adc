package loader

import (
	"net/netip"
	"unsafe"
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
	return netip.AddrFrom16(*(*[16]byte)(unsafe.Pointer(&a))).Unmap()
}

func toAddress(addr netip.Addr) (a gateAddress) {
	*(*[16]byte)(unsafe.Pointer(&a)) = addr.As16()
	return a
}
