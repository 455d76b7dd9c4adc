package inject

import (
	"encoding/binary"
	"math/bits"
	"unsafe"

	"golang.org/x/sys/unix"

	"egress-guard/userspace/wire/packet"
)

const (
	loopbackIndex = 1
	// maxPayload leaves room for any headers in an IP packet.
	maxPayload = 0xffff - 120
	// keptBuffer is the most that a batch keeps for the next one.
	keptBuffer = 1 << 20
)

// A Batch gathers packets, to send each run for one socket in one system call.
// The zero value is empty.
type Batch struct {
	buffer   []byte
	messages []message
	headers  []mmsghdr

	// These are for the run that is being sent, so that send needs no closure of its own.
	run      []message
	sendFunc func(fd uintptr)
}

type message struct {
	socket   *socket
	labels   labels
	from, to int // in the buffer

	vector  unix.Iovec
	name    unix.RawSockaddrAny
	nameLen uint32
	control control
}

// control is the ancillary data that names a SYN's interface. Other packets have none.
type control struct {
	header unix.Cmsghdr
	info   [24]byte
}

type mmsghdr struct {
	header unix.Msghdr
	sent   uint32
}

// Full reports whether the batch should be flushed before more is added.
func (b *Batch) Full() bool { return len(b.messages) >= 32 || len(b.buffer) >= keptBuffer/4 }

// Transmit adds a segment that was held at the interface of its way.
func (b *Batch) Transmit(sockets *Sockets, s *packet.Segment) {
	// A packet socket can have a packet cut up, and a raw one cannot.
	size := int(s.Way.SegmentSize)
	if size > 0 && s.Way.Interface != loopbackIndex {
		size *= max(1, maxPayload/size)
	}
	if size == 0 || len(s.Payload()) <= size {
		b.transmitWhole(sockets, s)
		return
	}
	for part := range s.Split(size) {
		b.transmitWhole(sockets, &part)
	}
}

func (b *Batch) transmitWhole(sockets *Sockets, s *packet.Segment) {
	if s.Way.Interface == loopbackIndex {
		b.Route(sockets, s)
		return
	}
	m := b.add(&sockets.frames, s, s.Way.Mark)
	b.buffer = s.AppendFrame(appendOffloads(b.buffer, s))
	m.to = len(b.buffer)

	protocol := uint16(unix.ETH_P_IPV6)
	if s.IsIPv4() {
		protocol = unix.ETH_P_IP
	}
	*(*unix.RawSockaddrLinklayer)(unsafe.Pointer(&m.name)) = unix.RawSockaddrLinklayer{
		Family: unix.AF_PACKET, Protocol: bits.ReverseBytes16(protocol), Ifindex: int32(s.Way.Interface),
	}
	m.nameLen = uint32(unsafe.Sizeof(m.name)) // the kernel wants room for any interface's address
}

// appendOffloads appends the virtio_net_hdr that leaves the checksum, and the
// cutting up, to the kernel or the card.
func appendOffloads(dst []byte, s *packet.Segment) []byte {
	transport, payload := s.Offsets()
	var kind byte
	size := s.Way.SegmentSize
	switch {
	case size == 0 || len(s.Payload()) <= int(size):
		size = 0
	case s.IsIPv4():
		kind = unix.VIRTIO_NET_HDR_GSO_TCPV4
	default:
		kind = unix.VIRTIO_NET_HDR_GSO_TCPV6
	}
	if kind != 0 && s.ReducesWindow() {
		kind |= unix.VIRTIO_NET_HDR_GSO_ECN
	}
	dst = append(dst, unix.VIRTIO_NET_HDR_F_NEEDS_CSUM, kind)
	for _, field := range [...]uint16{uint16(payload), size, uint16(transport), packet.ChecksumAt} {
		dst = binary.NativeEndian.AppendUint16(dst, field)
	}
	return dst
}

// Route adds a segment that is to be routed to its destination, by the interface
// of its way unless that is lo or 0.
func (b *Batch) Route(sockets *Sockets, s *packet.Segment) { b.route(sockets, s, sockets.mark) }

