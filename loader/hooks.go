package loader

import (
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"

	"egress-guard/userspace/linux/netns"
)

var errNoIPv6 = errors.New("IPv6 is in use, but disabled on lo; set net.ipv6.conf.lo.disable_ipv6=0")

// Hooks is all that the programs need inside one network namespace: TC programs on
// the interfaces, a lo that takes the agent's packets, and an exemption of those
// from connection tracking.
type Hooks struct {
	datapath *Datapath
	ns       *netns.Namespace // the caller's
	cookie   uint64
	undo     undoFile
	watcher  *watcher

	// ready is read for each takeover, and so never waits for a repair.
	ready atomic.Pointer[readiness]

	mu       sync.Mutex
	closed   bool
	attached map[hook]link.Link // nil: a clsact filter
	// overtaken lists the programs that were ahead of ours. Overtaken has already returned
	// the first announced of them.
	overtaken []string
	announced int
}

type readiness struct {
	interfaces map[int]string // those that hold requests, by index; each with its description
	ipv6       bool
	untracks   bool // the nftables table has its output chain
	relaying   bool // the servers' packets can be brought to the agent
	err        error
}

// workers bounds how many threads wait in netlink calls, because the Go runtime keeps each
// thread that it has made. The kernel runs those calls one at a time anyway.
var workers = make(chan struct{}, 3)

func inside(ns *netns.Namespace, fn func() error) error {
	workers <- struct{}{}
	defer func() { <-workers }()
	return ns.Do(fn)
}

// Prepare makes ns ready for holding requests, adopting what an earlier agent left.
// Until Close, damaged is called when something there may need Repair. After an
// error, [State.Restore] removes what was done.
func (d *Datapath) Prepare(ns *netns.Namespace, cookie uint64, damaged func()) (*Hooks, error) {
	h := &Hooks{datapath: d, ns: ns, cookie: cookie, undo: d.state.undoFile(cookie), attached: map[hook]link.Link{}}
	h.ready.Store(&readiness{})
	err := inside(ns, func() (err error) {
		if h.watcher, err = watch(damaged, func() bool { return h.ready.Load().untracks }); err != nil {
			return err
		}
		return h.repair(needs{first: true})
	})
	if err != nil {
		h.Close()
		return nil, err
	}
	return h, nil
}

// needs says what a repair must do in addition to its usual work.
type needs struct {
	first    bool
	ifindex  int // an interface that a function is about to use
	relaying bool
	reclaim  bool // the programs on the interfaces may be another agent's
}

// Repair puts back whatever is missing, and follows the interfaces.
func (h *Hooks) Repair() error { return h.repairUnless(needs{}, func() bool { return false }) }

// Reclaim is Repair after another agent may have put its programs in place of this one's.
func (h *Hooks) Reclaim() error {
	return h.repairUnless(needs{reclaim: true}, func() bool { return false })
}

func (h *Hooks) repairUnless(need needs, met func() bool) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.closed || met() {
		return nil
	}
	return errors.Join(inside(h.ns, func() error { return h.repair(need) }), h.Err())
}

// repair stores its outcome in h.ready. It returns an error only on the first run, if lo or
// the nftables rules cannot be set up.
func (h *Hooks) repair(need needs) error {
	ipv6, err := prepareLoopback(h.undo)
	last := h.ready.Load()
	untracks := last.untracks
	if err == nil {
		untracks, err = h.installNotrack(need.first)
	}
	if err != nil && need.first {
		return err
	}
	// If lo could not be examined, it is assumed to have IPv6 if it had before.
	ready := &readiness{ipv6: ipv6 || err != nil && last.ipv6, untracks: untracks, relaying: need.relaying || last.relaying}

	// If one interface refuses the program, only the functions that use it are affected.
	var attachErr error
	ready.interfaces, attachErr = h.attachInterfaces(need, ready.relaying)
	if ready.interfaces == nil {
		ready.interfaces, ready.relaying = last.interfaces, last.relaying
	}
	ready.err = errors.Join(err, attachErr, h.publish(last, ready))
	h.ready.Store(ready)
	return nil
}

// publish tells the kernel which interfaces hold requests. It holds the SYNs that
// would leave by any other.
func (h *Hooks) publish(last, now *readiness) error {
	var errs []error
	covered := h.datapath.objects.Covered
	for index := range last.interfaces {
		if _, stays := now.interfaces[index]; !stays {
			errs = append(errs, ignore(covered.Delete(gateDeviceKey{Netns: h.cookie, Ifindex: uint64(index)}), ebpf.ErrKeyNotExist))
		}
	}
	for index := range now.interfaces {
		errs = append(errs, covered.Put(gateDeviceKey{Netns: h.cookie, Ifindex: uint64(index)}, gateCover{Ipv6: now.ipv6, Untracks: now.untracks}))
	}
	return errors.Join(errs...)
}

// Damaged reports whether Repair is needed for a reason that netlink does not announce.
func (h *Hooks) Damaged() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	damaged := h.Err() != nil || h.lacksOutputChain()
	_ = h.ns.Do(func() error { // if it cannot be entered, it cannot be repaired
		damaged = damaged || loopbackDamaged() || !h.closed && h.displaced()
		return nil
	})
	return damaged
}

// Err returns what the last repair could not fix.
func (h *Hooks) Err() error { return h.ready.Load().err }

// Interfaces describes the attachments but lo's, such as "eth0 (tcx)".
func (h *Hooks) Interfaces() []string {
	interfaces := maps.Clone(h.ready.Load().interfaces)
	delete(interfaces, LoopbackIndex)
	return slices.Sorted(maps.Values(interfaces))
}

// Cover makes sure that requests by an interface will be held, also if it appeared
// a moment ago. False with no error means that it has gone.
func (h *Hooks) Cover(ifindex int, ipv6 bool) (bool, error) {
	covered := func() bool {
		ready := h.ready.Load()
		_, attached := ready.interfaces[ifindex]
		return attached && (ready.ipv6 || !ipv6) && !h.lacksOutputChain()
	}
	if covered() {
		return true, nil
	}
	err := h.repairUnless(needs{ifindex: ifindex}, covered)
	if covered() {
		return true, nil
	}
	if err == nil && ipv6 && !h.ready.Load().ipv6 {
		err = errNoIPv6
	}
	return false, err
}

// AllowRelays attaches the program that brings a server's packets to the agent.
// It costs all arriving traffic a little, so that waits for the first takeover.
func (h *Hooks) AllowRelays() error {
	relaying := func() bool { return h.ready.Load().relaying }
	if relaying() {
		return nil
	}
	if err := h.repairUnless(needs{relaying: true}, relaying); !relaying() {
		return errors.Join(errors.New("attach to the interfaces' ingress"), err)
	}
	return nil
}

// Close ends this agent's use of the namespace. What is attached there serves any
// agent, and stays until [State.Restore].
func (h *Hooks) Close() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.closed = true
	_ = h.publish(h.ready.Load(), &readiness{}) // the map ends with the agent anyway
	_ = inside(h.ns, func() error {
		if h.watcher != nil {
			h.watcher.close()
		}
		for _, l := range h.attached {
			closeAll(l)
		}
		return nil
	})
}
