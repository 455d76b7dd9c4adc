package loader

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"

	"egress-guard/userspace/linux/netns"
)

var errNoIPv6 = errors.New("IPv6 is in use, but disabled on lo; set net.ipv6.conf.lo.disable_ipv6=0")

// Hooks is all that steering needs inside one network namespace: the lookup
// program, a TC program on each interface, routing by mark, and an exemption
// from connection tracking.
type Hooks struct {
	datapath *Datapath
	ns       *netns.Namespace // the caller's
	cookie   uint64
	record   recordFile
	lookup   link.Link
	watcher  *watcher
	damaged  func()

	// ready is read for each connection, and so never waits for a repair.
	ready atomic.Pointer[readiness]

	mu         sync.Mutex
	closed     bool
	interfaces map[int]*attachment // by index
}

type readiness struct {
	interfaces map[int]string // index to description
	ipv6       bool
	err        error
}

// workers bounds the threads that wait in netlink calls, which are never given
// back. The kernel serialises those calls anyway.
var workers = make(chan struct{}, 3)

func inside(ns *netns.Namespace, fn func() error) error {
	workers <- struct{}{}
	defer func() { <-workers }()
	return ns.Do(fn)
}

// Prepare makes ns ready for steering, adopting what an earlier agent left.
// Until Close, damaged is called when something there may need Repair. After an
// error, [State.Restore] removes what was done.
func (d *Datapath) Prepare(ns *netns.Namespace, cookie uint64, damaged func()) (*Hooks, error) {
	h := &Hooks{datapath: d, ns: ns, cookie: cookie, record: d.state.record(cookie), damaged: damaged, interfaces: map[int]*attachment{}}
	err := inside(ns, func() (err error) {
		if h.watcher, err = watch(damaged); err != nil {
			return err
		}
		if err := h.attachLookup(); err != nil {
			return fmt.Errorf("attach the socket lookup program: %w", err)
		}
		return h.repair(0, true)
	})
	if err != nil {
		h.Close()
		return nil, err
	}
	return h, nil
}

func (h *Hooks) attachLookup() error {
	spec := h.datapath.spec.Copy()
	if err := spec.Variables[steerVarLookupNetns].Set(h.cookie); err != nil {
		return err
	}
	var instance struct {
		Program *ebpf.Program `ebpf:"on_lookup"`
	}
	shared := map[string]*ebpf.Map{steerMapExpected: h.datapath.objects.Expected}
	if err := spec.LoadAndAssign(&instance, &ebpf.CollectionOptions{MapReplacements: shared}); err != nil {
		return err
	}
	defer instance.Program.Close()
	l, err := link.AttachNetNs(h.ns.FD(), instance.Program)
	if err == nil {
		h.lookup = l
	}
	return err
}

// Suspect reports a sign of damage that netlink does not announce, such as a sysctl's.
func (h *Hooks) Suspect() { h.damaged() }

// Repair puts back whatever is missing, and follows the interfaces.
func (h *Hooks) Repair() error { return h.repairFor(nil) }

func (h *Hooks) repairFor(syn *SYN) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.closed || (syn != nil && h.covers(syn)) {
		return nil
	}
	needed := 0
	if syn != nil {
		needed = syn.Interface
	}
	return errors.Join(inside(h.ns, func() error { return h.repair(needed, false) }), h.Err())
}

// repair leaves its outcome in h.ready, unless it is the first and hopeless.
func (h *Hooks) repair(ifindex int, first bool) error {
	ipv6, err := installRouting(h.record, h.datapath.mark, first)
	if err == nil {
		err = installNotrack(h.datapath.mark, first)
	}
	if err != nil && first {
		return err
	}
	// An interface that takes no program matters only to those who use it.
	err = errors.Join(err, h.attachInterfaces(ifindex))

	ready := &readiness{interfaces: map[int]string{}, ipv6: ipv6, err: err}
	if last := h.ready.Load(); last != nil && err != nil {
		ready.ipv6 = ipv6 || last.ipv6 // a failed look is no sign of damage
	}
	for index, a := range h.interfaces {
		ready.interfaces[index] = a.String()
	}
	h.ready.Store(ready)
	return nil
}

// Err returns what the last repair could not mend.
func (h *Hooks) Err() error { return h.ready.Load().err }

// Interfaces describes the attachments, such as "eth0 (tcx)".
func (h *Hooks) Interfaces() []string {
	return slices.Sorted(maps.Values(h.ready.Load().interfaces))
}

// Cover makes sure that the packets after syn will be steered, also if its
// interface appeared a moment ago. False with no error means that it has gone.
func (h *Hooks) Cover(syn *SYN) (bool, error) {
	if h.covers(syn) {
		return true, nil
	}
	err := h.repairFor(syn)
	if h.covers(syn) {
		return true, nil
	}
	if err == nil && syn.Wire.Dst.Addr().Is6() && !h.ready.Load().ipv6 {
		err = errNoIPv6
	}
	return false, err
}

func (h *Hooks) covers(syn *SYN) bool {
	ready := h.ready.Load()
	_, attached := ready.interfaces[syn.Interface]
	return (attached || syn.Interface == LoopbackIndex) && (ready.ipv6 || syn.Wire.Dst.Addr().Is4())
}

// Expect has a SYN of this tuple handed to the listener, until Unexpect.
func (h *Hooks) Expect(wire Tuple, listenerFD int) error {
	key, fd := steerExpectedKey{Netns: h.cookie, Wire: toTuple(wire)}, uint64(listenerFD)
	return h.datapath.objects.Expected.Put(unsafe.Pointer(&key), unsafe.Pointer(&fd))
}

// Unexpect undoes Expect.
func (h *Hooks) Unexpect(wire Tuple) {
	key := steerExpectedKey{Netns: h.cookie, Wire: toTuple(wire)}
	_ = h.datapath.objects.Expected.Delete(unsafe.Pointer(&key)) // a closed listener has left by itself
}

// Close detaches what is this agent's alone. What a successor shares stays
// until [State.Restore].
func (h *Hooks) Close() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.closed = true
	_ = inside(h.ns, func() error {
		if h.watcher != nil {
			h.watcher.close()
		}
		closeAll(h.lookup)
		for _, a := range h.interfaces {
			closeAll(a.tcx)
		}
		return nil
	})
}
