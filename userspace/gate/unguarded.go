package gate

import (
	"errors"
	"slices"

	"egress-guard/userspace/functions"
	"egress-guard/userspace/linux/netns"
	"egress-guard/userspace/linux/sockets"
)

// Unguarded counts each function's open connections that would be steered if
// they were made now: those older than the policy or the agent.
//
// Listing the sockets of a busy namespace takes a tenth of a second. So it
// opens each namespace anew, and holds no lock that a connection needs meanwhile.
func (s *Steerer) Unguarded(scanned []Function) (map[string]int, error) {
	type owner struct {
		function string
		functions.Member
	}
	owners := map[uint64]owner{}
	for _, f := range scanned {
		for _, member := range f.Members {
			owners[member.ID] = owner{f.Name, member}
		}
	}
	delete(owners, s.Datapath.OwnCgroup())

	outbound, err := outboundSocketsOf(scanned)
	steered := s.steeredSockets()
	counts := map[string]int{}
	for _, sock := range outbound {
		o, ok := owners[sock.Cgroup]
		if !ok || steered[sock.Cookie] || !o.Policy.Steers(sock.Remote) {
			continue
		}
		local := sock.Remote.Addr().IsLoopback() || sock.Remote.Addr() == sock.Local.Addr()
		if o.Pod == "" || !local { // in a pod that is most likely a sidecar's, and no egress
			counts[o.function]++
		}
	}
	return counts, err
}

// steeredSockets returns the cookies of the sockets that are held or relayed.
func (s *Steerer) steeredSockets() map[uint64]bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	steered := make(map[uint64]bool, len(s.holds)+len(s.relays))
	for socket := range s.holds {
		steered[socket] = true
	}
	for r := range s.relays {
		steered[r.socket] = true
	}
	return steered
}

// outboundSocketsOf lists each of the functions' namespaces once.
func outboundSocketsOf(scanned []Function) ([]sockets.Socket, error) {
	var (
		outbound []sockets.Socket
		errs     []error
	)
	for inode, pid := range processesOf(scanned) {
		ns, err := netns.Open(netns.Path(pid))
		if err != nil {
			continue // the process has ended since the scan
		}
		if ns.Inode() == inode {
			found, err := outboundSockets(ns)
			outbound, errs = append(outbound, found...), append(errs, err)
		}
		_ = ns.Close()
	}
	return outbound, errors.Join(errs...)
}

// outboundSockets returns the established TCP sockets that no listener accepted.
func outboundSockets(ns *netns.Namespace) (all []sockets.Socket, err error) {
	err = ns.Do(func() (err error) {
		all, err = sockets.TCP(sockets.Established | sockets.Listening)
		return err
	})
	served := map[uint16]bool{}
	for _, sock := range all {
		if sock.State == sockets.Listening {
			served[sock.Local.Port()] = true
		}
	}
	return slices.DeleteFunc(all, func(sock sockets.Socket) bool { return served[sock.Local.Port()] }), err
}
