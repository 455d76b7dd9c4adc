package loader

import (
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"

	"egress-guard/userspace/linux/cgroups"
)

// A cgroup's programs run in the order in which they were attached, and after the programs
// of its children. So if a socket load balancer was attached to the root before ours, only a
// program on the root's children sees the address that a function gave to connect().

func (s State) dialPins() string { return filepath.Join(s.pins(), "dial") }

func (s State) dialPin(cgroup uint64) string {
	return filepath.Join(s.dialPins(), strconv.FormatUint(cgroup, 10))
}

// precedeBalancers attaches to the children of root if that is needed, and removes
// what earlier agents have attached elsewhere.
func (d *Datapath) precedeBalancers(root string) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.balancedRoot = ""
	for _, attach := range connectHooks {
		if programs, _, _ := queryCgroup(root, attach); len(programs) > 0 && !isOurs(programName(programs[0])) {
			d.balancedRoot = root
		}
	}

	var errs []error
	wanted := map[string]bool{}
	for id, dir := range d.balancedChildren() {
		wanted[d.state.dialPin(id)] = true
		errs = append(errs, d.attachDial(id, dir))
	}
	pins, _ := filepath.Glob(filepath.Join(d.state.dialPins(), "*"))
	for _, pin := range pins {
		if !wanted[pin] {
			errs = append(errs, detachAll(pin))
		}
	}
	return errors.Join(errs...)
}

// balancedChildren returns the directories that need the programs, by cgroup id.
func (d *Datapath) balancedChildren() map[uint64]string {
	if d.balancedRoot == "" {
		return nil
	}
	children := map[uint64]string{}
	entries, _ := os.ReadDir(d.balancedRoot) // if the root has gone, so have they
	for _, entry := range entries {
		if !entry.IsDir() {
			continue
		}
		dir := filepath.Join(d.balancedRoot, entry.Name())
		if id, err := cgroups.ID(dir); err == nil {
			children[id] = dir
		}
	}
	return children
}

func (d *Datapath) attachDial(cgroup uint64, dir string) error {
	pins := d.state.dialPin(cgroup)
	errs := []error{os.MkdirAll(pins, 0o700)}
	for name, options := range map[string]link.CgroupOptions{
		gateProgOnDial4: {Path: dir, Attach: ebpf.AttachCGroupInet4Connect, Program: d.objects.OnDial4},
		gateProgOnDial6: {Path: dir, Attach: ebpf.AttachCGroupInet6Connect, Program: d.objects.OnDial6},
	} {
		l, err := attachPinned(filepath.Join(pins, name), cgroup, options)
		closeAll(l)
		errs = append(errs, ignore(err, os.ErrNotExist, os.ErrExist)) // it has gone, or another agent was quicker
	}
	return errors.Join(errs...)
}

// Asked returns the address that a function gave to connect(), for its socket
// with this cookie and peer. The two differ behind a socket load balancer.
func (d *Datapath) Asked(socket uint64, peer netip.AddrPort) netip.AddrPort {
	var asked gateEndpoint
	if d.objects.Balanced.Lookup(socket, &asked) != nil {
		return peer
	}
	return fromEndpoint(asked)
}

func fromEndpoint(e gateEndpoint) netip.AddrPort {
	return netip.AddrPortFrom(fromAddress(e.Address), uint16(e.Port))
}
