package loader

import (
	"net/netip"
	"sync/atomic"
	"unsafe"

	"egress-guard/userspace/wire/packet"
)

// InboundFlow names the inbound direction of an accepted connection.
type InboundFlow struct {
	Cgroup              uint64 // the id of the socket's cgroup
	Source, Destination netip.AddrPort
}

// InboundSegment is a TCP segment of an accepted connection. It may be out of order
// or a retransmission.
type InboundSegment struct {
	Flow    InboundFlow
	Seq     uint32 // of the first payload byte
	Length  uint32
	Payload []byte // as many of those bytes as the kernel copied
	Ack     uint32

	Opens, Closes, Resets bool

	// These are sequence numbers. The function's socket has received every byte before
	// Expected. The function has written every byte before Written, and the socket has sent
	// those before Sent. If Connected is false there is only a listener so far, and Expected
	// is a guess that is far too low.
	Expected, Sent, Written uint32
	Connected               bool

	// Held says that the function gets it only if Packet is sent on in Netns.
	// Lapsed says that a retransmission may have passed all the same.
	Held, Lapsed bool
	Netns        uint64
	Packet       packet.Segment
}

// Send says that a function has sent on a TLS connection of its own.
type Send struct {
	Cgroup     uint64
	Dialled    Tuple
	ServerName []byte // empty if it gave none, or did so unseen
	Tunnelled  bool   // Dialled is a proxy
	Bytes      int64  // since the connection's last Send
}

// ArrivalsVisitor is told of events, by the number of their function. What it is
// given is valid only during the call.
type ArrivalsVisitor struct {
	Request, Response func(function uint32, s *InboundSegment)
	Send              func(function uint32, s Send)
}

// Drain visits every event from before the call, and does not block. It reports
// whether segments have passed unreported since the last call. No two calls may overlap.
func (a *Arrivals) Drain(visit *ArrivalsVisitor) (lost bool, err error) {
	atomic.StoreUint64(&a.control.Woken, 0)
	lapsed := atomic.LoadUint32(&a.control.Lapsed) != 0
	err = a.events.drain(func(sample []byte) {
		event := (*arrivalsEvent)(unsafe.Pointer(&sample[0]))
		switch {
		case event.Kind == arrivalsEventKindEVENT_SEND:
			visit.Send(event.Function, decodeSend((*arrivalsSend)(unsafe.Pointer(event))))
		case !a.segment.decode(event, sample[unsafe.Sizeof(*event):][:event.Copied]):
		case event.Kind == arrivalsEventKindEVENT_RESPONSE:
			visit.Response(event.Function, &a.segment)
		default:
			a.segment.Lapsed = atomic.LoadUint32(&a.control.Lapsed) != 0
			visit.Request(event.Function, &a.segment)
		}
	})
	if lapsed {
		atomic.StoreUint32(&a.control.Lapsed, 0)
	}
	return atomic.SwapUint32(&a.control.Lost, 0) != 0, err
}

// ends converts between the two Go types that bpf2go makes of struct tuple.
func (e *arrivalsEvent) ends() Tuple { return fromTuple(*(*gateTuple)(unsafe.Pointer(&e.Tuple))) }

func decodeSend(raw *arrivalsSend) Send {
	return Send{
		Cgroup: raw.Event.Cgroup, Dialled: raw.Event.ends(), ServerName: raw.Name[:raw.NameLength],
		Tunnelled: raw.Tunnelled, Bytes: int64(raw.Bytes),
	}
}

// decode reports false for a segment that TCP would discard.
func (s *InboundSegment) decode(event *arrivalsEvent, frame []byte) bool {
	// The fields are set one by one, because a literal would be built elsewhere and copied.
	var err error
	if s.Packet, err = packet.Parse(frame, 0); err != nil {
		return false
	}
	p, ends := &s.Packet, event.ends()
	p.Missing = int(event.Length - event.Copied)
	s.Flow.Cgroup, s.Flow.Source, s.Flow.Destination = event.Cgroup, ends.Src, ends.Dst
	s.Seq, s.Length, s.Payload, s.Ack = p.Seq, p.End()-p.Seq, p.Payload(), p.Ack()
	s.Opens, s.Closes, s.Resets = p.Opens(), p.FIN, p.Resets()
	s.Expected, s.Sent, s.Written, s.Connected = event.RcvNxt, event.SndNxt, event.WriteSeq, event.Connected
	s.Held, s.Lapsed, s.Netns = event.Kind == arrivalsEventKindEVENT_HELD, false, event.Netns
	if s.Opens {
		s.Seq++
	}
	if s.Resets {
		s.Length, s.Payload = 0, nil
	}
	// A held segment gets a new checksum when it is sent on, which would hide any damage. So
	// its old checksum is tested here.
	return !s.Held || event.Checked || p.Missing > 0 || p.Intact()
}
