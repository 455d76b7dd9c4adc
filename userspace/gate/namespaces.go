package gate

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"egress-guard/loader"
	"egress-guard/userspace/functions"
	"egress-guard/userspace/linux/cgroups"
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

var errNotFound = errors.New("no process of the function is visible in the socket's network namespace; " +
	"the agent must run in the host's PID namespace")

// namespaces is the network namespaces that the agent holds, by cookie.
type namespaces struct {
	*Options
	home  *namespace
	owned atomic.Bool

	// restoring keeps a namespace from being prepared while it is swept as a leftover.
	restoring sync.RWMutex

	mu     sync.Mutex
	all    map[uint64]*namespace
	closed bool
}

type namespace struct {
	cookie uint64

	// These belong to namespaces.mu.
	inode   uint64 // 0 until it is open
	users   int
	used    time.Time
	failure *failure // non-nil while the kernel lets its connections past

	damaged atomic.Bool

	// mu is held throughout preparing and letting go, so users wait for those.
	mu      sync.Mutex
	ns      *netns.Namespace
	hooks   *loader.Hooks
	ports   [2]*port // IPv4 and IPv6, opened on first use
	retired bool
}

type failure struct {
	err      error
	function string // that met it, if one did
	at       time.Time
}

func newNamespaces(options *Options) (*namespaces, error) {
	m := &namespaces{Options: options, all: map[uint64]*namespace{}}
	ns, err := netns.OpenOwn()
	if err != nil {
		return nil, err
	}
	// The agent's own is held for good: a kernel that cannot steer shows at the start.
	if m.home, err = m.adopt(ns); err != nil {
		m.close()
		return nil, fmt.Errorf("prepare the agent's network namespace: %w", err)
	}
	return m, nil
}

// acquire returns the namespace of a function's socket, prepared and to be released.
func (m *namespaces) acquire(cookie uint64, lease *functions.Lease) (*namespace, error) {
	return m.prepare(cookie, lease.Function, func() (*netns.Namespace, error) {
		threads, err := cgroups.Threads(lease.Dir)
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
		return nil, errNotFound
	})
}

// adopt is like acquire for a namespace that is already open. It takes ns over.
func (m *namespaces) adopt(ns *netns.Namespace) (*namespace, error) {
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

func (m *namespaces) prepare(cookie uint64, function string, open func() (*netns.Namespace, error)) (*namespace, error) {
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
		m.release(n)
		if err != nil {
			return nil, err
		}
	}
}

// install needs n.mu.
func (m *namespaces) install(n *namespace, function string, open func() (*netns.Namespace, error)) (err error) {
	if n.ns == nil {
		if n.ns, err = open(); err != nil {
			return err
		}
		m.mu.Lock()
		n.inode = n.ns.Inode()
		m.mu.Unlock()
	}
	m.restoring.RLock()
	n.hooks, err = m.Datapath.Prepare(n.ns, n.cookie, func() { m.scheduleRepair(n) })
	m.restoring.RUnlock()
	m.setFailure(n, function, err)
	return err
}

func (m *namespaces) use(cookie uint64) *namespace {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.closed {
		return nil
	}
	n := m.all[cookie]
	if n == nil {
		n = &namespace{cookie: cookie}
		m.all[cookie] = n
	}
	n.users++
	n.used = time.Now()
	return n
}

func (m *namespaces) release(n *namespace) {
	m.mu.Lock()
	defer m.mu.Unlock()
	n.users--
	n.used = time.Now()
}

// giveUp has the kernel let a namespace's connections past, for a while.
func (m *namespaces) giveUp(cookie uint64, function string, err error) {
	if n := m.use(cookie); n != nil {
		m.setFailure(n, function, err)
		m.release(n)
	}
}

// setFailure lets the namespace's connections past the guard, or with a nil
// err, ends that. A shortage lets none past: a function could bring one about.
func (m *namespaces) setFailure(n *namespace, function string, err error) {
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

// port returns the sockets that serve syn, or nil if it cannot be steered.
func (m *namespaces) port(n *namespace, syn *loader.SYN, function string) (*port, error) {
	if covered, err := n.hooks.Cover(syn); !covered {
		if err != nil {
			m.setFailure(n, function, err)
		}
		return nil, err
	}
	family := 0
	if syn.Wire.Dst.Addr().Is6() {
		family = 1
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	var err error
	if n.ports[family] == nil && !n.retired {
		n.ports[family], err = openPort(n.ns, n.hooks, family == 1, m.Datapath.Mark(), m.KeepAlive)
		if err != nil {
			m.setFailure(n, function, err)
		}
	}
	return n.ports[family], err
}

func (m *namespaces) scheduleRepair(n *namespace) {
	if !n.damaged.Swap(true) {
		time.AfterFunc(repairDelay, func() { m.repair(n) })
	}
}

func (m *namespaces) repair(n *namespace) {
	n.damaged.Store(false)
	if hooks := n.prepared(); hooks != nil && m.owned.Load() {
		before := hooks.Err()
		if err := hooks.Repair(); err != nil && before == nil {
			m.Logger.Warn("cannot repair a network namespace", "namespace", n.ns.Inode(), "error", err)
		}
	}
}

// prepared returns the hooks, or nil.
func (n *namespace) prepared() *loader.Hooks {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.retired {
		return nil
	}
	return n.hooks
}

func (m *namespaces) list() []*namespace {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Collect(maps.Values(m.all))
}

func (m *namespaces) own(own bool) {
	if m.owned.Store(own); own {
		for _, n := range m.list() {
			m.scheduleRepair(n) // what happened meanwhile was left alone
		}
	}
}

func (m *namespaces) restoreLeftovers() error {
	m.restoring.Lock()
	defer m.restoring.Unlock()
	if !m.owned.Load() {
		return nil
	}
	return m.State.RestoreAll(func(cookie uint64) bool {
		m.mu.Lock()
		defer m.mu.Unlock()
		return m.all[cookie] != nil
	})
}

// retire lets go of n if unwanted, which runs under m.mu, says so.
func (m *namespaces) retire(n *namespace, unwanted func() bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	m.mu.Lock()
	keep := n.retired || !unwanted()
	m.mu.Unlock()
	if keep {
		return
	}

	n.retired = true
	for _, p := range n.ports {
		if p != nil {
			p.close()
		}
	}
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
	m.setFailure(n, "", nil)

	// Only now can it be prepared anew: until here, its next user waited for n.mu.
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.all, n.cookie)
}

func (m *namespaces) close() {
	m.mu.Lock()
	m.closed = true
	m.mu.Unlock()
	var retiring sync.WaitGroup
	for _, n := range m.list() {
		retiring.Go(func() { m.retire(n, func() bool { return true }) })
	}
	retiring.Wait()
}
