package inbound

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"egress-guard/userspace/netns"
)

// From linux/inet_diag.h. The netlink package's own socket dump can neither
// ask for listeners alone nor report their cgroups.
const (
	inetDiagRequestSize = 56 // struct inet_diag_req_v2
	inetDiagMessageSize = 72 // struct inet_diag_msg, which ends with the inode
	inetDiagCgroupID    = 21
)

// listeners are the listening sockets of a network namespace, by inode.
type listeners struct {
	tcp    map[uint64]uint64 // the id of the socket's cgroup
	unix   map[uint64]bool
	served bool // whether the namespace has ever accepted a TCP connection
}

func findListeners(ns *netns.Namespace) (*listeners, error) {
	l := &listeners{tcp: map[uint64]uint64{}, unix: map[uint64]bool{}}
	return l, ns.Do(func() error {
		return errors.Join(l.readTCP(unix.AF_INET), l.readTCP(unix.AF_INET6), l.readUnix(), l.readServed())
	})
}

func (l *listeners) readTCP(family byte) error {
	query := make([]byte, inetDiagRequestSize)
	query[0], query[1] = family, unix.IPPROTO_TCP
	binary.NativeEndian.PutUint32(query[4:], 1<<netlink.TCP_LISTEN)
	request := nl.NewNetlinkRequest(nl.SOCK_DIAG_BY_FAMILY, unix.NLM_F_DUMP)
	request.AddRawData(query)

	messages, err := request.Execute(unix.NETLINK_SOCK_DIAG, nl.SOCK_DIAG_BY_FAMILY)
	if err != nil {
		// Not wrapped: a missing module gives ENOENT, like a process that ended.
		return errors.New("list TCP listeners (is the tcp_diag module available?): " + err.Error())
	}
	for _, message := range messages {
		attributes, err := nl.ParseRouteAttrAsMap(message[inetDiagMessageSize:])
		if err != nil {
			return fmt.Errorf("list TCP listeners: %w", err)
		}
		inode := binary.NativeEndian.Uint32(message[inetDiagMessageSize-4:])
		if cgroup := attributes[inetDiagCgroupID].Value; len(cgroup) == 8 {
			l.tcp[uint64(inode)] = binary.NativeEndian.Uint64(cgroup)
		}
	}
	return nil
}

func (l *listeners) readUnix() error {
	const flagsColumn, inodeColumn, accepting = 3, 6, "00010000"

	table, err := os.ReadFile("/proc/thread-self/net/unix")
	if err != nil {
		return err
	}
	for line := range strings.Lines(string(table)) {
		fields := strings.Fields(line)
		if len(fields) <= inodeColumn || fields[flagsColumn] != accepting {
			continue
		}
		// A socket's name can hold anything, a line that looks like this included.
		if inode, err := strconv.ParseUint(fields[inodeColumn], 10, 64); err == nil {
			l.unix[inode] = true
		}
	}
	return nil
}

func (l *listeners) readServed() error {
	snmp, err := os.ReadFile("/proc/thread-self/net/snmp")
	if err != nil {
		return err
	}
	column := -1 // a line of names comes before the line of values
	for line := range strings.Lines(string(snmp)) {
		fields := strings.Fields(line)
		if column >= 0 && column < len(fields) {
			l.served = fields[column] != "0"
			return nil
		}
		column = slices.Index(fields, "PassiveOpens")
	}
	return errors.New("no PassiveOpens in /proc/net/snmp")
}
