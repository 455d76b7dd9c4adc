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
func (s *Steerer) Unguarded(scanned []Function) (map[string]int, error) {
	type owner struct {
		function string
		functions.Member
	}
	owners, inodes := map[uint64]owner{}, map[uint64]bool{}
	for _, f := range scanned {
		for _, member := range f.Members {
			owners[member.ID] = owner{f.Name, member}
		}
		for _, ns := range f.Namespaces {
			inodes[ns.Inode] = true
		}
	}
	delete(owners, s.Datapath.OwnCgroup())

	var (
		outbound []sockets.Socket
		errs     []error
	)
	for _, n := range s.namespaces.list() {
		n.mu.Lock()
		if !n.retired && n.ns != nil && inodes[n.ns.Inode()] {
			found, err := outboundSockets(n.ns)
			outbound, errs = append(outbound, found...), append(errs, err)
		}
		n.mu.Unlock()
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	steered := map[uint64]bool{}
	for r := range s.relays {
		steered[r.socket] = true
	}
	counts := map[string]int{}
	for _, sock := range outbound {
		o, ok := owners[sock.Cgroup]
		if !ok || steered[sock.Cookie] || s.holds[sock.Cookie] != nil || !o.Policy.Steers(sock.Remote) {
			continue
		}
		local := sock.Remote.Addr().IsLoopback() || sock.Remote.Addr() == sock.Local.Addr()
		if o.Pod == "" || !local { // in a pod that is most likely a sidecar's, and no egress
			counts[o.function]++
		}
	}
	return counts, errors.Join(errs...)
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
