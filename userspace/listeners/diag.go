package listeners

import (
	"encoding/binary"
	"net/netip"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// From linux/inet_diag.h. The netlink package's own SocketDiagTCP dumps every
// connection as well, and drops the cgroup.
const (
	sizeofRequest = 56 // struct inet_diag_req_v2
	sizeofMessage = 72 // struct inet_diag_msg
	attrCgroupID  = 21 // INET_DIAG_CGROUP_ID
)

// A Socket is a listening TCP socket.
type Socket struct {
	Addr          netip.AddrPort
	Inode, Cgroup uint64
}

// TCP returns the listening sockets of the calling thread's network namespace.
func TCP() ([]Socket, error) {
	var found []Socket
	for family, addrLen := range map[byte]int{unix.AF_INET: 4, unix.AF_INET6: 16} {
		body := make([]byte, sizeofRequest)
		body[0], body[1] = family, unix.IPPROTO_TCP
		binary.NativeEndian.PutUint32(body[4:], 1<<netlink.TCP_LISTEN)
		request := nl.NewNetlinkRequest(nl.SOCK_DIAG_BY_FAMILY, unix.NLM_F_DUMP)
		request.AddRawData(body)
		messages, err := request.Execute(unix.NETLINK_INET_DIAG, nl.SOCK_DIAG_BY_FAMILY)
		if err != nil {
			return nil, err
		}
		for _, message := range messages {
			if len(message) < sizeofMessage {
				continue
			}
			attrs, err := nl.ParseRouteAttrAsMap(message[sizeofMessage:])
			if err != nil {
				return nil, err
			}
			if id := attrs[attrCgroupID].Value; len(id) == 8 {
				addr, _ := netip.AddrFromSlice(message[8 : 8+addrLen])
				found = append(found, Socket{
					Addr:   netip.AddrPortFrom(addr.Unmap(), binary.BigEndian.Uint16(message[4:])),
					Inode:  uint64(binary.NativeEndian.Uint32(message[sizeofMessage-4:])),
					Cgroup: binary.NativeEndian.Uint64(id),
				})
			}
		}
	}
	return found, nil
}
