package loader

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/google/nftables"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Earlier releases ended every connection in the agent. An upgrade from one finds
// these, which that agent needs until it has drained.
const (
	legacyPin          = "flows"
	legacyFilterHandle = 0xe6
	legacyRulePriority = 1
	// LegacyRouteTable is where their rule for the mark points.
	LegacyRouteTable = 9464
)

func (s State) hasLegacy() bool {
	_, err := os.Stat(filepath.Join(s.pins(), legacyPin))
	return err == nil
}

// ForgetLegacy begins to adopt connections. Call it once no earlier agent runs:
// the connections that such an agent relays look unguarded, and would be charged twice.
func (d *Datapath) ForgetLegacy() error {
	return errors.Join(ignore(os.Remove(filepath.Join(d.state.pins(), legacyPin)), fs.ErrNotExist), d.objects.Adopting.Set(true))
}

// RemoveLegacy removes what an earlier release has left in the namespace.
func (h *Hooks) RemoveLegacy() error {
	return inside(h.ns, func() error {
		removeErr := removeLegacy()
		_, err := h.installNotrack(false)
		return errors.Join(removeErr, err, removePrerouting())
	})
}

// removePrerouting removes the chain that earlier releases had in place of lo's. While such an
// agent runs, it would answer that by putting back its own rules in both chains.
func removePrerouting() error {
	var conn nftables.Conn
	chain, err := conn.ListChain(nfTable, "prerouting") // a deletion that fails takes the kernel milliseconds
	if err != nil {
		return nil //nolint:nilerr // the library hides ENOENT, and a chain that stays only costs time
	}
	conn.DelChain(chain)
	return ignore(conn.Flush(), unix.ENOENT)
}

func removeLegacy() error {
	var errs []error
	for _, family := range []int{unix.AF_INET, unix.AF_INET6} {
		// A kernel that cannot list rules or routes of a family has none of ours.
		rules, _ := netlink.RuleListFiltered(family, &netlink.Rule{Table: LegacyRouteTable}, netlink.RT_FILTER_TABLE)
		for _, rule := range rules {
			if rule.Priority == legacyRulePriority && rule.IifName == "lo" {
				errs = append(errs, ignore(netlink.RuleDel(&rule), unix.ENOENT))
			}
		}
		if len(rules) == 0 {
			continue
		}
		routes, _ := netlink.RouteListFiltered(family, &netlink.Route{Table: LegacyRouteTable}, netlink.RT_FILTER_TABLE)
		for _, route := range routes {
			if route.Type == unix.RTN_LOCAL && route.LinkIndex == LoopbackIndex {
				errs = append(errs, ignore(netlink.RouteDel(&route), unix.ESRCH, unix.ENOENT))
			}
		}
	}
	devices, err := listInterfaces()
	for _, device := range devices {
		errs = append(errs, removeFilter(device, netlink.HANDLE_MIN_EGRESS, legacyFilterHandle))
	}
	return errors.Join(append(errs, err)...)
}
