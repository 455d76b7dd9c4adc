package sockets

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// A Finder looks sockets up one at a time, which is far cheaper than a list of all.
type Finder struct{ conn *netlink.Conn }

// NewFinder returns a Finder for the calling thread's namespace. It can be used from anywhere.
func NewFinder() (*Finder, error) {
	conn, err := netlink.Dial(unix.NETLINK_SOCK_DIAG, nil)
	if err != nil {
		return nil, fmt.Errorf("look sockets up: %w", err)
	}
	return &Finder{conn}, nil
}

// Close closes the Finder.
func (f *Finder) Close() error { return f.conn.Close() }

// State returns the state of a connection's socket, which is Finished if there is none.
func (f *Finder) State(local, remote netip.AddrPort) (State, error) {
	request := make([]byte, requestSize)
	request[0], request[1] = unix.AF_INET6, unix.IPPROTO_TCP
	if local.Addr().Is4() {
		request[0] = unix.AF_INET
	}
	id := request[8:] // struct inet_diag_sockid
	binary.BigEndian.PutUint16(id[0:], local.Port())
	binary.BigEndian.PutUint16(id[2:], remote.Port())
	copy(id[4:], local.Addr().AsSlice())
	copy(id[20:], remote.Addr().AsSlice())
	binary.NativeEndian.PutUint64(id[40:], ^uint64(0)) // whatever its cookie

	replies, err := f.conn.Execute(netlink.Message{Header: netlink.Header{Type: unix.SOCK_DIAG_BY_FAMILY, Flags: netlink.Request}, Data: request})
	if errors.Is(err, unix.ENOENT) {
		return Finished, nil
	} else if err != nil {
		return 0, fmt.Errorf("look a socket up: %w", err)
	}
	socket, err := decode(replies[0].Data)
	if socket.State == Listening { // the kernel falls back on one
		return Finished, err
	}
	return socket.State, err
}
