package steer

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"egress-guard/userspace/netns"
	"egress-guard/userspace/roster"
)

// Unguarded counts each function's open connections that would be steered if
// they were made now: those older than the policy or the agent.
func (s *Steerer) Unguarded(functions []Function) (map[string]int, error) {
	type owner struct {
		function string
		roster.Member
	}
	owners, inodes := map[uint64]owner{}, map[uint64]bool{}
	for _, f := range functions {
		for _, member := range f.Members {
			owners[member.ID] = owner{f.Name, member}
		}
		for _, ns := range f.Namespaces {
			inodes[ns.Inode] = true
		}
	}
	delete(owners, s.Datapath.OwnCgroup())

	var (
		outbound []socket
		errs     []error
	)
	for _, n := range s.namespaces.list() {
		n.mu.Lock()
		if !n.retired && n.ns != nil && inodes[n.ns.Inode()] {
			sockets, err := outboundSockets(n.ns)
			outbound, errs = append(outbound, sockets...), append(errs, err)
		}
		n.mu.Unlock()
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	steered := map[uint64]bool{}
	for r := range s.relays {
		steered[r.socket] = true
	}
	counts := map[string]int{}
	for _, sock := range outbound {
		o, ok := owners[sock.cgroup]
		if !ok || steered[sock.cookie] || s.holds[sock.cookie] != nil || !o.Policy.Steers(sock.remote) {
			continue
		}
		local := sock.remote.Addr().IsLoopback() || sock.remote.Addr() == sock.local.Addr()
		if o.Pod == "" || !local { // in a pod that is most likely a sidecar's, and no egress
			counts[o.function]++
		}
	}
	return counts, errors.Join(errs...)
}

type socket struct {
	cookie, cgroup uint64
	local, remote  netip.AddrPort
	listening      bool
}

// outboundSockets returns the established TCP sockets that no listener accepted.
func outboundSockets(ns *netns.Namespace) ([]socket, error) {
	var conn *netlink.Conn
	err := ns.Do(func() (err error) {
		conn, err = netlink.Dial(unix.NETLINK_SOCK_DIAG, nil)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("list sockets: %w", err)
	}
	defer conn.Close()

	var sockets []socket
	served := map[uint16]bool{}
	for _, family := range []byte{unix.AF_INET, unix.AF_INET6} {
		request := make([]byte, 56) // struct inet_diag_req_v2
		request[0], request[1] = family, unix.IPPROTO_TCP
		binary.NativeEndian.PutUint32(request[4:], 1<<unix.BPF_TCP_ESTABLISHED|1<<unix.BPF_TCP_LISTEN)
		replies, err := conn.Execute(netlink.Message{
			Header: netlink.Header{Type: unix.SOCK_DIAG_BY_FAMILY, Flags: netlink.Request | netlink.Dump},
			Data:   request,
		})
		if err != nil {
			return nil, fmt.Errorf("list sockets: %w", err)
		}
		for _, reply := range replies {
			sock, err := decodeSocket(reply.Data)
			if err != nil {
				return nil, fmt.Errorf("list sockets: %w", err)
			}
			if sock.listening {
				served[sock.local.Port()] = true
			}
			sockets = append(sockets, sock)
		}
	}
	return slices.DeleteFunc(sockets, func(sock socket) bool { return served[sock.local.Port()] }), nil
}

// decodeSocket exists because vishvananda/netlink drops the cgroup.
func decodeSocket(data []byte) (socket, error) {
	const cgroupAttribute = 21 // INET_DIAG_CGROUP_ID
	var msg struct {           // struct inet_diag_msg
		Family, State, _, _ uint8
		Sport, Dport        [2]byte
		Src, Dst            [16]byte
		_                   uint32
		Cookie              [2]uint32
		_                   [5]uint32
	}
	size, err := binary.Decode(data, binary.NativeEndian, &msg)
	if err != nil {
		return socket{}, err
	}
	endpoint := func(addr [16]byte, port [2]byte) netip.AddrPort {
		a := netip.AddrFrom16(addr).Unmap()
		if msg.Family == unix.AF_INET {
			a = netip.AddrFrom4([4]byte(addr[:4]))
		}
		return netip.AddrPortFrom(a, binary.BigEndian.Uint16(port[:]))
	}
	sock := socket{
		cookie:    uint64(msg.Cookie[1])<<32 | uint64(msg.Cookie[0]),
		local:     endpoint(msg.Src, msg.Sport),
		remote:    endpoint(msg.Dst, msg.Dport),
		listening: msg.State == unix.BPF_TCP_LISTEN,
	}
	attributes, err := netlink.NewAttributeDecoder(data[size:])
	if err != nil {
		return socket{}, err
	}
	for attributes.Next() {
		if attributes.Type() == cgroupAttribute {
			sock.cgroup = attributes.Uint64()
		}
	}
	return sock, attributes.Err()
}
