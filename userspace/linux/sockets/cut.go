package sockets

import (
	"encoding/binary"
	"errors"
	"fmt"
	"unsafe"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// Destroy resets both ends of each socket, which TCP must have listed in the
// calling thread's namespace. The kernel compares the cookie, so a later socket
// with the same addresses is safe. Destroy returns the sockets that it had to
// leave, as a kernel without CONFIG_INET_DIAG_DESTROY leaves them all.
func Destroy(doomed []Socket) (left []Socket) {
	conn, err := netlink.Dial(unix.NETLINK_SOCK_DIAG, nil)
	if err != nil {
		return doomed
	}
	defer conn.Close()
	for _, socket := range doomed {
		request := make([]byte, requestSize)
		request[0], request[1] = socket.family, unix.IPPROTO_TCP
		binary.NativeEndian.PutUint32(request[4:], uint32(Connected))
		copy(request[8:], socket.id[:])
		_, err := conn.Execute(netlink.Message{
			Header: netlink.Header{Type: unix.SOCK_DESTROY, Flags: netlink.Request | netlink.Acknowledge},
			Data:   request,
		})
		if err != nil && !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.ESTALE) {
			left = append(left, socket)
		}
	}
	return left
}

// Disconnect resets both ends of the connection of a descriptor from [Borrow].
func Disconnect(fd int) error {
	nowhere := unix.RawSockaddr{Family: unix.AF_UNSPEC} // package unix has no Sockaddr for it
	if _, _, errno := unix.Syscall(unix.SYS_CONNECT, uintptr(fd), uintptr(unsafe.Pointer(&nowhere)), unsafe.Sizeof(nowhere)); errno != 0 {
		return fmt.Errorf("disconnect a socket: %w", errno)
	}
	return nil
}
