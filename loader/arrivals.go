package loader

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"sync/atomic"
	"unsafe"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

// ReleasedPriority is the priority with which a held arrival must be sent on, or
// it would be held again.
const ReleasedPriority = 0x65670001 // PRIORITY_RELEASED

// Arrivals is the kernel's side of reading what reaches functions. One serves them
// all. Its programs end with the process.
type Arrivals struct {
	objects arrivalsObjects
	events  *ring
	mapped  []byte
	control *arrivalsControl // the kernel's own memory
	segment InboundSegment
	ordered map[InboundFlow]struct{} // the flows that have an order, unless the kernel has dropped it
}

func configureArrivals(casts casts) (*ebpf.CollectionSpec, error) {
	spec, err := loadArrivals()
	if err != nil {
		return nil, err
	}
	return spec, casts.apply(spec)
}

// LoadArrivals loads programs that are attached to nothing yet. They can hold a
// segment only in the namespaces that d has prepared, and so in none if d is nil.
func LoadArrivals(d *Datapath) (*Arrivals, error) {
	var casts casts
	if d != nil {
		casts = d.casts
	}
	spec, err := configureArrivals(casts)
	if err != nil {
		return nil, err
	}
	var options ebpf.CollectionOptions
	if d == nil {
		for _, m := range spec.Maps {
			m.Pinning = ebpf.PinNone
		}
	} else {
		options.Cache, d.kernelTypes = d.kernelTypes, nil
		options.Maps.PinPath = d.state.pins()
		options.MapReplacements = map[string]*ebpf.Map{
			arrivalsMapCovered: d.objects.Covered, arrivalsMapBalanced: d.objects.Balanced, arrivalsMapSockets: d.objects.Sockets,
			arrivalsMapSeats: d.objects.Seats,
		}
	}
	a := &Arrivals{ordered: map[InboundFlow]struct{}{}}
	if err := spec.LoadAndAssign(&a.objects, &options); err != nil {
		return nil, fmt.Errorf("load the eBPF programs for arrivals: %w", err)
	}
	a.mapped, err = mapShared(a.objects.Controls)
	if err == nil {
		a.control = (*arrivalsControl)(unsafe.Pointer(&a.mapped[0]))
		a.events, err = openRing(a.objects.Events)
	}
	if err != nil {
		_ = unix.Munmap(a.mapped)
		closeAll(&a.objects)
		return nil, fmt.Errorf("open the ring of arrivals: %w", err)
	}
	return a, nil
}

// Close unloads the programs. The caller closes what Attach returned.
func (a *Arrivals) Close() error {
	return errors.Join(a.events.close(), unix.Munmap(a.mapped), a.objects.Close())
}

// Attach runs the programs for a cgroup and its descendants until the result is closed.
func (a *Arrivals) Attach(cgroupDir string) (io.Closer, error) {
	var both links
	for hook, program := range map[ebpf.AttachType]*ebpf.Program{
		ebpf.AttachCGroupInetIngress: a.objects.OnArrival, ebpf.AttachCGroupInetEgress: a.objects.OnDeparture,
	} {
		attached, err := attachCgroup(cgroupDir, hook, program)
		if err != nil {
			closeAll(both...)
			return nil, fmt.Errorf("attach the programs for arrivals to %s: %w", cgroupDir, err)
		}
		both = append(both, attached)
	}
	return both, nil
}

type links []io.Closer

func (l links) Close() error {
	closeAll(l...)
	return nil
}

// SetOwner gives a cgroup and its descendants to the function with this number. The
// deepest cgroup with an owner decides. If it ignores arrivals, they are only read.
func (a *Arrivals) SetOwner(cgroup uint64, function uint32, ignores, inherits bool) error {
	owner := arrivalsOwner{Function: function}
	if ignores {
		owner.Ignores = 1
	}
	if inherits {
		owner.Inherits = 1
	}
	// The count starts at random. Each socket remembers the count of its last report,
	// perhaps an earlier agent's, and an equal count would mean that nothing has arrived.
	err := a.objects.Functions.Update(function, &arrivalsFunction{Arrivals: rand.Uint64()}, ebpf.UpdateNoExist)
	if err = errors.Join(ignore(err, ebpf.ErrKeyExist), a.objects.Owners.Put(cgroup, &owner)); err != nil {
		return fmt.Errorf("record the owner of cgroup %d: %w", cgroup, err)
	}
	return nil
}

