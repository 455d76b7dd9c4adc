// Package listeners tells whether a cgroup listens at an address. That is how a
// trace's calls are known to lead back to a function, and not to a third party.
//
// It asks the kernel's socket diagnostics, which name each socket's cgroup, in
// the network namespace of one of the cgroup's processes. It changes nothing,
// looks up no name and sends no packet. Where it cannot tell, the answer is no.
package listeners

import (
	"io/fs"
	"net"
	"net/netip"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"egress-guard/userspace/linux/cgroups"
	"egress-guard/userspace/linux/netns"
	"egress-guard/userspace/linux/sockets"
)

const (
	// maxAge is how long answers are kept. Refusals ask, and a flood of them must
	// not become a flood of questions to the kernel.
	maxAge = 5 * time.Second
	// maxCgroups bounds the descendants that are looked at.
	maxCgroups = 256
)

// A Finder is safe for concurrent use.
type Finder struct {
	root string

	mu      sync.Mutex
	sites   map[string]site
	expires time.Time
}

// A site is a cgroup's place in the network.
type site struct {
	namespace uint64
	addrs     []netip.Addr     // of the namespace
	listeners []netip.AddrPort // of the cgroup
}

// New returns a Finder for the cgroups under the directory root.
func New(root string) *Finder { return &Finder{root: root} }

// Listens reports whether the cgroup callee, or one below it, listens at
// authority as the cgroup caller would reach it. authority is a port with an
// address or "localhost".
func (f *Finder) Listens(caller, callee, authority string) bool {
	host, port, _ := net.SplitHostPort(authority)
	if host == "localhost" {
		return f.Listens(caller, callee, "127.0.0.1:"+port) || f.Listens(caller, callee, "[::1]:"+port)
	}
	dst, err := netip.ParseAddrPort(authority)
	if err != nil {
		return false
	}
	addr, s := dst.Addr().Unmap(), f.site(callee)
	if addr.IsLoopback() && s.namespace != f.site(caller).namespace {
		return false
	}
	local := addr.IsLoopback() || slices.Contains(s.addrs, addr)
	return local && slices.ContainsFunc(s.listeners, func(l netip.AddrPort) bool {
		return l.Port() == dst.Port() && (l.Addr() == addr || l.Addr().IsUnspecified())
	})
}

func (f *Finder) site(cgroup string) site {
	f.mu.Lock()
	defer f.mu.Unlock()
	if now := time.Now(); now.After(f.expires) {
		f.sites, f.expires = map[string]site{}, now.Add(maxAge)
	}
	s, ok := f.sites[cgroup]
	if !ok {
		// A function that has ended, or cannot be entered, listens nowhere.
		s, _ = survey(filepath.Join(f.root, cgroup))
		f.sites[cgroup] = s
	}
	return s
}

func survey(dir string) (site, error) {
	ids, pid := walk(dir)
	ns, err := netns.Open(netns.Path(pid))
	if err != nil {
		return site{}, err
	}
	defer ns.Close()

	s := site{namespace: ns.Inode()}
	err = ns.Do(func() error {
		addrs, err := net.InterfaceAddrs()
		if err != nil {
			return err
		}
		for _, a := range addrs {
			if prefix, err := netip.ParsePrefix(a.String()); err == nil {
				s.addrs = append(s.addrs, prefix.Addr())
			}
		}
		listening, err := sockets.TCP(sockets.Listening)
		for _, socket := range listening {
			if slices.Contains(ids, socket.Cgroup) {
				s.listeners = append(s.listeners, socket.Local)
			}
		}
		return err
	})
	return s, err
}

// walk returns the ids of a cgroup and its descendants, and one process in them.
func walk(dir string) (ids []uint64, pid int) {
	// A walk that fails finds fewer listeners, and then the answer is no.
	_ = cgroups.Walk(dir, func(dir string, id uint64) error {
		ids = append(ids, id)
		if pid == 0 {
			if pids, _ := cgroups.Processes(dir); len(pids) > 0 {
				pid = pids[0]
			}
		}
		if len(ids) == maxCgroups {
			return fs.SkipAll
		}
		return nil
	})
	return ids, pid
}
