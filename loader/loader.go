// Package loader loads the eBPF programs, attaches them, and prepares network
// namespaces for them. It is the only package that knows maps and links.
//
// A [Datapath] is one agent's programs and maps. Loading and filling it changes
// no traffic; [Datapath.Attach] puts it in force, in place of a predecessor's.
//
// The connections belong to no agent. Their slots, the ring and all links are
// pinned, so that the next agent goes on with them, and so that the programs keep
// counting, or refusing, while none runs. What is changed inside a namespace
// ([Hooks]) is recorded for whoever cleans up.
package loader

import (
	"errors"
	"fmt"
	"io"
	"math/bits"
	"os"
	"sync"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/btf"
	"github.com/cilium/ebpf/features"
	"github.com/cilium/ebpf/link"
	"github.com/cilium/ebpf/rlimit"
	"golang.org/x/sys/unix"
)

// DefaultMark is a bit that kube-proxy, Calico, Istio, Tailscale and wg-quick
// do not set on local traffic.
const DefaultMark = 0x1000

// Datapath is the kernel's side of one agent.
type Datapath struct {
	state   State
	mark    uint32
	casts   casts
	objects gateObjects
	cgroup  uint64 // the agent's own
	beacon  *os.File
	// kernelTypes is the kernel's BTF, kept until LoadArrivals has used it too. It takes megabytes.
	kernelTypes *btf.Cache
	// links keep the programs attached if someone deletes their pins.
	links map[string]link.Link

	// These two are the kernel's own memory.
	slots   *[slotCount]gateSlot
	globals *gateGlobals
	mapped  [][]byte

	twinning sync.Mutex
	twins    *tcPrograms

	relaying sync.Mutex // orders the changes to the relays

	mu      sync.Mutex
	filters map[string]*filter // by content
	lastID  uint32
	edition uint32           // see reclassify
	entries map[uint64]entry // by cgroup id
	// balancedRoot is the cgroup root, if another program sees connect() there before ours.
	balancedRoot string
	// tappedRoot is the cgroup root, while the programs are in force.
	tappedRoot string
	taps       map[string]link.Link // by the cgroup's directory; like links, they outlast their pins
}

// Load loads the programs, sharing the pinned maps with any agent before it.
// From then on the agent's own cgroup is not guarded, by that agent either.
func Load(state State, mark uint32, maxConnections int) (_ *Datapath, err error) {
	if bits.OnesCount32(mark) != 1 {
		return nil, fmt.Errorf("mark %#x is not a single bit; use one such as %#x", mark, DefaultMark)
	}
	if err := rlimit.RemoveMemlock(); err != nil {
		return nil, fmt.Errorf("lift the locked-memory limit: %w", err)
	}
	d := &Datapath{state: state, mark: mark, links: map[string]link.Link{}, filters: map[string]*filter{}, entries: map[uint64]entry{}}
	d.kernelTypes = btf.NewCache()
	d.casts = probeCasts(d.kernelTypes)
	spec, err := configure(mark, maxConnections, d.casts)
	if err != nil {
		return nil, err
	}
	options := &ebpf.CollectionOptions{Maps: ebpf.MapOptions{PinPath: state.pins()}, Cache: d.kernelTypes}
	if err := spec.LoadAndAssign(&d.objects, options); errors.Is(err, ebpf.ErrMapIncompatible) {
		return nil, fmt.Errorf("use the maps that another release has left (stop its agent, and run 'egress-guard uninstall'): %w", err)
	} else if err != nil {
		return nil, fmt.Errorf("load the eBPF programs (they need %s; try 'egress-guard doctor'): %w", KernelNeeded, err)
	}
	if err := errors.Join(d.mapMemory(), d.exemptSelf(), d.lightBeacon(), d.objects.Adopting.Set(!state.hasLegacy())); err != nil {
		d.Close()
		return nil, err
	}
	return d, nil
}

// configure returns the programs with their constants set.
func configure(mark uint32, maxConnections int, casts casts) (*ebpf.CollectionSpec, error) {
	spec, err := loadGate()
	if err != nil {
		return nil, err
	}
	return spec, errors.Join(
		casts.apply(spec),
		spec.Variables[gateVarUntrackedMark].Set(mark),
		spec.Variables[gateVarMaxConnections].Set(uint32(min(maxConnections, slotCount))),
		spec.Variables[gateVarHasSetRetval].Set(features.HaveProgramHelper(ebpf.CGroupSockAddr, asm.FnSetRetval) == nil),
	)
}

