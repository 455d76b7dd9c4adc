// Package inject sends TCP segments that were held on their way out, as if they
// had never been.
//
// A frame for an interface goes through a packet socket. That is below the
// firewall and NAT, which have seen it already, and lets the kernel cut a large
// segment up as it was going to. A packet for lo needs a route, and a SYN that
// was held before it had a link header needs a neighbour. Those two go through a
// raw socket, with a mark that keeps NAT from translating them again.
//
// Nothing here reports a packet that is lost: TCP sends it again.
package inject

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// sendBuffer has room for the segments that wait in an interface's queue.
const sendBuffer = 16 << 20

// Priority marks a packet that the agent routes, so that the nftables rule can tell it from
// another program's packet with the same mark bit. A packet keeps its own priority if that
// equals Priority under PriorityMask.
const Priority, PriorityMask = 0x65670000, 0xffff0000

// Sockets send into one network namespace. They receive nothing.
type Sockets struct {
	frames, ipv4, ipv6 socket
	mark               uint32
}

type socket struct {
	file *os.File // nil if the kernel has no IPv6
	raw  syscall.RawConn

	sending sync.Mutex
	labels  labels // as they are set now
}

// labels are what the kernel keeps beside a packet. They seldom change from one packet to
// the next, so to set them on the socket costs less than to give them with each.
type labels struct{ mark, priority uint32 }

// label sets the labels of the next packets. It needs the lock for sending. Neither option
// can fail for a process that could open the socket.
func (s *socket) label(fd uintptr, next labels) {
	if next.mark != s.labels.mark {
		_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_MARK, int(next.mark))
	}
	if next.priority != s.labels.priority {
		_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_PRIORITY, int(next.priority))
	}
	s.labels = next
}

// Open opens the sockets in the calling thread's namespace. What is routed gets mark.
func Open(mark uint32) (*Sockets, error) {
	s := &Sockets{mark: mark}
	err := errors.Join(s.frames.open(unix.AF_PACKET, 0), s.ipv4.open(unix.AF_INET, unix.IPPROTO_RAW))
	if err6 := s.ipv6.open(unix.AF_INET6, unix.IPPROTO_RAW); !errors.Is(err6, unix.EAFNOSUPPORT) {
		err = errors.Join(err, err6)
	}
	if err != nil {
		s.Close()
		return nil, fmt.Errorf("open the sockets that send held packets on (the kernel needs af_packet): %w", err)
	}
	return s, nil
}

func (s *socket) open(family, protocol int) error {
	// A blocking descriptor stays out of the runtime's poller. Each send is told not to wait.
	fd, err := unix.Socket(family, unix.SOCK_RAW|unix.SOCK_CLOEXEC, protocol)
	if err != nil {
		return err
	}
	s.file = os.NewFile(uintptr(fd), "inject")
	if s.raw, err = s.file.SyscallConn(); err != nil {
		return err
	}
	if family == unix.AF_PACKET {
		err = unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_VNET_HDR, 1)
	}
	return errors.Join(err, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, sendBuffer))
}

// Close may run beside a [Batch] that still has packets for the sockets.
func (s *Sockets) Close() {
	for _, file := range []*os.File{s.frames.file, s.ipv4.file, s.ipv6.file} {
		_ = file.Close() // it may be nil
	}
}
