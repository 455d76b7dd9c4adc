package sandbox

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"egress-guard/userspace/linux/netns"
)

// Host is a network namespace with its loopback up and no way out
// to the machine's own network.
type Host struct {
	*netns.Namespace
	// Netlink configures the host from any goroutine.
	Netlink *netlink.Handle
}

// NewHost makes a host with no interface but lo.
func NewHost() (*Host, error) {
	ns, err := netns.New()
	if err != nil {
		return nil, err
	}
	h := &Host{Namespace: ns}
	if err := ns.Do(func() (err error) {
		h.Netlink, err = netlink.NewHandle(unix.NETLINK_ROUTE)
		return err
	}); err != nil {
		return nil, errors.Join(fmt.Errorf("open netlink: %w", err), ns.Close())
	}
	if err := h.Netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1}}); err != nil {
		return nil, errors.Join(fmt.Errorf("raise lo: %w", err), h.Close())
	}
	return h, nil
}

// Close lets go of the host. It ends with its last process and socket.
func (h *Host) Close() error {
	h.Netlink.Close()
	return h.Namespace.Close()
}

// DialContext connects from the host, in the cgroup of this process. The
// address must be numeric.
func (h *Host) DialContext(ctx context.Context, network, address string) (conn net.Conn, err error) {
	err = h.Do(func() error {
		conn, err = new(net.Dialer).DialContext(ctx, network, address)
		return err
	})
	return conn, err
}

// End is one end of a cable.
type End struct {
	Host      *Host
	Interface string
	Addrs     []netip.Prefix
}

// Connect joins two hosts with a veth pair that carries packets as soon as
// Connect returns. The ends' addresses correspond by position.
func Connect(a, b End) error {
	if err := a.Host.Netlink.LinkAdd(&netlink.Veth{
		LinkAttrs:     netlink.LinkAttrs{Name: a.Interface, TxQLen: -1},
		PeerName:      b.Interface,
		PeerNamespace: netlink.NsFd(b.Host.FD()),
		PeerTxQLen:    -1,
	}); err != nil {
		return fmt.Errorf("add veth %s: %w", a.Interface, err)
	}
	linkA, errA := a.raise()
	linkB, errB := b.raise()
	if err := errors.Join(errA, errB); err != nil {
		return err
	}
	return errors.Join(a.meet(linkA, b.Addrs, linkB), b.meet(linkB, a.Addrs, linkA))
}

func (e End) raise() (netlink.Link, error) {
	link, err := e.Host.Netlink.LinkByName(e.Interface)
	if err != nil {
		return nil, fmt.Errorf("find %s: %w", e.Interface, err)
	}
	for _, addr := range e.Addrs {
		if err := e.Host.Netlink.AddrAdd(link, &netlink.Addr{IPNet: IPNet(addr), Flags: unix.IFA_F_NODAD}); err != nil {
			return nil, fmt.Errorf("add %s to %s: %w", addr, e.Interface, err)
		}
	}
	return link, e.Host.Netlink.LinkSetUp(link)
}

// meet waits for the carrier, and makes the peer a permanent neighbour: the
// first solicitation on a new link is often lost, which costs a second.
func (e End) meet(link netlink.Link, peerAddrs []netip.Prefix, peer netlink.Link) error {
	for deadline := time.Now().Add(time.Minute); link.Attrs().OperState != netlink.OperUp; {
		if time.Now().After(deadline) {
			return fmt.Errorf("%s has no carrier", e.Interface)
		}
		time.Sleep(200 * time.Microsecond)
		var err error
		if link, err = e.Host.Netlink.LinkByName(e.Interface); err != nil {
			return fmt.Errorf("find %s: %w", e.Interface, err)
		}
	}
	for _, addr := range peerAddrs {
		if err := e.Host.Netlink.NeighSet(&netlink.Neigh{
			LinkIndex:    link.Attrs().Index,
			State:        netlink.NUD_PERMANENT,
			IP:           addr.Addr().AsSlice(),
			HardwareAddr: peer.Attrs().HardwareAddr,
		}); err != nil {
			return fmt.Errorf("add neighbour %s: %w", addr.Addr(), err)
		}
	}
	return nil
}

// IPNet converts a prefix to the form that netlink takes.
func IPNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}
