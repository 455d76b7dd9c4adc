package loader

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/fnv"
	"net/netip"
	"os"

	"github.com/cilium/ebpf"

	"egress-guard/policy"
)

// Cgroup is what the kernel needs to know of a cgroup.
type Cgroup struct {
	Dir string
	// Selection applies to the cgroup and, unless Open, to all below it.
	policy.Selection
	// Container says that connections to the pod's other containers are not egress.
	Container bool
	// Waiting holds the cgroup's SYNs until the agent can tell whose it is.
	Waiting bool
	// Open holds the SYNs of any child that has not been set.
	Open bool
	// Newborn applies to such a child while no agent runs.
	Newborn policy.Selection
}

// entry is a cgroup's row in the kernel, and the filters that it keeps there.
type entry struct {
	dir     string
	value   gateCgroupEntry
	filters [2]*filter
}

// filter is a skip and an only, shared by all policies that have the same.
type filter struct {
	content string
	id      uint32
	keys    []gateDestination
	users   int
}

// SetCgroup tells the kernel about the cgroup with this id.
func (d *Datapath) SetCgroup(id uint64, c Cgroup) error {
	d.mu.Lock()
	defer d.mu.Unlock()

	next := entry{dir: c.Dir}
	var err1, err2 error
	next.value.Own, next.filters[0], err1 = d.selection(c.Selection)
	next.value.Newborn, next.filters[1], err2 = d.selection(c.Newborn)
	next.value.Own.Flags |= flagIf(c.Open, gateSelectionFlagSELECTION_OPEN) |
		flagIf(c.Waiting, gateSelectionFlagSELECTION_WAITING) |
		flagIf(c.Container, gateSelectionFlagSELECTION_CONTAINER)

	old, known := d.entries[id]
	err := errors.Join(err1, err2)
	if !known && err == nil {
		if dir, isChild := d.balancedChildren()[id]; isChild {
			err = d.attachDial(id, dir)
		}
	}
	changed := !known || old.value != next.value
	if err == nil && changed && d.tappedRoot != "" && !d.state.hasRootIngress() {
		err = d.tapIfNeeded(id, next)
	}
	if err == nil && changed {
		err = errors.Join(d.objects.Cgroups.Put(id, &next.value), d.reclassify())
	}
	if err != nil {
		return errors.Join(err, d.release(next))
	}
	d.entries[id] = next
	return d.release(old)
}

// DeleteCgroup forgets a cgroup that is gone.
func (d *Datapath) DeleteCgroup(id uint64) error {
	d.mu.Lock()
	defer d.mu.Unlock()

	old := d.entries[id]
	delete(d.entries, id)
	d.untap(old.dir, id)
	if d.balancedRoot != "" {
		_ = os.RemoveAll(d.state.dialPin(id)) // otherwise the next agent does
	}
	return errors.Join(ignore(d.objects.Cgroups.Delete(id), ebpf.ErrKeyNotExist), d.reclassify(), d.release(old))
}

// reclassify has the programs forget which cgroups are functions. It must follow each change
// to their map, and needs mu.
func (d *Datapath) reclassify() error {
	d.edition++
	return d.objects.SelectionEdition.Set(d.edition)
}

func (d *Datapath) selection(s policy.Selection) (gateSelection, *filter, error) {
	p := s.Policy
	if p == nil {
		return gateSelection{}, nil, nil
	}
	f, err := d.acquire(p.Skip, p.Only)
	return gateSelection{
		Function: functionID(s.Function),
		Filter:   f.id,
		Flags: flagIf(p.DenyWhenDown, gateSelectionFlagSELECTION_DENY) |
			flagIf(len(p.Skip.Ports)+len(p.Skip.CIDRs) > 0, gateSelectionFlagSELECTION_SKIPS) |
			flagIf(len(p.Only.Ports) > 0, gateSelectionFlagSELECTION_ONLY_PORTS) |
			flagIf(len(p.Only.CIDRs) > 0, gateSelectionFlagSELECTION_ONLY_CIDRS),
	}, f, err
}

// functionID is never 0, and is the same for every agent, so that one can read
// the tallies that were kept before it started.
func functionID(name string) uint64 {
	h := fnv.New64a()
	_, _ = h.Write([]byte(name))
	return max(h.Sum64(), 1)
}

func flagIf(condition bool, flag gateSelectionFlag) gateSelectionFlag {
	if condition {
		return flag
	}
	return 0
}

// acquire returns a filter to be released, even along with an error.
func (d *Datapath) acquire(skip, only policy.Destinations) (*filter, error) {
	content := fmt.Sprint(skip, only)
	if f := d.filters[content]; f != nil {
		f.users++
		return f, nil
	}
	d.lastID++
	f := &filter{content: content, id: d.lastID, users: 1}
	f.add(skip, gateListLIST_SKIP_PORTS, gateListLIST_SKIP_CIDRS)
	f.add(only, gateListLIST_ONLY_PORTS, gateListLIST_ONLY_CIDRS)
	d.filters[content] = f
	for i := range f.keys {
		if err := d.objects.Destinations.Put(&f.keys[i], uint8(1)); err != nil {
			return f, fmt.Errorf("store skip and only: %w", err)
		}
	}
	return f, nil
}

func (d *Datapath) release(e entry) error {
	var errs []error
	for _, f := range e.filters {
		if f == nil {
			continue
		}
		f.users--
		if f.users > 0 {
			continue
		}
		delete(d.filters, f.content)
		for i := range f.keys {
			errs = append(errs, ignore(d.objects.Destinations.Delete(&f.keys[i]), ebpf.ErrKeyNotExist))
		}
	}
	return errors.Join(errs...)
}

func (f *filter) add(d policy.Destinations, ports, cidrs gateList) {
	add := func(list gateList, ipv4 uint32, value [16]byte, prefix int) {
		const selector = 96 // the filter, list and family must match whole
		f.keys = append(f.keys, gateDestination{
			PrefixBits: uint32(selector + prefix),
			Filter:     f.id,
			List:       list,
			Ipv4:       ipv4,
			Value:      toAddress(netip.AddrFrom16(value)),
		})
	}
	for _, port := range d.Ports {
		var value [16]byte
		binary.BigEndian.PutUint32(value[:], uint32(port))
		add(ports, 0, value, 128)
	}
	for _, cidr := range d.CIDRs {
		if cidr.Addr().Is4() {
			add(cidrs, 1, cidr.Addr().As16(), 96+cidr.Bits())
		} else {
			add(cidrs, 0, cidr.Addr().As16(), cidr.Bits())
		}
	}
}
