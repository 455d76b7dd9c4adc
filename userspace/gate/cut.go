package gate

import (
	"errors"
	"fmt"
	"slices"

	"egress-guard/loader"
	"egress-guard/userspace/functions"
	"egress-guard/userspace/linux/cgroups"
	"egress-guard/userspace/linux/netns"
	"egress-guard/userspace/linux/sockets"
)

// Cut resets both ends of a function's open guarded connections, and of those that
// would be guarded if they were made now. It returns how many there were.
func (g *Gate) Cut(function string) (int, error) {
	named := slices.DeleteFunc(slices.Clone(g.Roster.Functions()), func(f functions.Function) bool { return f.Name != function })
	return g.cut(named, func(all openConnections) ([]sockets.Socket, error) { return all.sockets, nil })
}

// Blocked implements [direct.Host].
func (c *connection) Blocked() bool { return c.caller.Blocked() }

// openConnections are the guarded ones of some functions in one network namespace.
type openConnections struct {
	sockets []sockets.Socket
	members map[uint64]functions.Member // by cgroup
	modes   map[uint64]loader.Mode      // by cookie, of those with a slot
}

// borrow is [sockets.Borrow] among the functions' processes.
func (c openConnections) borrow(wanted []sockets.Socket, use func(sockets.Socket, int) error) error {
	if len(wanted) == 0 {
		return nil
	}
	var pids []int
	for _, member := range c.members {
		found, _ := cgroups.Processes(member.Dir) // the scan reports a cgroup that cannot be read
		pids = append(pids, slices.DeleteFunc(found, func(pid int) bool { return pid == 0 })...)
	}
	return sockets.Borrow(pids, wanted, use)
}

// cut resets the connections that choose picks, one namespace at a time. It takes
// no lock that a request needs, and changes no slot: the sockets' ends free those.
func (g *Gate) cut(of []functions.Function, choose func(openConnections) ([]sockets.Socket, error)) (total int, _ error) {
	if len(of) == 0 {
		return 0, nil
	}
	members := map[uint64]functions.Member{}
	for _, f := range of {
		for _, member := range f.Members {
			members[member.ID] = member
		}
	}
	delete(members, g.Datapath.OwnCgroup())

	var errs []error
	for ns, outbound := range outboundByNamespace(g.namespaces.Scan(of), &errs) {
		if len(outbound) == 0 {
			continue
		}
		// The slots are read after the sockets, or a new connection would seem to have none.
		modes := map[uint64]loader.Mode{}
		for _, slot := range g.Datapath.UsedSlots() {
			modes[slot.Socket()] = slot.Mode()
		}
		open := openConnections{members: members, modes: modes}
		open.sockets = slices.DeleteFunc(outbound, func(s sockets.Socket) bool {
			member, ours := members[s.Cgroup]
			_, slotted := modes[s.Cookie]
			return !ours || !member.Policy.Guards(g.Datapath.Asked(s.Cookie, s.Remote)) || !slotted && toSidecar(member, s)
		})
		doomed, err := choose(open)
		n, failed := open.reset(doomed, destroyIn(ns))
		total, errs = total+n, append(errs, err, failed)
	}
	return total, errors.Join(errs...)
}

// reset ends connections, and returns how many. Where the kernel cannot destroy
// a socket, it disconnects the socket through a borrowed descriptor.
func (c openConnections) reset(doomed []sockets.Socket, destroy func([]sockets.Socket) (left []sockets.Socket)) (int, error) {
	if len(doomed) == 0 {
		return 0, nil
	}
	left := destroy(doomed)
	done := len(doomed) - len(left)
	err := c.borrow(left, func(_ sockets.Socket, fd int) error {
		err := sockets.Disconnect(fd)
		if err == nil {
			done++
		}
		return err
	})
	if err != nil {
		return done, fmt.Errorf("%d open connections could not be cut: %w", len(doomed)-done, err)
	}
	return done, nil
}

// destroyIn returns [sockets.Destroy] for the sockets of a namespace.
func destroyIn(ns *netns.Namespace) func([]sockets.Socket) []sockets.Socket {
	return func(doomed []sockets.Socket) (left []sockets.Socket) {
		if err := ns.Do(func() error { left = sockets.Destroy(doomed); return nil }); err != nil {
			return doomed
		}
		return left
	}
}
