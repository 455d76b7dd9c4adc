package loader

import (
	"context"
	"fmt"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"

	"egress-guard/userspace/wire/packet"
)

// Kind says what a [Record] is of.
type Kind uint32

// The kinds of record.
const (
	// SYN is a function's first packet, held until its namespace is ready. For an
	// Unclassified one the kernel did not know whose the cgroup is, and so has
	// applied no skip or only.
	SYN          = Kind(gateRecordKindRECORD_SYN)
	Unclassified = Kind(gateRecordKindRECORD_UNCLASSIFIED)
	// Uncovered is the header of a request on a connection to adopt, which TCP will
	// send again once its namespace is ready.
	Uncovered = Kind(gateRecordKindRECORD_UNCOVERED)

	Held     = Kind(gateRecordKindRECORD_HELD)     // a segment of the function's that goes past what is allowed
	Ack      = Kind(gateRecordKindRECORD_ACK)      // the header of one that has passed
	Copy     = Kind(gateRecordKindRECORD_COPY)     // the start, at least, of a segment of the server's that has passed
	Withheld = Kind(gateRecordKindRECORD_WITHHELD) // one that a freeze has dropped

	// These two have no segment.
	Closed = Kind(gateRecordKindRECORD_CLOSED) // the slot can be freed
	Limit  = Kind(gateRecordKindRECORD_LIMIT)  // the cgroup has had one connection too many
)

// Record is a message from the kernel's programs.
type Record struct {
	Kind                  Kind
	Socket, Cgroup, Netns uint64 // the socket's cookie, cgroup id and namespace cookie
	Slot                  uint32
	Segment               packet.Segment
	TCP                   TCP

	dialled gateTuple
	asked   gateEndpoint
}

// Dialled returns the connection as the function's socket knows it, before any NAT.
func (r *Record) Dialled() Tuple { return fromTuple(r.dialled) }

// Asked returns the address that the function gave to connect(). A socket load
// balancer may have given the socket another.
func (r *Record) Asked() netip.AddrPort {
	if r.asked.Port != 0 {
		return fromEndpoint(r.asked)
	}
	return r.Dialled().Dst
}

// TCP is the state of the function's socket when a record was made.
type TCP struct {
	Acked, Received           uint32 // the first byte that the server, and the function, still lacks
	SendWindow, ReceiveWindow uint32
	SendScale, ReceiveScale   uint8
	MSS                       uint16 // without the room for timestamps
	SACK                      bool
	ServerDone                bool   // its FIN has been received
	ServerClock               uint32 // its latest timestamp
	UserTimeout               uint32 // in milliseconds
}

// Records reads the ring that all agents share. Only one may read it at a time.
type Records struct {
	ring   *ring
	asleep *uint32
	record Record
	visit  func(*Record)
}

// OpenRecords returns a reader that hands each record to visit. A record, and its
// segment, are valid only during that call. Opening reads nothing.
func (d *Datapath) OpenRecords(visit func(*Record)) (*Records, error) {
	ring, err := openRing(d.objects.Records)
	if err != nil {
		return nil, fmt.Errorf("open the ring: %w", err)
	}
	return &Records{ring: ring, asleep: &d.globals.Asleep, visit: visit}, nil
}

// Close closes the reader, and leaves the unread records to the next.
func (r *Records) Close() error { return r.ring.close() }

// Follow calls read, which is to call Drain, whenever the kernel has something
// urgent. It returns when ctx ends.
func (r *Records) Follow(ctx context.Context, read func() error) error {
	if err := r.ring.follow(ctx, r.asleep, read); err != nil {
		return fmt.Errorf("read the ring: %w", err)
	}
	return nil
}

// Rouse must follow each Drain that Follow has not asked for. The kernel wakes Follow
// only once, and epoll drops that wake-up if it finds the ring empty by then.
func (r *Records) Rouse() { r.ring.rouse() }

// Drain visits the records that there are now. No two calls may overlap.
func (r *Records) Drain() error {
	return r.ring.drain(func(sample []byte) {
		if r.record.decode(sample) {
			r.visit(&r.record)
		}
	})
}

func (r *Record) decode(sample []byte) bool {
	const headerSize = unsafe.Sizeof(gateRecord{})
	raw := (*gateRecord)(unsafe.Pointer(&sample[:headerSize][0]))
	tcp := &raw.Tcp
	*r = Record{
		Kind: Kind(raw.Kind), Socket: raw.Socket, Cgroup: raw.Cgroup, Netns: raw.Netns, Slot: raw.Slot, dialled: raw.Dialled, asked: raw.Asked,
		TCP: TCP{
			Acked: tcp.SndUna, Received: tcp.RcvNxt, SendWindow: tcp.SndWnd, ReceiveWindow: tcp.RcvWnd,
			SendScale: tcp.SndWscale, ReceiveScale: tcp.RcvWscale, MSS: tcp.Mss, SACK: tcp.Sack != 0,
			ServerDone:  tcp.State == unix.BPF_TCP_CLOSE_WAIT || tcp.State == unix.BPF_TCP_LAST_ACK || tcp.State == unix.BPF_TCP_CLOSING,
			ServerClock: tcp.TsRecent, UserTimeout: tcp.UserTimeout,
		},
	}
	if r.Kind == Closed || r.Kind == Limit {
		return true
	}
	var err error
	r.Segment, err = packet.Parse(sample[headerSize:][:raw.Copied], int(raw.LinkHeader))
	r.Segment.Missing = int(raw.Length - raw.Copied)
	r.Segment.Way = packet.Way{Interface: int(raw.Ifindex), Mark: raw.Mark, Priority: raw.Priority, SegmentSize: raw.GsoSize}
	return err == nil
}