// UnsetOwner undoes SetOwner.
func (a *Arrivals) UnsetOwner(cgroup uint64) { _ = a.objects.Owners.Delete(cgroup) }

// DeleteFunction forgets a function that owns no cgroup any more.
func (a *Arrivals) DeleteFunction(function uint32) { _ = a.objects.Functions.Delete(function) }

// Treatment says which segments of a flow are held.
type Treatment uint32

// The treatments.
const (
	Usual    = Treatment(arrivalsTreatmentTREAT_USUAL)    // those with bytes, while an unread call is expected
	Unheld   = Treatment(arrivalsTreatmentTREAT_UNHELD)   // none
	Refusing = Treatment(arrivalsTreatmentTREAT_REFUSING) // all
	Refused  = Treatment(arrivalsTreatmentTREAT_REFUSED)  // all, and only their headers are copied
)

// Order is what the agent wants of one flow. The zero Order is the default.
type Order struct {
	From, Length uint32 // bytes that pass without a copy
	Treatment    Treatment
}

// SetOrder replaces a flow's order, and reports false if there is no room for it. No two
// calls may overlap.
func (a *Arrivals) SetOrder(flow InboundFlow, order Order) bool {
	key := arrivalsInbound{Cgroup: flow.Cgroup}
	*(*gateTuple)(unsafe.Pointer(&key.Tuple)) = toTuple(Tuple{flow.Source, flow.Destination})
	if order == (Order{}) {
		_ = a.objects.Orders.Delete(&key) // fails only if there was none
		delete(a.ordered, flow)
	} else {
		value := arrivalsOrder{From: order.From, Length: order.Length, Treatment: arrivalsTreatment(order.Treatment)}
		if a.objects.Orders.Put(&key, &value) != nil {
			return false
		}
		a.ordered[flow] = struct{}{}
	}
	atomic.StoreUint32(&a.control.Orders, uint32(len(a.ordered)))
	return true
}

// Act says whether sends are reported and arrivals held. Only one agent may act at
// a time. Holding begins at once, and lasts until Settle.
func (a *Arrivals) Act(acting bool) {
	var flag uint32
	if acting {
		flag = 1
		atomic.AddUint32(&a.control.Sends, 1)
	}
	atomic.StoreUint32(&a.control.Acting, flag)
}

// Sends returns how many sends the kernel has reported, for Settle. A Drain that follows
// visits all of those sends.
func (a *Arrivals) Sends() uint32 { return atomic.LoadUint32(&a.control.Sends) }

// Settle tells the kernel whether to go on holding arrivals. sends is an earlier result of
// Sends. If a function has sent since then, the kernel holds them whatever hold says.
func (a *Arrivals) Settle(sends uint32, hold bool) {
	if hold {
		sends--
	}
	atomic.StoreUint32(&a.control.Settled, sends)
}

// Follow calls read, which is to call Drain, whenever a segment is held or the ring
// needs emptying. It returns when ctx ends.
func (a *Arrivals) Follow(ctx context.Context, read func() error) error {
	if err := a.events.follow(ctx, &a.control.Asleep, read); err != nil {
		return fmt.Errorf("read the ring of arrivals: %w", err)
	}
	return nil
}

// Rouse must follow each Drain that Follow has not asked for. The kernel wakes Follow
// only once, and epoll drops that wake-up if it finds the ring empty by then.
func (a *Arrivals) Rouse() {
	if atomic.LoadUint32(&a.control.Asleep) == 0 {
		a.Wake()
	}
}

// Wake has Follow call read once more.
func (a *Arrivals) Wake() { a.events.rouse() }
