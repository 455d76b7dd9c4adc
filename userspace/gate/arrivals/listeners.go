package arrivals

import (
	"errors"
	"os"
	"slices"
	"strconv"
	"strings"

	"egress-guard/userspace/linux/netns"
	"egress-guard/userspace/linux/sockets"
)

// listening holds the listening sockets of a network namespace, by inode.
type listening struct {
	tcp    map[uint64]uint64 // the id of the socket's cgroup
	unix   map[uint64]bool
	served bool // whether the namespace has ever accepted a TCP connection
}

func findListeners(ns *netns.Namespace) (*listening, error) {
	l := &listening{tcp: map[uint64]uint64{}, unix: map[uint64]bool{}}
	return l, ns.Do(func() error {
		return errors.Join(l.readTCP(), l.readUnix(), l.readServed())
	})
}

func (l *listening) readTCP() error {
	listeners, err := sockets.TCP(sockets.Listening)
	if err != nil {
		// Not wrapped: a missing module gives ENOENT, like a process that ended.
		return errors.New(err.Error() + "; is the tcp_diag module available?")
	}
	for _, socket := range listeners {
		l.tcp[socket.Inode] = socket.Cgroup
	}
	return nil
}

func (l *listening) readUnix() error {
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

func (l *listening) readServed() error {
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
