package listeners

import (
	"encoding/binary"
	"net/netip"
	"slices"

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

// listening returns the addresses at which the cgroups with these ids listen for
// TCP, in the calling thread's namespace.
func listening(cgroups []uint64) ([]netip.AddrPort, error) {
	var found []netip.AddrPort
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
			if id := attrs[attrCgroupID].Value; len(id) == 8 && slices.Contains(cgroups, binary.NativeEndian.Uint64(id)) {
				addr, _ := netip.AddrFromSlice(message[8 : 8+addrLen])
				found = append(found, netip.AddrPortFrom(addr.Unmap(), binary.BigEndian.Uint16(message[4:])))
			}
		}
	}
	return found, nil
}
