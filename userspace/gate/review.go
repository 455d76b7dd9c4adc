package gate

import (
	"cmp"
	"net"
	"net/netip"
	"slices"
	"strconv"

	"egress-guard/loader"
	"egress-guard/policy"
	"egress-guard/userspace/functions"
	"egress-guard/userspace/linux/sockets"
)

// A TLSServer returns whom the socket with a descriptor talks HTTPS to, or "" if it does not.
type TLSServer func(fd int, peer netip.AddrPort) (name string, port uint16, err error)

// ReviewUnread cuts the unread connections that the policies would not allow as
// such any more, so that their clients connect anew. Nothing else would bring
// them before the guard again. before has the functions as they stood until the
// change, and is nil when the agent starts.
func (g *Gate) ReviewUnread(before []functions.Function, serverOf TLSServer) (cut int, err error) {
	earlier := map[uint64]*policy.Policy{}
	for _, f := range before {
		for _, member := range f.Members {
			earlier[member.ID] = member.Policy
		}
	}
	concerned := func(m functions.Member) bool { return m.Policy != earlier[m.ID] && mayCut(m.Policy) }
	changed := slices.DeleteFunc(slices.Clone(g.Roster.Functions()), func(f functions.Function) bool {
		return !slices.ContainsFunc(f.Members, concerned)
	})

	return g.cut(changed, func(open openConnections) (doomed []sockets.Socket, _ error) {
		candidates := slices.DeleteFunc(open.sockets, func(s sockets.Socket) bool { return !concerned(open.members[s.Cgroup]) })
		servers := map[uint64]server{} // by cookie
		err := open.borrow(candidates, func(s sockets.Socket, fd int) error {
			name, port, err := serverOf(fd, s.Remote)
			servers[s.Cookie] = server{name, port}
			return err
		})
		for _, s := range candidates {
			to, seen := servers[s.Cookie]
			if !seen && s.Remote.Port() == httpsPort { // the function has passed the socket to another process
				to = server{s.Remote.Addr().String(), httpsPort}
			}
			change := policyChange{earlier[s.Cgroup], open.members[s.Cgroup].Policy}
			mode, slotted := open.modes[s.Cookie]
			if !slotted {
				mode = loader.Free
			}
			if to.name != "" && change.cuts(to.name, to.port, mode) {
				doomed = append(doomed, s)
			}
		}
		return doomed, err
	})
}

const httpsPort = 443

// A server is the far end of a TLS connection.
type server struct {
	name string
	port uint16
}

// mayCut reports whether a policy could object to any unread connection.
func mayCut(p *policy.Policy) bool {
	return !p.Observe && (len(p.Inspect) > 0 || slices.ContainsFunc(p.Rules, func(r policy.Rule) bool { return hasZero(r.Budget) }))
}

// A policyChange is what a cgroup's policy was, if that is known, and what it is now.
type policyChange struct{ was, now *policy.Policy }

// cuts reports whether the change ends a TLS connection to a server.
func (c policyChange) cuts(name string, port uint16, mode loader.Mode) bool {
	if (mode == loader.Relayed || mode == loader.Holding) && mayInspect(cmp.Or(c.was, c.now), name) {
		return false // the proxy reads it or soon will, so its next request meets the new policy
	}
	enforced := c.was != nil && !c.was.Observe
	if c.now.Inspects(name) {
		return !enforced || !c.was.Inspects(name)
	}
	url := policy.AppendURL(nil, "https", []byte(net.JoinHostPort(name, strconv.Itoa(int(port)))), nil)
	rule := c.now.Match(url)
	switch {
	case rule == nil || !hasZero(rule.Budget):
		return false
	case rule.Budget.Global == 0 || rule.Budget.Total == 0:
		return true
	case !enforced:
		return c.was != nil
	}
	// The other budgets let the client connect again, so they cut only as they become 0.
	old := c.was.Match(url)
	return old == nil || !hasZero(old.Budget)
}

// mayInspect allows for an address that stands for a name which was not seen. The kernel reads
// only a ClientHello's first segment, so it cannot tell that from one without a name.
func mayInspect(p *policy.Policy, name string) bool {
	_, notAddress := netip.ParseAddr(name)
	return p.Inspects(name) || notAddress == nil && len(p.Inspect) > 0
}

func hasZero(b policy.Budget) bool {
	return slices.Contains([]int64{b.Local, b.Global, b.Total, b.Lifetime, b.Concurrent}, 0)
}
