package loader

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"os"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// LoopbackIndex is the index of lo in every namespace.
const LoopbackIndex = 1

// A packet that TC puts on lo has no route yet. Without these two it is a martian,
// for it comes from one of the host's own addresses, or from 127.0.0.0/8. They
// change nothing for a packet that was routed to lo, or that comes from outside.
const (
	acceptLocalPath   = "/proc/sys/net/ipv4/conf/lo/accept_local"
	routeLocalnetPath = "/proc/sys/net/ipv4/conf/lo/route_localnet"
)

// prepareLoopback readies lo for the agent's packets, and reports whether it has IPv6.
func prepareLoopback(file undoFile) (ipv6 bool, err error) {
	lo, err := netlink.LinkByIndex(LoopbackIndex)
	if err != nil {
		return false, fmt.Errorf("find lo: %w", err)
	}
	strict, noLocalnet := isOff(acceptLocalPath), isOff(routeLocalnetPath)
	err = file.update(func(r *undoList) {
		r.SetAcceptLocal, r.SetRouteLocalnet = r.SetAcceptLocal || strict, r.SetRouteLocalnet || noLocalnet
	})
	if err == nil && lo.Attrs().Flags&net.FlagUp == 0 {
		err = netlink.LinkSetUp(lo)
	}
	if err != nil {
		return false, err
	}
	return hasIPv6Loopback(), errors.Join(setIf(strict, acceptLocalPath, "1"), setIf(noLocalnet, routeLocalnetPath, "1"))
}

// loopbackDamaged reports whether a setting has been undone. Netlink does not announce that.
func loopbackDamaged() bool { return isOff(acceptLocalPath) || isOff(routeLocalnetPath) }

// restoreLoopback undoes the two settings. It leaves lo up, because the namespace's owner
// may have come to rely on that.
func restoreLoopback(r undoList) error {
	return errors.Join(setIf(r.SetAcceptLocal, acceptLocalPath, "0"), setIf(r.SetRouteLocalnet, routeLocalnetPath, "0"))
}

func isOff(path string) bool {
	value, _ := os.ReadFile(path) // a write to it then says what is wrong
	return !bytes.HasPrefix(value, []byte("1"))
}

func setIf(needed bool, path, value string) error {
	if !needed {
		return nil
	}
	return os.WriteFile(path, []byte(value), 0)
}

func hasIPv6Loopback() bool {
	fd, err := unix.Socket(unix.AF_INET6, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return !errors.Is(err, unix.EAFNOSUPPORT) // another error, such as a lack of descriptors, does not mean that IPv6 is off
	}
	defer unix.Close(fd)
	return !errors.Is(unix.Bind(fd, &unix.SockaddrInet6{Addr: [16]byte{15: 1}}), unix.EADDRNOTAVAIL)
}
