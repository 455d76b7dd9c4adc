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
type TLSServer func(fd int, peer netip.AddrPort) (name string, port uint16, known bool, err error)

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
			name, port, known, err := serverOf(fd, s.Remote)
			if known || err != nil {
				servers[s.Cookie] = server{name: name, port: port}
			}
			return err
		})
		for _, s := range candidates {
			to, known := servers[s.Cookie]
			if !known && s.Remote.Port() == httpsPort { // it is older than the programs, or in another process now
				to = server{name: s.Remote.Addr().String(), port: httpsPort, presumed: true}
			}
			change := policyChange{earlier[s.Cgroup], open.members[s.Cgroup].Policy}
			mode, slotted := open.modes[s.Cookie]
			if !slotted {
				mode = loader.Free
			}
			if to.name != "" && change.cuts(to, mode) {
				doomed = append(doomed, s)
			}
		}
		return doomed, err
	})
}

const httpsPort = 443

// A server is the far end of a TLS connection.
type server struct {
	name     string
	port     uint16
	presumed bool // its address stands for a name that was not seen
}

func (s server) mayBeInspectedBy(p *policy.Policy) bool {
	return p.Inspects(s.name) || s.presumed && len(p.Inspect) > 0
}

// mayCut reports whether a policy could object to any unread connection.
func mayCut(p *policy.Policy) bool {
	return !p.Observe && (len(p.Inspect) > 0 || slices.ContainsFunc(p.Rules, func(r policy.Rule) bool { return hasZero(r.Budget) }))
}

// A policyChange is what a cgroup's policy was, if that is known, and what it is now.
type policyChange struct{ was, now *policy.Policy }

// cuts reports whether the change ends a TLS connection to a server.
func (c policyChange) cuts(to server, mode loader.Mode) bool {
	if (mode == loader.Relayed || mode == loader.Holding) && to.mayBeInspectedBy(cmp.Or(c.was, c.now)) {
		return false // the proxy reads it or soon will, so its next request meets the new policy
	}
	enforced := c.was != nil && !c.was.Observe
	if c.now.Inspects(to.name) {
		return !enforced || !c.was.Inspects(to.name)
	}
	url := policy.AppendURL(nil, "https", []byte(net.JoinHostPort(to.name, strconv.Itoa(int(to.port)))), nil)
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

func hasZero(b policy.Budget) bool {
	return slices.Contains([]int64{b.Local, b.Global, b.Total, b.Lifetime, b.Concurrent}, 0)
}
