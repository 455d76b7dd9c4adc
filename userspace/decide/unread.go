package decide

import (
	"bytes"
	"cmp"
	"slices"
	"strings"

	"egress-guard/policy"
	"egress-guard/userspace/decide/callgraph"
)

// maxUnreadHosts is how many hosts are remembered of each function.
const maxUnreadHosts = 32

// An unreadHost is a host that a function sends to on unread connections.
type unreadHost struct {
	authority string // host:port
	origin    string // https://host[:port]
	name      []byte // the host alone
	bytes     int64
	turn      uint64  // of the last send
	sender    *Caller // nil if that was before an upgrade
	// These say what the function's ClientHellos to it have offered.
	offeredHTTP, offeredOther bool

	// rule is the match of policy for the host, or nil.
	policy *policy.Policy
	rule   *policy.Rule
}

// SentUnread notes that the caller has sent bytes, which may be 0, on an unread
// connection to authority, a host and a port. It must be called in order with
// the caller's arrivals.
func (c *Caller) SentUnread(authority string, bytes int64) {
	b, s := c.binding.Load(), c.guard.sightings
	if b.Policy == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.turn++
	p := b.party
	host := p.host(authority)
	host.turn, host.sender = s.turn, c
	host.bytes += bytes
	if _, rule := host.match(p); rule != nil {
		p.sentTurn = s.turn
		if p.hasReceived {
			s.expect(p.receivedAt + rule.TTL)
		}
	}
}

// OffersTLS notes a ClientHello to authority. The kernel reports sends on all TLS
// alike, and only this tells those to a database from calls.
func (c *Caller) OffersTLS(authority string, mayBeHTTP bool) {
	b, s := c.binding.Load(), c.guard.sightings
	if b.Policy == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	host := b.party.host(authority)
	host.offeredHTTP = host.offeredHTTP || mayBeHTTP
	host.offeredOther = host.offeredOther || !mayBeHTTP
}

// takesCalls reports whether the function has sent to the host what may be HTTP.
func (h *unreadHost) takesCalls() bool { return h.turn != 0 && (h.offeredHTTP || !h.offeredOther) }

// host returns the party's record of a host. To make room it forgets the one
// that has been quiet for longest, and first those that match no rule.
func (p *party) host(authority string) *unreadHost {
	for _, host := range p.hosts {
		if host.authority == authority {
			return host
		}
	}
	origin := bytes.TrimSuffix(policy.AppendURL(nil, "https", []byte(authority), nil), rootPath)
	host := &unreadHost{
		authority: strings.Clone(authority), origin: string(origin),
		name: hostname(bytes.TrimPrefix(origin, []byte("https://"))),
	}
	if len(p.hosts) < maxUnreadHosts {
		p.hosts = append(p.hosts, host)
		return host
	}
	least := slices.MinFunc(p.hosts, func(a, b *unreadHost) int {
		switch {
		case a.rule == nil && b.rule != nil:
			return -1
		case a.rule != nil && b.rule == nil:
			return 1
		}
		return cmp.Compare(a.turn, b.turn)
	})
	*least = *host
	return least
}

// match returns the binding that is now in force for the host's sender, and the
// rule that its calls there are charged to on arrival, or nil.
func (h *unreadHost) match(p *party) (*binding, *policy.Rule) {
	from := p.latest
	if h.sender != nil {
		if own := h.sender.binding.Load(); own.party == p {
			from = own
		}
	}
	if h.policy != from.Policy {
		h.policy, h.rule = from.Policy, nil
		if !from.Policy.IgnoreArrivals {
			h.rule = from.Policy.Match([]byte(h.origin + "/"))
		}
	}
	if !h.takesCalls() {
		return from, nil
	}
	return from, h.rule
}

func (h *unreadHost) isNamedBy(hostField []byte) bool {
	return bytes.EqualFold(h.name, hostname(hostField))
}

// UnreadStats is what a function has sent to one host on unread connections.
type UnreadStats struct {
	Host  string // in printable ASCII, with its port unless that is 443
	Bytes int64
}

// unreadStats returns each function's hosts, those that were sent most first.
func (s *sightings) unreadStats() map[string][]UnreadStats {
	s.mu.Lock()
	defer s.mu.Unlock()
	all := map[string][]UnreadStats{}
	for _, p := range s.parties {
		stats := all[p.function]
		for _, host := range p.hosts {
			if !host.takesCalls() {
				continue
			}
			name := callgraph.Host([]byte(host.origin))
			i := slices.IndexFunc(stats, func(known UnreadStats) bool { return known.Host == name })
			if i < 0 {
				i, stats = len(stats), append(stats, UnreadStats{Host: name})
			}
			stats[i].Bytes += host.bytes
		}
		slices.SortFunc(stats, func(a, b UnreadStats) int {
			return cmp.Or(cmp.Compare(b.Bytes, a.Bytes), cmp.Compare(a.Host, b.Host))
		})
		all[p.function] = stats
	}
	return all
}
