// Package namespaces holds the network namespaces that functions run in, and keeps
// each ready for holding requests and sending them on.
//
// A namespace is prepared when a function's first packet waits in it or a scan
// finds a function in it, whichever is first. It is repaired when something there
// changes, and let go soon after the last function has left.
package namespaces

import (
	"cmp"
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
	inode    uint64 // 0 until it is open
	users    int
	used     time.Time
	failure  *failure // non-nil while the kernel lets its connections past
	relaying bool     // it is ready for takeovers, and is not being let go

	damaged atomic.Bool
	lent    atomic.Bool                    // another agent may have attached its programs since the last repair
	sockets atomic.Pointer[inject.Sockets] // non-nil while it is prepared

	// mu is held throughout preparing and letting go, so users wait for those.
	mu      sync.Mutex
	ns      *netns.Namespace
	hooks   *loader.Hooks
	retired bool
}

type failure struct {
	err      error
	function string // the function whose packet met the failure, if any
	at       time.Time
}

// New prepares the agent's own namespace. Until [Set.Own], nothing is removed from any.
func New(options Options) (*Set, error) {
	s := &Set{Options: options, all: map[uint64]*Namespace{}}
	ns, err := netns.OpenOwn()
	if err != nil {
		return nil, err
	}
	// The agent's own namespace is never released. Preparing it now also shows at the start
	// whether this kernel can guard at all.
	if s.home, err = s.adopt(ns); err != nil {
		s.Close()
		return nil, fmt.Errorf("prepare the agent's network namespace: %w", err)
	}
	return s, nil
}

// Sockets returns the sockets that send into a namespace, or nil if it is not
// prepared. It never waits.
func (s *Set) Sockets(cookie uint64) *inject.Sockets {
	s.mu.Lock()
	n := s.all[cookie]
	s.mu.Unlock()
	if n == nil {
		return nil
	}
	return n.sockets.Load()
}

// Hold returns a namespace, to be released, if it is prepared. Otherwise it returns nil.
func (s *Set) Hold(cookie uint64) *Namespace {
	if s.Sockets(cookie) == nil {
		return nil
	}
	n, _ := s.prepare(cookie, "", func() (*netns.Namespace, error) { return nil, ErrNotFound })
	return n
}

