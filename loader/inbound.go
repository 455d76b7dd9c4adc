package loader

//go:generate go tool bpf2go -cc clang-16 -strip llvm-strip-16 -target bpfel -type segment inbound ../bpf/inbound.c -- -mcpu=v3 -Wall -Werror -I/usr/include/x86_64-linux-gnu -I/usr/include/aarch64-linux-gnu

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"time"
	"unsafe"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
)

// InboundFlow names the inbound direction of an accepted connection.
type InboundFlow struct {
	Cgroup              uint64 // the id of the socket's cgroup
	Source, Destination netip.AddrPort
}

// InboundSegment is a TCP segment, or a piece of one, as it arrived: it may be
// out of order or a retransmission.
type InboundSegment struct {
	Flow    InboundFlow
	Seq     uint32 // of the first payload byte
	Length  uint32
	Payload []byte // Length bytes, or nil if the kernel left them out
	// Expected is a sequence number before which the socket has every byte.
	Expected uint32

	Opens, Closes, Resets bool
}

// InboundTap shows what arrives on the connections that one function has
// accepted. It changes no packet, and pins nothing: it ends with the process.
//
// Wait may run beside the other methods, which must not run beside each other.
type InboundTap struct {
	objects  inboundObjects
	segments *ring
}

// NewInboundTap loads a tap that is attached to nothing yet.
func NewInboundTap() (_ *InboundTap, err error) {
	t := &InboundTap{}
	if err := loadInboundObjects(&t.objects, nil); err != nil {
		return nil, fmt.Errorf("load inbound program: %w", err)
	}
	if t.segments, err = openRing(t.objects.Segments); err != nil {
		closeAll(&t.objects)
		return nil, fmt.Errorf("open inbound ring: %w", err)
	}
	return t, nil
}

// Attach runs the tap for a cgroup and its descendants until the result is
// closed. It shows nothing of them before SetOwned.
func (t *InboundTap) Attach(cgroupDir string) (io.Closer, error) {
	attached, err := link.AttachCgroup(link.CgroupOptions{
		Path:    cgroupDir,
		Attach:  ebpf.AttachCGroupInetIngress,
		Program: t.objects.TapInbound,
	})
	if err != nil {
		return nil, fmt.Errorf("attach inbound program to %s: %w", cgroupDir, err)
	}
	return attached, nil
}

// SetOwned says whether a cgroup and its descendants belong to the function.
// The deepest cgroup with an answer decides.
func (t *InboundTap) SetOwned(cgroup uint64, owned bool) error {
	if err := t.objects.Owned.Put(cgroup, owned); err != nil {
		return fmt.Errorf("record the owner of cgroup %d: %w", cgroup, err)
	}
	return nil
}

// UnsetOwned undoes SetOwned.
func (t *InboundTap) UnsetOwned(cgroup uint64) {
	_ = t.objects.Owned.Delete(cgroup) // fails only if there is nothing to undo
}

// Omit asks the kernel not to copy the payload of segments that lie within
// length bytes of from. It replaces the flow's earlier range. It only saves
// work, so a full map is no error.
func (t *InboundTap) Omit(flow InboundFlow, from, length uint32) {
	key := flow.key()
	if length == 0 {
		_ = t.objects.Unwanted.Delete(&key)
		return
	}
	_ = t.objects.Unwanted.Put(&key, &inboundSpan{From: from, Length: length})
}

func (f InboundFlow) key() inboundFlow {
	return inboundFlow{
		Cgroup:          f.Cgroup,
		Source:          f.Source.Addr().As16(),
		Destination:     f.Destination.Addr().As16(),
		SourcePort:      f.Source.Port(),
		DestinationPort: f.Destination.Port(),
	}
}

// Wait returns when the ring needs emptying, or after the timeout. A few
// segments do not end the wait. After Close it returns an error.
func (t *InboundTap) Wait(timeout time.Duration) error {
	// A wake-up from before this call is missed. That is harmless: the kernel
	// repeats it with each segment while the ring stays filled.
	return t.segments.wait(timeout)
}

// Drain visits every segment that arrived before the call, and does not block.
// The payload is valid only during the visit. It returns how many segments
// the kernel has had no room to report, since the tap was loaded.
func (t *InboundTap) Drain(visit func(InboundSegment)) (lost uint64, err error) {
	if err := t.segments.drain(func(sample []byte) { visit(decodeSegment(sample)) }); err != nil {
		return 0, fmt.Errorf("read inbound ring: %w", err)
	}
	if err := t.objects.Lost.Get(&lost); err != nil {
		return 0, fmt.Errorf("read inbound losses: %w", err)
	}
	return lost, nil
}

func decodeSegment(sample []byte) InboundSegment {
	const headerSize = unsafe.Sizeof(inboundSegment{})

	header := (*inboundSegment)(unsafe.Pointer(&sample[:headerSize][0]))
	segment := InboundSegment{
		Flow: InboundFlow{
			Cgroup:      header.Flow.Cgroup,
			Source:      netip.AddrPortFrom(netip.AddrFrom16(header.Flow.Source).Unmap(), header.Flow.SourcePort),
			Destination: netip.AddrPortFrom(netip.AddrFrom16(header.Flow.Destination).Unmap(), header.Flow.DestinationPort),
		},
		Seq:      header.Seq,
		Length:   header.Length,
		Expected: header.Expected,
		Opens:    header.Opens,
		Closes:   header.Closes,
		Resets:   header.Resets,
	}
	if header.Copied {
		segment.Payload = sample[headerSize:][:header.Length]
	}
	return segment
}

// Close frees the tap. The caller closes what Attach returned.
func (t *InboundTap) Close() error { return errors.Join(t.segments.close(), t.objects.Close()) }
