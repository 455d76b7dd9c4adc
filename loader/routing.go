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

// RouteTable delivers every address locally. Marked packets are routed by it.
const RouteTable = 9464

const (
	rulePriority = 1
	// Without this, a packet on lo from one of the host's addresses is a martian.
	acceptLocalPath = "/proc/sys/net/ipv4/conf/lo/accept_local"
)

// noIPv6 are the answers of a kernel, or a namespace, that has IPv6 turned off.
var noIPv6 = []error{unix.EAFNOSUPPORT, unix.EOPNOTSUPP, unix.EACCES}

// installRouting has marked packets on lo delivered locally. The first time, it
// drops a rule that an earlier agent left for another mark.
func installRouting(file recordFile, mark uint32, first bool) (ipv6 bool, err error) {
	if err := prepareLoopback(file); err != nil {
		return false, err
	}
	install := func(family int) error {
		if first {
			if err := removeRules(family, mark); err != nil {
				return err
			}
		}
		rule := netlink.NewRule()
		rule.Family, rule.Priority, rule.Table = family, rulePriority, RouteTable
		rule.Mark, rule.Mask, rule.IifName = mark, &mark, "lo"
		rule.Protocol = unix.RTPROT_KERNEL // which systemd-networkd leaves alone
		return errors.Join(
			ignore(netlink.RouteAdd(localRoute(family)), unix.EEXIST),
			ignore(netlink.RuleAdd(rule), unix.EEXIST),
		)
	}
	err6 := install(unix.AF_INET6)
	if err := errors.Join(install(unix.AF_INET), ignore(err6, noIPv6...)); err != nil {
		return false, fmt.Errorf("route by mark: %w", err)
	}
	return err6 == nil, nil
}

func prepareLoopback(file recordFile) error {
	lo, err := netlink.LinkByIndex(LoopbackIndex)
	if err != nil {
		return fmt.Errorf("find lo: %w", err)
	}
	acceptLocal, err := os.ReadFile(acceptLocalPath)
	if err != nil {
		return err
	}
	down, strict := lo.Attrs().Flags&net.FlagUp == 0, bytes.HasPrefix(acceptLocal, []byte("0"))
	err = file.update(func(r *record) { r.SetAcceptLocal = r.SetAcceptLocal || strict })
	if err == nil && down {
		err = netlink.LinkSetUp(lo)
	}
	if err == nil && strict {
		err = os.WriteFile(acceptLocalPath, []byte("1"), 0)
	}
	return err
}

func localRoute(family int) *netlink.Route {
	size := net.IPv6len
	if family == unix.AF_INET {
		size = net.IPv4len
	}
	return &netlink.Route{
		Dst:       &net.IPNet{IP: make(net.IP, size), Mask: make(net.IPMask, size)},
		LinkIndex: LoopbackIndex,
		Table:     RouteTable,
		Type:      unix.RTN_LOCAL,
		Scope:     unix.RT_SCOPE_HOST,
		Protocol:  unix.RTPROT_KERNEL,
	}
}

// removeRules removes our rules, but for the one with this mark.
func removeRules(family int, keep uint32) error {
	rules, err := netlink.RuleListFiltered(family, &netlink.Rule{Table: RouteTable}, netlink.RT_FILTER_TABLE)
	errs := []error{err}
	for _, rule := range rules {
		if rule.Priority == rulePriority && rule.Mark != keep {
			errs = append(errs, ignore(netlink.RuleDel(&rule), unix.ENOENT))
		}
	}
	return errors.Join(errs...)
}

func removeRouting(r record) error {
	remove := func(family int) error {
		return errors.Join(removeRules(family, 0), ignore(netlink.RouteDel(localRoute(family)), unix.ESRCH, unix.ENOENT))
	}
	errs := []error{remove(unix.AF_INET), ignore(remove(unix.AF_INET6), noIPv6...)}
	if r.SetAcceptLocal {
		errs = append(errs, os.WriteFile(acceptLocalPath, []byte("0"), 0))
	}
	// lo stays up: whoever sets the namespace up may have wanted it so meanwhile.
	return errors.Join(errs...)
}
