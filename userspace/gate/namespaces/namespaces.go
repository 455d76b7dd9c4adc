// Package namespaces holds the network namespaces that functions run in, and keeps
// each ready for holding requests and sending them on.
//
// A namespace is prepared when a function's first packet waits in it or a scan
// finds a function in it, whichever is first. It is repaired when something there
// changes, and let go soon after the last function has left.
package namespaces

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"egress-guard/loader"
	"egress-guard/userspace/linux/cgroups"
	"egress-guard/userspace/linux/inject"
	"egress-guard/userspace/linux/netns"
)

const (
	// linger spares a namespace whose processes are short-lived from being
	// prepared for each of them.
	linger = 2 * time.Second
	// retryInterval is how long a namespace that could not be prepared stays so.
	retryInterval = 10 * time.Second
	// repairDelay lets a burst of changes pass before they are looked at.
	repairDelay = 20 * time.Millisecond
)

// ErrNotFound says that a socket's namespace could not be opened. Most likely its
// process has just ended.
var ErrNotFound = errors.New("no process of the function is visible in the socket's network namespace; " +
	"the agent must run in the host's PID namespace")

// Options configure a Set.
type Options struct {
	Datapath *loader.Datapath
	State    loader.State
	Logger   *slog.Logger
}

// Set is the network namespaces that the agent holds, by cookie.
type Set struct {
	Options
	home  *Namespace
	owned atomic.Bool

	// restoring keeps a namespace from being prepared while it is swept as a leftover.
	restoring sync.RWMutex

	mu     sync.Mutex
	all    map[uint64]*Namespace
	closed bool
}

// Namespace is one network namespace of a [Set].
type Namespace struct {
	cookie uint64

	// These belong to Set.mu.
	inode   uint64 // 0 until it is open
	users   int
	used    time.Time
	failure *failure // non-nil while the kernel lets its connections past

	damaged atomic.Bool
	sockets atomic.Pointer[inject.Sockets] // non-nil while it is prepared

	// mu is held throughout preparing and letting go, so users wait for those.
	mu      sync.Mutex
	ns      *netns.Namespace
	hooks   *loader.Hooks
	retired bool
}

type failure struct {
	err      error
	function string // that met it, if one did
	at       time.Time
}

// New prepares the agent's own namespace. Until [Set.Own], nothing is removed from any.
func New(options Options) (*Set, error) {
	m := &Set{Options: options, all: map[uint64]*Namespace{}}
	ns, err := netns.OpenOwn()
	if err != nil {
		return nil, err
	}
	// The agent's own is held for good: a kernel that cannot guard shows at the start.
	if m.home, err = m.adopt(ns); err != nil {
		m.Close()
		return nil, fmt.Errorf("prepare the agent's network namespace: %w", err)
	}
	return m, nil
}

// Sockets returns the sockets that send into a namespace, or nil if it is not
// prepared. It never waits.
func (m *Set) Sockets(cookie uint64) *inject.Sockets {
	m.mu.Lock()
	n := m.all[cookie]
	m.mu.Unlock()
	if n == nil {
		return nil
	}
	return n.sockets.Load()
}

// Hold returns a namespace, to be released, if it is prepared. Otherwise it returns nil.
func (m *Set) Hold(cookie uint64) *Namespace {
	if m.Sockets(cookie) == nil {
		return nil
	}
	n, _ := m.prepare(cookie, "", func() (*netns.Namespace, error) { return nil, ErrNotFound })
	return n
}

// Acquire returns the namespace of a socket, prepared and to be released. It is
// looked for among the threads of the function's cgroup.
func (m *Set) Acquire(cookie uint64, function, cgroupDir string) (*Namespace, error) {
	return m.prepare(cookie, function, func() (*netns.Namespace, error) {
		threads, err := cgroups.Threads(cgroupDir)
		if err != nil {
			return nil, err
		}
		paths := make([]string, len(threads))
		for i, thread := range threads {
			paths[i] = netns.Path(thread)
		}
		if ns := netns.Search(paths, []uint64{cookie})[cookie]; ns != nil {
			return ns, nil
		}
		return nil, ErrNotFound
	})
}

// adopt is like Acquire for a namespace that is already open. It takes ns over.
func (m *Set) adopt(ns *netns.Namespace) (*Namespace, error) {
	defer func() {
		if ns != nil {
			_ = ns.Close()
		}
	}()
	cookie, err := ns.Cookie()
	if err != nil {
		return nil, err
	}
	return m.prepare(cookie, "", func() (taken *netns.Namespace, _ error) {
		taken, ns = ns, nil
		return taken, nil
	})
}

func (m *Set) prepare(cookie uint64, function string, open func() (*netns.Namespace, error)) (*Namespace, error) {
	for {
		n := m.use(cookie)
		if n == nil {
			return nil, errors.New("the agent is stopping")
		}
		n.mu.Lock()
		retired := n.retired
		var err error
		if !retired && n.hooks == nil {
			err = m.install(n, function, open)
		}
		n.mu.Unlock()
		if !retired && err == nil {
			return n, nil
		}
		m.Release(n)
		if err != nil {
			return nil, err
		}
	}
}

// install needs n.mu.
func (m *Set) install(n *Namespace, function string, open func() (*netns.Namespace, error)) (err error) {
	if n.ns == nil {
		if n.ns, err = open(); err != nil {
			return err
		}
		m.mu.Lock()
		n.inode = n.ns.Inode()
		m.mu.Unlock()
	}
	defer func() { m.setFailure(n, function, err) }()

	// The sockets come first: once the kernel knows of the hooks, it holds requests.
	err = n.ns.Do(func() error {
		sockets, err := inject.Open(m.Datapath.Mark())
		n.sockets.Store(sockets)
		return err
	})
	if err != nil {
		return err
	}
	m.restoring.RLock()
	defer m.restoring.RUnlock()
	if n.hooks, err = m.Datapath.Prepare(n.ns, n.cookie, func() { m.scheduleRepair(n) }); err != nil {
		n.sockets.Swap(nil).Close()
	}
	return err
}