// Originate is Route for a segment that connection tracking has not seen yet, and
// that NAT has to translate.
func (b *Batch) Originate(sockets *Sockets, s *packet.Segment) { b.route(sockets, s, 0) }

func (b *Batch) route(sockets *Sockets, s *packet.Segment, mark uint32) {
	_, dst := s.Ends()
	via := &sockets.ipv6
	if s.IsIPv4() {
		via = &sockets.ipv4
	}
	if via.file == nil {
		return
	}
	m := b.add(via, s, s.Way.Mark|mark)
	if mark != 0 && m.labels.priority&PriorityMask != Priority {
		m.labels.priority = Priority
	}
	b.buffer = s.AppendPacket(b.buffer)
	m.to = len(b.buffer)

	info := unsafe.Pointer(&m.control.info)
	if s.IsIPv4() {
		*(*unix.RawSockaddrInet4)(unsafe.Pointer(&m.name)) = unix.RawSockaddrInet4{Family: unix.AF_INET, Addr: dst.Addr().As4()}
		m.nameLen = unix.SizeofSockaddrInet4
		m.control.header = controlHeader(unix.SOL_IP, unix.IP_PKTINFO, unix.SizeofInet4Pktinfo)
		(*unix.Inet4Pktinfo)(info).Ifindex = int32(s.Way.Interface)
	} else {
		*(*unix.RawSockaddrInet6)(unsafe.Pointer(&m.name)) = unix.RawSockaddrInet6{Family: unix.AF_INET6, Addr: dst.Addr().As16()}
		m.nameLen = unix.SizeofSockaddrInet6
		m.control.header = controlHeader(unix.SOL_IPV6, unix.IPV6_PKTINFO, unix.SizeofInet6Pktinfo)
		(*unix.Inet6Pktinfo)(info).Ifindex = uint32(s.Way.Interface)
	}
	if s.Way.Interface <= loopbackIndex {
		m.control = control{}
	}
}

func controlHeader(level, kind int32, size int) unix.Cmsghdr {
	header := unix.Cmsghdr{Level: level, Type: kind}
	header.SetLen(unix.CmsgLen(size))
	return header
}

func (b *Batch) add(via *socket, s *packet.Segment, mark uint32) *message {
	b.messages = append(b.messages, message{socket: via, labels: labels{mark, s.Way.Priority}, from: len(b.buffer)})
	return &b.messages[len(b.messages)-1]
}

// Flush sends the packets in order, and empties the batch.
func (b *Batch) Flush() {
	if b.sendFunc == nil {
		b.sendFunc = b.send
	}
	for rest := b.messages; len(rest) > 0; rest = rest[len(b.run):] {
		first, n := &rest[0], 1
		for n < len(rest) && rest[n].socket == first.socket && rest[n].labels == first.labels {
			n++
		}
		b.run = rest[:n]
		first.socket.sending.Lock()
		_ = first.socket.raw.Control(b.sendFunc) // fails only if the namespace has been let go
		first.socket.sending.Unlock()
	}
	b.messages, b.buffer, b.run = b.messages[:0], b.buffer[:0], nil
	if cap(b.buffer) > keptBuffer {
		b.buffer = nil
	}
}

func (b *Batch) send(fd uintptr) {
	b.run[0].socket.label(fd, b.run[0].labels)
	b.headers = b.headers[:0]
	for i := range b.run {
		m := &b.run[i]
		m.vector.Base = &b.buffer[m.from]
		m.vector.SetLen(m.to - m.from)
		header := unix.Msghdr{
			Name: (*byte)(unsafe.Pointer(&m.name)), Namelen: m.nameLen,
			Iov: &m.vector, Iovlen: 1, Control: (*byte)(unsafe.Pointer(&m.control)),
		}
		header.SetControllen(int(m.control.header.Len))
		b.headers = append(b.headers, mmsghdr{header: header})
	}
	for rest := b.headers; len(rest) > 0; {
		sent, _, errno := unix.RawSyscall6(unix.SYS_SENDMMSG, fd, uintptr(unsafe.Pointer(&rest[0])), uintptr(len(rest)), unix.MSG_DONTWAIT, 0, 0)
		if errno != 0 {
			sent = 1 // that one is lost
		}
		rest = rest[sent:]
	}
}