// Acquire returns the namespace of a socket, prepared and to be released. It is
// looked for among the threads of the function's cgroup.
func (s *Set) Acquire(cookie uint64, function, cgroupDir string) (*Namespace, error) {
	return s.prepare(cookie, function, func() (*netns.Namespace, error) {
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
func (s *Set) adopt(ns *netns.Namespace) (*Namespace, error) {
	defer func() {
		if ns != nil {
			_ = ns.Close()
		}
	}()
	cookie, err := ns.Cookie()
	if err != nil {
		return nil, err
	}
	return s.prepare(cookie, "", func() (taken *netns.Namespace, _ error) {
		taken, ns = ns, nil
		return taken, nil
	})
}

func (s *Set) prepare(cookie uint64, function string, open func() (*netns.Namespace, error)) (*Namespace, error) {
	for {
		n := s.use(cookie)
		if n == nil {
			return nil, errors.New("the agent is stopping")
		}
		n.mu.Lock()
		retired := n.retired
		var err error
		if !retired && n.hooks == nil {
			err = s.install(n, function, open)
		}
		n.mu.Unlock()
		if !retired && err == nil {
			return n, nil
		}
		s.Release(n)
		if err != nil {
			return nil, err
		}
	}
}

// install needs n.mu.
func (s *Set) install(n *Namespace, function string, open func() (*netns.Namespace, error)) (err error) {
	if n.ns == nil {
		if n.ns, err = open(); err != nil {
			return err
		}
		s.mu.Lock()
		n.inode = n.ns.Inode()
		s.mu.Unlock()
	}
	defer func() { s.setFailure(n, function, err) }()

	// The sockets come first: once the kernel knows of the hooks, it holds requests.
	err = n.ns.Do(func() error {
		sockets, err := inject.Open(s.Datapath.Mark())
		n.sockets.Store(sockets)
		return err
	})
	if err != nil {
		return err
	}
	s.restoring.RLock()
	defer s.restoring.RUnlock()
	if n.hooks, err = s.Datapath.Prepare(n.ns, n.cookie, func() { s.scheduleRepair(n) }); err != nil {
		n.sockets.Swap(nil).Close()
	}
	return err
}

// Handle returns the open namespace, which is valid until Release.
func (n *Namespace) Handle() *netns.Namespace { return n.ns }

// AllowRelays readies a namespace that is held for takeovers.
func (s *Set) AllowRelays(n *Namespace) error {
	err := n.hooks.AllowRelays()
	s.mu.Lock()
	defer s.mu.Unlock()
	n.relaying = err == nil
	return err
}

// HoldIfRelaying is Hold for a namespace that is ready for takeovers. It never waits.
func (s *Set) HoldIfRelaying(cookie uint64) *Namespace {
	s.mu.Lock()
	defer s.mu.Unlock()
	n := s.all[cookie]
	if n == nil || !n.relaying {
		return nil
	}
	n.users++
	n.used = time.Now()
	return n
}

func (s *Set) use(cookie uint64) *Namespace {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return nil
	}
	n := s.all[cookie]
	if n == nil {
		n = &Namespace{cookie: cookie}
		s.all[cookie] = n
	}
	n.users++
	n.used = time.Now()
	return n
}

// Release ends a use of the namespace.
func (s *Set) Release(n *Namespace) {
	s.mu.Lock()
	defer s.mu.Unlock()
	n.users--
	n.used = time.Now()
}

// GiveUp has the kernel let a namespace's connections past, for a while.
func (s *Set) GiveUp(cookie uint64, function string, err error) {
	if n := s.use(cookie); n != nil {
		s.setFailure(n, function, err)
		s.Release(n)
	}
}

// setFailure has the kernel let the namespace's connections pass unguarded. A nil err ends
// that. A lack of memory or descriptors does not count as a failure, because a function
// could cause it in order to escape the guard.
func (s *Set) setFailure(n *Namespace, function string, err error) {
	for _, shortage := range []error{unix.EMFILE, unix.ENFILE, unix.ENOMEM, unix.ENOBUFS} {
		if errors.Is(err, shortage) {
			return
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if err == nil && n.failure == nil {
		return
	}
	n.failure = nil
	if err != nil {
		n.failure = &failure{err, function, time.Now()}
	}
	if err := s.Datapath.SetUnguardable(n.cookie, err); err != nil {
		s.Logger.Error("cannot tell the kernel of a network namespace", "namespace", n.inode, "error", err)
	}
}

// Cover reports whether a function's requests by an interface will be held. If
// not, and with no error, the interface has gone.
func (s *Set) Cover(n *Namespace, function string, ifindex int, ipv6 bool) (bool, error) {
	covered, err := n.hooks.Cover(ifindex, ipv6)
	if err != nil {
		s.setFailure(n, function, err)
	}
	return covered, err
}

func (s *Set) scheduleRepair(n *Namespace) {
	if !n.damaged.Swap(true) {
		time.AfterFunc(repairDelay, func() { s.repair(n) })
	}
}

func (s *Set) repair(n *Namespace) {
	n.damaged.Store(false)
	if hooks := n.prepared(); hooks != nil && s.owned.Load() {
		before, repair := hooks.Err(), hooks.Repair
		if n.lent.Swap(false) {
			repair = hooks.Reclaim
		}
		if err := repair(); err != nil && before == nil {
			s.Logger.Warn("cannot repair a network namespace", "namespace", n.ns.Inode(), "error", err)
		}
		for _, rival := range hooks.Overtaken() {
			s.Logger.Warn("moved our TC program ahead of another; requests may have passed uncounted", "namespace", n.ns.Inode(), "other", rival)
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

func (s *Set) list() []*Namespace {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.all))
}

// Own says whether this agent is the one that repairs and restores namespaces. It
// is not while another is taking over from it, or it from another.
func (s *Set) Own(own bool) {
	s.owned.Store(own)
	if own {
		for _, n := range s.list() {
			n.lent.Store(true)
			s.scheduleRepair(n) // what happened meanwhile was left alone
		}
	}
}

// Reclaim puts this agent's programs on all interfaces now.
func (s *Set) Reclaim() (err error) {
	if !s.owned.Load() {
		return errors.New("another agent has the interfaces")
	}
	for _, n := range s.list() {
		if hooks := n.prepared(); hooks != nil {
			err = cmp.Or(err, hooks.Reclaim())
		}
	}
	return err
}

// RestoreLeftovers removes what only other agents had use for.
func (s *Set) RestoreLeftovers() error {
	if !s.owned.Load() {
		return nil
	}
	errs := []error{s.restoreOthers()}
	for _, n := range s.list() {
		if held := s.Hold(n.cookie); held != nil {
			errs = append(errs, held.hooks.RemoveLegacy())
			s.Release(held)
		}
	}
	return errors.Join(errs...)
}

func (s *Set) restoreOthers() error {
	s.restoring.Lock()
	defer s.restoring.Unlock()
	return s.State.RestoreAll(func(cookie uint64) bool {
		s.mu.Lock()
		defer s.mu.Unlock()
		return s.all[cookie] != nil
	})
}

// retire lets go of n if unwanted returns true. unwanted is called with s.mu held.
func (s *Set) retire(n *Namespace, unwanted func() bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	s.mu.Lock()
	keep := n.retired || !unwanted()
	n.relaying = n.relaying && keep
	s.mu.Unlock()
	if keep {
		return
	}

	n.retired = true
	if n.hooks != nil {
		n.hooks.Close()
	}
	if n.ns != nil {
		if s.owned.Load() {
			if err := s.State.Restore(n.ns, n.cookie); err != nil {
				s.Logger.Warn("cannot restore a network namespace", "error", err)
			}
		}
		_ = n.ns.Close()
	}
	// The sockets are closed last, because the programs could hold a request until now.
	if sockets := n.sockets.Swap(nil); sockets != nil {
		sockets.Close()
	}
	s.setFailure(n, "", nil)

	// Only now can it be prepared anew: until here, its next user waited for n.mu.
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.all, n.cookie)
}

// Close lets go of all namespaces, and restores them if they are this agent's.
func (s *Set) Close() {
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	var retiring sync.WaitGroup
	for _, n := range s.list() {
		retiring.Go(func() { s.retire(n, func() bool { return true }) })
	}
	retiring.Wait()
}