// Handle returns the open namespace, which is valid until Release.
func (n *Namespace) Handle() *netns.Namespace { return n.ns }

// AllowRelays readies the namespace for takeovers.
func (n *Namespace) AllowRelays() error { return n.hooks.AllowRelays() }

func (m *Set) use(cookie uint64) *Namespace {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.closed {
		return nil
	}
	n := m.all[cookie]
	if n == nil {
		n = &Namespace{cookie: cookie}
		m.all[cookie] = n
	}
	n.users++
	n.used = time.Now()
	return n
}

// Release ends a use of the namespace.
func (m *Set) Release(n *Namespace) {
	m.mu.Lock()
	defer m.mu.Unlock()
	n.users--
	n.used = time.Now()
}

// GiveUp has the kernel let a namespace's connections past, for a while.
func (m *Set) GiveUp(cookie uint64, function string, err error) {
	if n := m.use(cookie); n != nil {
		m.setFailure(n, function, err)
		m.Release(n)
	}
}

// setFailure lets the namespace's connections past the guard, or with a nil
// err, ends that. A shortage lets none past: a function could bring one about.
func (m *Set) setFailure(n *Namespace, function string, err error) {
	for _, shortage := range []error{unix.EMFILE, unix.ENFILE, unix.ENOMEM, unix.ENOBUFS} {
		if errors.Is(err, shortage) {
			return
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if err == nil && n.failure == nil {
		return
	}
	if n.failure = nil; err != nil {
		n.failure = &failure{err, function, time.Now()}
	}
	if err := m.Datapath.SetUnguardable(n.cookie, err); err != nil {
		m.Logger.Error("cannot tell the kernel of a network namespace", "namespace", n.inode, "error", err)
	}
}

// Cover reports whether a function's requests by an interface will be held. If
// not, and with no error, the interface has gone.
func (m *Set) Cover(n *Namespace, function string, ifindex int, ipv6 bool) (bool, error) {
	covered, err := n.hooks.Cover(ifindex, ipv6)
	if err != nil {
		m.setFailure(n, function, err)
	}
	return covered, err
}

func (m *Set) scheduleRepair(n *Namespace) {
	if !n.damaged.Swap(true) {
		time.AfterFunc(repairDelay, func() { m.repair(n) })
	}
}

func (m *Set) repair(n *Namespace) {
	n.damaged.Store(false)
	if hooks := n.prepared(); hooks != nil && m.owned.Load() {
		before := hooks.Err()
		if err := hooks.Repair(); err != nil && before == nil {
			m.Logger.Warn("cannot repair a network namespace", "namespace", n.ns.Inode(), "error", err)
		}
		for _, rival := range hooks.Overtaken() {
			m.Logger.Warn("moved our TC program ahead of another; requests may have passed uncounted", "namespace", n.ns.Inode(), "other", rival)
		}
	}
}

// prepared returns the hooks, or nil.
func (n *Namespace) prepared() *loader.Hooks {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.retired {
		return nil
	}
	return n.hooks
}

func (m *Set) list() []*Namespace {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Collect(maps.Values(m.all))
}

// Own says whether this agent is the one that repairs and restores namespaces. It
// is not while another is taking over from it, or it from another.
func (m *Set) Own(own bool) {
	if m.owned.Store(own); own {
		for _, n := range m.list() {
			m.scheduleRepair(n) // what happened meanwhile was left alone
		}
	}
}

// RestoreLeftovers removes what only other agents had use for.
func (m *Set) RestoreLeftovers() error {
	if !m.owned.Load() {
		return nil
	}
	errs := []error{m.restoreOthers()}
	for _, n := range m.list() {
		if held := m.Hold(n.cookie); held != nil {
			errs = append(errs, held.hooks.RemoveLegacy())
			m.Release(held)
		}
	}
	return errors.Join(errs...)
}

func (m *Set) restoreOthers() error {
	m.restoring.Lock()
	defer m.restoring.Unlock()
	return m.State.RestoreAll(func(cookie uint64) bool {
		m.mu.Lock()
		defer m.mu.Unlock()
		return m.all[cookie] != nil
	})
}

// retire lets go of n if unwanted, which runs under m.mu, says so.
func (m *Set) retire(n *Namespace, unwanted func() bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	m.mu.Lock()
	keep := n.retired || !unwanted()
	m.mu.Unlock()
	if keep {
		return
	}

	n.retired = true
	if n.hooks != nil {
		n.hooks.Close()
	}
	if n.ns != nil {
		if m.owned.Load() {
			if err := m.State.Restore(n.ns, n.cookie); err != nil {
				m.Logger.Warn("cannot restore a network namespace", "error", err)
			}
		}
		_ = n.ns.Close()
	}
	// Until the programs were gone, they could hold a request.
	if sockets := n.sockets.Swap(nil); sockets != nil {
		sockets.Close()
	}
	m.setFailure(n, "", nil)

	// Only now can it be prepared anew: until here, its next user waited for n.mu.
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.all, n.cookie)
}

// Close lets go of all namespaces, and restores them if they are this agent's.
func (m *Set) Close() {
	m.mu.Lock()
	m.closed = true
	m.mu.Unlock()
	var retiring sync.WaitGroup
	for _, n := range m.list() {
		retiring.Go(func() { m.retire(n, func() bool { return true }) })
	}
	retiring.Wait()
}
