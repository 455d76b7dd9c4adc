package gate

import (
	"errors"
	"iter"
	"slices"

	"egress-guard/loader"
	"egress-guard/userspace/functions"
	"egress-guard/userspace/gate/namespaces"
	"egress-guard/userspace/linux/netns"
	"egress-guard/userspace/linux/sockets"
)

// Unguarded counts each function's open connections that would be guarded if they
// were made now, and that have not been adopted: those that have made no request
// since the policy or the agent came, and those that cannot be read.
//
// Listing the sockets of a busy namespace takes a tenth of a second. So it
// opens each namespace anew, and holds no lock that a connection needs meanwhile.
func (g *Gate) Unguarded(scanned []namespaces.Function) (map[string]int, error) {
	outbound, err := outboundSocketsOf(scanned)
	for i, sock := range outbound {
		outbound[i].Remote = g.Datapath.Asked(sock.Cookie, sock.Remote)
	}
	return countUnguarded(scanned, outbound, g.guardedSockets(), g.Datapath.OwnCgroup()), err
}

func countUnguarded(scanned []namespaces.Function, outbound []sockets.Socket, guarded map[uint64]bool, agentCgroup uint64) map[string]int {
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
	delete(owners, agentCgroup)

	counts := map[string]int{}
	for _, sock := range outbound {
		o, ok := owners[sock.Cgroup]
		if ok && !guarded[sock.Cookie] && o.Policy.Guards(sock.Remote) && !toSidecar(o.Member, sock) {
			counts[o.function]++
		}
	}
	return counts
}

// guardedSockets returns the cookies of the sockets that are followed, relayed, or
// charged and set free.
func (g *Gate) guardedSockets() map[uint64]bool {
	guarded := map[uint64]bool{}
	for _, slot := range g.Datapath.UsedSlots() {
		if slot.Mode() != loader.Lost {
			guarded[slot.Socket()] = true
		}
	}
	return guarded
}

// toSidecar reports whether a socket with no slot most likely talks to another
// container of its pod, which is no egress.
func toSidecar(owner functions.Member, sock sockets.Socket) bool {
	return owner.Pod != "" && (sock.Remote.Addr().IsLoopback() || sock.Remote.Addr() == sock.Local.Addr())
}

func outboundSocketsOf(scanned []namespaces.Function) (outbound []sockets.Socket, _ error) {
	var errs []error
	for _, found := range outboundByNamespace(scanned, &errs) {
		outbound = append(outbound, found...)
	}
	return outbound, errors.Join(errs...)
}

// outboundByNamespace yields each of the functions' namespaces once, with its
// outbound sockets. It adds to errs what it could not list.
func outboundByNamespace(scanned []namespaces.Function, errs *[]error) iter.Seq2[*netns.Namespace, []sockets.Socket] {
	return func(yield func(*netns.Namespace, []sockets.Socket) bool) {
		for inode, pid := range namespaces.Processes(scanned) {
			ns, err := netns.Open(netns.Path(pid))
			if err != nil {
				continue // the process has ended since the scan
			}
			more := true
			if ns.Inode() == inode {
				found, err := outboundSockets(ns)
				*errs = append(*errs, err)
				more = yield(ns, found)
			}
			_ = ns.Close()
			if !more {
				return
			}
		}
	}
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