// Close unloads whatever is not pinned. No [Slot] may be used after it.
func (d *Datapath) Close() {
	d.Retire()
	for _, l := range d.links {
		closeAll(l)
	}
	d.closeTaps()
	d.closeTwins()
	closeAll(&d.objects)
	for _, memory := range d.mapped {
		_ = unix.Munmap(memory)
	}
}

// Mark returns the bit that hides a packet from connection tracking.
func (d *Datapath) Mark() uint32 { return d.mark }

// OwnCgroup returns the id of the agent's cgroup, which is never guarded.
func (d *Datapath) OwnCgroup() uint64 { return d.cgroup }

func (d *Datapath) exemptSelf() error {
	if _, err := d.objects.FindOwnCgroup.Run(nil); err != nil {
		return fmt.Errorf("find the agent's cgroup: %w", err)
	}
	if err := d.objects.OwnCgroup.Get(&d.cgroup); err != nil {
		return err
	}
	return d.objects.Agents.Put(d.cgroup, uint8(1))
}

// ForgetOtherAgents ends the exemption of other agents' cgroups. Call it once
// they have exited.
func (d *Datapath) ForgetOtherAgents() error {
	return deleteIf(d.objects.Agents, func(cgroup uint64, _ uint8) bool { return cgroup != d.cgroup })
}

// AllowSeats makes new connections cheaper: see bpf/flow.h. An earlier release's programs would
// take those for unguarded, so none may be attached from now on.
func (d *Datapath) AllowSeats() error { return d.objects.Seating.Set(true) }

// lightBeacon puts a socket that nobody can reach where the programs look for
// a living agent.
func (d *Datapath) lightBeacon() error {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("make the beacon: %w", err)
	}
	d.beacon = os.NewFile(uintptr(fd), "beacon")
	if err := d.objects.Beacon.Put(uint32(0), uint64(fd)); err != nil {
		return fmt.Errorf("light the beacon: %w", err)
	}
	return nil
}

// Retire makes these programs act as if the agent had died: new requests pass or
// are refused, as onAgentDown says. Relayed connections go on.
func (d *Datapath) Retire() {
	_ = d.beacon.Close()
	d.mu.Lock()
	defer d.mu.Unlock()
	d.balancedRoot, d.tappedRoot = "", "" // a new cgroup gets a successor's programs
}

// SetUnguardable has the connections in a namespace that cause affects treated as
// if no agent ran, instead of having their SYNs held. A nil cause ends that.
func (d *Datapath) SetUnguardable(netnsCookie uint64, cause error) error {
	switch {
	case cause == nil:
		return ignore(d.objects.Unguardable.Delete(netnsCookie), ebpf.ErrKeyNotExist)
	case errors.Is(cause, errNoIPv6):
		return d.objects.Unguardable.Put(netnsCookie, gateOutageOUTAGE_IPV6)
	}
	return d.objects.Unguardable.Put(netnsCookie, gateOutageOUTAGE_ALL)
}

// mapShared returns the memory of an array map, which the programs see too.
func mapShared(m *ebpf.Map) ([]byte, error) {
	return unix.Mmap(m.FD(), 0, int(m.MaxEntries()*m.ValueSize()), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
}

func deleteIf[K, V any](m *ebpf.Map, stale func(K, V) bool) error {
	var (
		key   K
		value V
		keys  []K
	)
	entries := m.Iterate()
	for entries.Next(&key, &value) {
		if stale(key, value) {
			keys = append(keys, key)
		}
	}
	errs := []error{entries.Err()}
	for _, key := range keys {
		errs = append(errs, ignore(m.Delete(key), ebpf.ErrKeyNotExist))
	}
	return errors.Join(errs...)
}

// ignore returns err, unless it is one of those that mean "already so".
func ignore(err error, harmless ...error) error {
	for _, target := range harmless {
		if errors.Is(err, target) {
			return nil
		}
	}
	return err
}

func closeAll(closers ...io.Closer) {
	for _, c := range closers {
		if c != nil {
			_ = c.Close()
		}
	}
}
