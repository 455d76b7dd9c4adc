package policy

import (
	"math"
	"net/netip"
	"regexp"
	"slices"
	"strings"
)

// defaultSkipPorts are those of SSH, mail, DNS, databases and queues, which
// carry no HTTP, and of OTLP, whose exports are no calls.
var defaultSkipPorts = []uint16{22, 25, 53, 465, 587, 3306, 4317, 4318, 5432, 6379, 9092, 11211, 27017}

var hostSyntax = regexp.MustCompile(`^(\*\.)?([-a-z0-9_]{1,63}\.)*[-a-z0-9_]{1,63}$`)

func (p *Policy) readDestinations(skip, only value) {
	skipped, kept := skip.fields("skip.", destinationKeys...), only.fields("only.", destinationKeys...)
	p.Skip = Destinations{readPorts(skipped["ports"]), readCIDRs(skipped["cidrs"])}
	p.Only = Destinations{readPorts(kept["ports"]), readCIDRs(kept["cidrs"])}

	// An empty only list could mean everything or nothing.
	for _, key := range destinationKeys {
		if v := kept[key]; v.present() && len(v.list(MaxListLen)) == 0 {
			v.fail("%s is empty; list what to guard, or remove it to guard everything", v.name)
		}
	}
	isKept := func(port uint16) bool { return slices.Contains(p.Only.Ports, port) }
	if !skipped["ports"].present() {
		p.Skip.Ports = slices.DeleteFunc(slices.Clone(defaultSkipPorts), isKept)
	} else if i := slices.IndexFunc(p.Skip.Ports, isKept); i >= 0 {
		kept["ports"].fail("port %d is in both skip.ports and only.ports; remove it from one", p.Skip.Ports[i])
	}
	for _, wanted := range p.Only.CIDRs {
		covers := func(prefix netip.Prefix) bool {
			return prefix.Bits() <= wanted.Bits() && prefix.Contains(wanted.Addr())
		}
		if i := slices.IndexFunc(p.Skip.CIDRs, covers); i >= 0 {
			kept["cidrs"].fail("%s would never be guarded, since skip.cidrs has %s and skip wins; remove one", wanted, p.Skip.CIDRs[i])
		}
	}
}

func readPorts(v value) []uint16 {
	var ports []uint16
	for _, item := range v.list(MaxListLen) {
		port, ok := parseInteger(item.text(), 1, math.MaxUint16)
		if !ok {
			item.fail("%s is not a port; list numbers from 1 to 65535, such as [80, 8080]", quote(item.text()))
		}
		ports = append(ports, uint16(port))
	}
	slices.Sort(ports)
	return slices.Compact(ports)
}

func readCIDRs(v value) []netip.Prefix {
	var prefixes []netip.Prefix
	for _, item := range v.list(MaxListLen) {
		prefix, ok := parseCIDR(item.text())
		if !ok {
			item.fail("%s is not a CIDR or an address; write one such as 10.0.0.0/8 or fd00::/8 (names are not looked up)", quote(item.text()))
		}
		prefixes = append(prefixes, prefix)
	}
	slices.SortFunc(prefixes, netip.Prefix.Compare)
	return slices.Compact(prefixes)
}

func parseCIDR(text string) (netip.Prefix, bool) {
	if addr, err := netip.ParseAddr(text); err == nil && addr.Zone() == "" {
		return netip.PrefixFrom(addr.Unmap(), addr.Unmap().BitLen()), true
	}
	prefix, err := netip.ParsePrefix(text)
	prefix = prefix.Masked()
	if prefix.Addr().Is4In6() {
		prefix = netip.PrefixFrom(prefix.Addr().Unmap(), prefix.Bits()-96)
	}
	return prefix, err == nil
}

func (p *Policy) readTLS(v value) {
	inspect := v.fields("tls.", tlsKeys...)["inspect"]
	p.inspectLine = inspect.line
	for _, item := range inspect.list(MaxListLen) {
		host := canonicalHost(item.text())
		addr, err := netip.ParseAddr(host)
		switch {
		case err == nil && addr.Zone() == "":
		case strings.ContainsAny(host, "/:"):
			item.fail("%s is not a host; leave out the scheme, port and path", quote(item.text()))
		case len(host) > maxNameLen || !hostSyntax.MatchString(host):
			item.fail(`%s is not a host; write an ASCII name such as api.example.com, "*.example.com", or an address`, quote(item.text()))
		}
		if !slices.Contains(p.Inspect, host) {
			p.Inspect = append(p.Inspect, host)
		}
	}
}
