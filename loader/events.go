package loader

import (
	"context"
	"encoding/binary"
	"fmt"
	"net/netip"
	"unsafe"
)

// Tuple is one direction of a connection. IPv4 addresses are not mapped.
type Tuple struct{ Src, Dst netip.AddrPort }

// SYN is the first packet of a connection, which the kernel has held back.
type SYN struct {
	Socket, Cgroup, Netns uint64 // the sender's cookie, cgroup id and namespace cookie
	// Unclassified says that the kernel did not know whose the cgroup is, and
	// so has applied no skip or only.
	Unclassified bool

	Dialled Tuple // as the function's socket knows it
	Wire    Tuple // after the namespace's NAT
	Header  []byte

	Interface      int // by which it would have left
	BoundInterface int // the socket's options; 0 if not set
	Mark, TOS      int
}

// Handler receives the kernel's events, in order. Its methods must not block.
type Handler interface {
	// Held is called for a SYN, and again for each retransmission.
	Held(*SYN)
	// Abandoned is called when a socket is closed while its SYN is held.
	Abandoned(socket uint64)
}

// ReadEvents feeds h until ctx ends.
func (d *Datapath) ReadEvents(ctx context.Context, h Handler) error {
	events, err := openRing(d.objects.Events)
	if err != nil {
		return fmt.Errorf("open the event ring: %w", err)
	}
	defer events.close()

	err = events.follow(ctx, func(sample []byte) { dispatch((*steerEvent)(unsafe.Pointer(&sample[0])), h) })
	if err != nil {
		return fmt.Errorf("read the event ring: %w", err)
	}
	return nil
}

func dispatch(e *steerEvent, h Handler) {
	if e.Kind == steerEventKindEVENT_ABANDONED {
		h.Abandoned(e.Socket)
		return
	}
	header := e.TcpHeader
	h.Held(&SYN{
		Socket:         e.Socket,
		Cgroup:         e.Cgroup,
		Netns:          e.Netns,
		Unclassified:   e.Kind == steerEventKindEVENT_UNCLASSIFIED,
		Dialled:        fromTuple(e.Dialled),
		Wire:           fromTuple(e.Wire),
		Header:         header[:max(20, header[12]>>4*4)],
		Interface:      int(e.Ifindex),
		BoundInterface: int(e.BoundIfindex),
		Mark:           int(e.Mark),
		TOS:            int(e.Tos),
	})
}

func fromTuple(t steerTuple) Tuple {
	return Tuple{netip.AddrPortFrom(fromAddress(t.Src), t.Sport), netip.AddrPortFrom(fromAddress(t.Dst), t.Dport)}
}

func toTuple(t Tuple) steerTuple {
	return steerTuple{Src: toAddress(t.Src.Addr()), Dst: toAddress(t.Dst.Addr()), Sport: t.Src.Port(), Dport: t.Dst.Port()}
}

func fromAddress(a steerAddress) netip.Addr {
	var bytes [16]byte
	for i, word := range a.Words {
		binary.NativeEndian.PutUint32(bytes[4*i:], word)
	}
	return netip.AddrFrom16(bytes).Unmap()
}

func toAddress(addr netip.Addr) (a steerAddress) {
	bytes := addr.As16()
	for i := range a.Words {
		a.Words[i] = binary.NativeEndian.Uint32(bytes[4*i:])
	}
	return a
}
