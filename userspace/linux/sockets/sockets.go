// Package sockets lists the TCP sockets of the calling thread's network
// namespace, each with its cgroup, through the kernel's socket diagnostics. It can
// also end their connections.
//
// vishvananda/netlink can list them too, but it drops the cgroup, and cannot
// ask for the listeners alone.
package sockets

import (
	"encoding/binary"
	"fmt"
	"net/netip"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// From linux/inet_diag.h.
const (
	requestSize     = 56 // struct inet_diag_req_v2
	cgroupAttribute = 21 // INET_DIAG_CGROUP_ID
)

// message is struct inet_diag_msg.
type message struct {
	Family, State, _, _ uint8
	Sport, Dport        [2]byte
	Src, Dst            [16]byte
	_                   uint32
	Cookie              [2]uint32
	_                   [4]uint32
	Inode               uint32
}

// A State is a set of TCP states.
type State uint32

// The states that can be asked for, alone or together.
const (
	Established State = 1 << unix.BPF_TCP_ESTABLISHED
	Listening   State = 1 << unix.BPF_TCP_LISTEN
	// Sending are the states of a socket whose FIN has yet to be acknowledged.
	Sending State = 1<<unix.BPF_TCP_FIN_WAIT1 | 1<<unix.BPF_TCP_CLOSING | 1<<unix.BPF_TCP_LAST_ACK
	// Connected are all in which a socket has a peer and is not Finished.
	Connected = Established | Sending | 1<<unix.BPF_TCP_CLOSE_WAIT | 1<<unix.BPF_TCP_FIN_WAIT2
	// Finished are those of one that expects no more packets.
	Finished State = 1<<unix.BPF_TCP_TIME_WAIT | 1<<unix.BPF_TCP_CLOSE
)

// A Socket is a TCP socket. Its IPv4 addresses are never mapped into IPv6.
type Socket struct {
	State                 State
	Local, Remote         netip.AddrPort
	Cookie, Inode, Cgroup uint64

	family uint8
	id     [48]byte // struct inet_diag_sockid, as the kernel gave it
}

// TCP returns the sockets that are in one of the states.
func TCP(states State) ([]Socket, error) {
	conn, err := netlink.Dial(unix.NETLINK_SOCK_DIAG, nil)
	if err != nil {
		return nil, fmt.Errorf("list sockets: %w", err)
	}
	defer conn.Close()

	var found []Socket
	for _, family := range []byte{unix.AF_INET, unix.AF_INET6} {
		request := make([]byte, requestSize)
		request[0], request[1] = family, unix.IPPROTO_TCP
		binary.NativeEndian.PutUint32(request[4:], uint32(states))
		replies, err := conn.Execute(netlink.Message{
			Header: netlink.Header{Type: unix.SOCK_DIAG_BY_FAMILY, Flags: netlink.Request | netlink.Dump},
			Data:   request,
		})
		if err != nil {
			return nil, fmt.Errorf("list sockets: %w", err)
		}
		for _, reply := range replies {
			socket, err := decode(reply.Data)
			if err != nil {
				return nil, fmt.Errorf("decode socket: %w", err)
			}
			found = append(found, socket)
		}
	}
	return found, nil
}

func decode(data []byte) (Socket, error) {
	var msg message
	size, err := binary.Decode(data, binary.NativeEndian, &msg)
	if err != nil {
		return Socket{}, err
	}
	endpoint := func(addr [16]byte, port [2]byte) netip.AddrPort {
		a := netip.AddrFrom16(addr).Unmap()
		if msg.Family == unix.AF_INET {
			a = netip.AddrFrom4([4]byte(addr[:4]))
		}
		return netip.AddrPortFrom(a, binary.BigEndian.Uint16(port[:]))
	}
	socket := Socket{
		State:  1 << msg.State,
		Local:  endpoint(msg.Src, msg.Sport),
		Remote: endpoint(msg.Dst, msg.Dport),
		Cookie: uint64(msg.Cookie[1])<<32 | uint64(msg.Cookie[0]),
		Inode:  uint64(msg.Inode),
		family: msg.Family,
		id:     [48]byte(data[4:]),
	}
	attributes, err := netlink.NewAttributeDecoder(data[size:])
	if err != nil {
		return Socket{}, err
	}
	for attributes.Next() {
		if attributes.Type() == cgroupAttribute {
			socket.Cgroup = attributes.Uint64()
		}
	}
	return socket, attributes.Err()
}
