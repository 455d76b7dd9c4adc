// Package repair makes TCP sockets that are in the middle of a connection from
// the start, with the kernel's TCP_REPAIR. No packet is sent in making one.
package repair

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"egress-guard/userspace/linux/netns"
)

// From linux/tcp.h.
const (
	receiveQueue = 1
	sendQueue    = 2
	maxUserMSS   = 32767
)

// MaxWindow is the largest receive window that a new socket's buffer is enlarged for. It
// has room for several of lo's segments, because a sender waits 200 ms for a window that is
// smaller than its next one.
const MaxWindow = 192 << 10

// End is one end of an established connection that has nothing in flight.
type End struct {
	Local, Remote netip.AddrPort

	SendSeq, ReceiveSeq       uint32
	SendWindow, ReceiveWindow uint32
	SendScale, ReceiveScale   uint8
	MSS                       uint16 // with room for options
	SACK, Timestamps          bool
	Clock                     uint32 // no timestamp that it sends is older

	// Options are set last, before any packet can be sent.
	Options []Option
}

// Option is an integer socket option.
type Option struct{ Level, Name, Value int }

// Socket makes the end's socket in a namespace. If its tuple is taken, the error
// is EADDRNOTAVAIL. Closing it resets the connection, unless SO_LINGER is cleared:
// if the process dies, a cut stream must not look complete.
func Socket(ns *netns.Namespace, end End) (*net.TCPConn, error) {
	family := unix.AF_INET6
	if end.Local.Addr().Is4() {
		family = unix.AF_INET
	}
	var fd int
	err := ns.Do(func() (err error) {
		fd, err = unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		return os.NewSyscallError("socket", err)
	})
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(fd), "repaired")
	defer file.Close()
	if err := end.establish(fd); err != nil {
		return nil, fmt.Errorf("repair a socket: %w", err)
	}
	conn, err := net.FileConn(file)
	if err != nil {
		return nil, err
	}
	tcp := conn.(*net.TCPConn)
	// Package net has just turned keepalive on, with times of its own.
	if err := set(fd, end.Options...); err != nil {
		_ = tcp.Close()
		return nil, err
	}
	return tcp, nil
}

func (e *End) establish(fd int) error {
	tcp := func(name int, value uint32) Option { return Option{unix.SOL_TCP, name, int(int32(value))} }
	err := set(fd,
		tcp(unix.TCP_REPAIR, unix.TCP_REPAIR_ON), // which also lets any number of sockets share the port
		tcp(unix.TCP_REPAIR_QUEUE, sendQueue), tcp(unix.TCP_QUEUE_SEQ, e.SendSeq),
		tcp(unix.TCP_REPAIR_QUEUE, receiveQueue), tcp(unix.TCP_QUEUE_SEQ, e.ReceiveSeq),
		tcp(unix.TCP_MAXSEG, min(uint32(e.MSS), maxUserMSS)),
	)
	if err != nil {
		return err
	}
	makeRoom(fd, int(min(e.ReceiveWindow, MaxWindow)))
	if err := unix.Bind(fd, sockaddr(e.Local)); err != nil {
		return os.NewSyscallError("bind", err)
	}
	if err := unix.Connect(fd, sockaddr(e.Remote)); err != nil {
		return os.NewSyscallError("connect", err)
	}

	agreed := []unix.TCPRepairOpt{
		{Code: unix.TCPOPT_MAXSEG, Val: uint32(e.MSS)},
		{Code: unix.TCPOPT_WINDOW, Val: uint32(e.SendScale) | uint32(e.ReceiveScale)<<16},
	}
	if e.SACK {
		agreed = append(agreed, unix.TCPRepairOpt{Code: unix.TCPOPT_SACK_PERMITTED})
	}
	if e.Timestamps {
		agreed = append(agreed, unix.TCPRepairOpt{Code: unix.TCPOPT_TIMESTAMP})
	}
	if err := unix.SetsockoptTCPRepairOpt(fd, unix.SOL_TCP, unix.TCP_REPAIR_OPTIONS, agreed); err != nil {
		return os.NewSyscallError("setsockopt TCP_REPAIR_OPTIONS", err)
	}
	// As struct tcp_repair_window: snd_wl1, snd_wnd, max_window, rcv_wnd and rcv_wup.
	window := [...]uint32{e.ReceiveSeq, e.SendWindow, e.SendWindow, e.ReceiveWindow, e.ReceiveSeq}
	raw := unsafe.String((*byte)(unsafe.Pointer(&window)), unsafe.Sizeof(window))
	if err := unix.SetsockoptString(fd, unix.SOL_TCP, unix.TCP_REPAIR_WINDOW, raw); err != nil {
		return os.NewSyscallError("setsockopt TCP_REPAIR_WINDOW", err)
	}
	if err := unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}); err != nil {
		return os.NewSyscallError("setsockopt SO_LINGER", err)
	}
	return set(fd,
		tcp(unix.TCP_TIMESTAMP, (e.Clock+1)&^1), // from Linux 6.7 on, an odd value means microseconds
		Option{unix.SOL_TCP, unix.TCP_REPAIR, unix.TCP_REPAIR_OFF_NO_WP},
		Option{unix.SOL_SOCKET, unix.SO_REUSEADDR, 1}, // a server may still come to listen on the port
	)
}

// makeRoom enlarges the receive buffer for a window, and leaves the kernel free to tune it.
// The kernel drops what a window allows and the buffer cannot hold, so a failure costs only
// retransmissions.
func makeRoom(fd, window int) {
	// The kernel doubles the size that it is given, for its own overhead.
	if size, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF); size < 2*window {
		_ = set(fd, Option{unix.SOL_SOCKET, unix.SO_RCVBUF, window}, Option{unix.SOL_SOCKET, unix.SO_BUF_LOCK, 0})
	}
}

// Probe has a socket ask its peer for an acknowledgement. A peer that has lost the
// connection answers with a reset.
func Probe(fd int) error {
	return set(fd,
		Option{unix.SOL_TCP, unix.TCP_REPAIR, unix.TCP_REPAIR_ON}, Option{unix.SOL_TCP, unix.TCP_REPAIR, unix.TCP_REPAIR_OFF},
		Option{unix.SOL_SOCKET, unix.SO_REUSEADDR, 1},
	)
}

func set(fd int, options ...Option) error {
	for _, o := range options {
		if err := unix.SetsockoptInt(fd, o.Level, o.Name, o.Value); err != nil {
			return fmt.Errorf("setsockopt %d/%d: %w", o.Level, o.Name, err)
		}
	}
	return nil
}

func sockaddr(a netip.AddrPort) unix.Sockaddr {
	if a.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: a.Addr().As4(), Port: int(a.Port())}
	}
	return &unix.SockaddrInet6{Addr: a.Addr().As16(), Port: int(a.Port())}
}
