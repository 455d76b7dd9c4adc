package loader

import (
	"errors"
	"fmt"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// LoopbackIndex is the index of lo in every namespace.
const LoopbackIndex = 1

const (
	filterName   = "egress-guard"
	filterHandle = 0xe6
	// A priority holds filters of one kind only, so the first may be taken.
	lastFilterPriority = 16
)

// attachment is the TC program on one interface.
type attachment struct {
	name string
	tcx  link.Link // nil: a clsact filter
}

func (a *attachment) String() string {
	if a.tcx != nil {
		return a.name + " (tcx)"
	}
	return a.name + " (clsact)"
}

// attachInterfaces attaches to each interface that lacks the program. The ports
// of bridges and bonds are left out, as packets pass their master first, unless
// one is the interface needed. Nor does a foreign header matter until then.
func (h *Hooks) attachInterfaces(needed int) error {
	devices, err := listInterfaces()
	if err != nil {
		return err
	}
	var errs []error
	previous := h.interfaces
	h.interfaces = make(map[int]*attachment, len(previous))
	for _, device := range devices {
		index := device.Attrs().Index
		a := previous[index]
		if a != nil && a.intact(device) {
			delete(previous, index)
		} else if optional := device.Attrs().MasterIndex != 0 || foreignHeader(device); index == LoopbackIndex || (a == nil && optional && index != needed) {
			continue
		} else if a, err = h.attach(device); err != nil {
			errs = append(errs, ignore(fmt.Errorf("attach to %s: %w", device.Attrs().Name, err), unix.ENODEV))
			continue
		}
		a.name = device.Attrs().Name
		h.interfaces[index] = a
	}
	for _, gone := range previous {
		closeAll(gone.tcx)
	}
	return errors.Join(errs...)
}

func listInterfaces() ([]netlink.Link, error) {
	for {
		devices, err := netlink.LinkList()
		if err == nil {
			return devices, nil
		}
		if !errors.Is(err, netlink.ErrDumpInterrupted) {
			return nil, fmt.Errorf("list interfaces: %w", err)
		}
	}
}

func (a *attachment) intact(device netlink.Link) bool {
	if a.tcx == nil {
		filter, _ := ourFilter(device)
		return filter != nil
	}
	info, err := a.tcx.Info()
	return err == nil && int(info.TCX().Ifindex) == device.Attrs().Index
}

// foreignHeader reports whether packets reach TC with a link-layer header other
// than Ethernet's, which the program has no way to take off.
func foreignHeader(device netlink.Link) bool {
	if gre, ok := device.(*netlink.Gretun); ok {
		return !gre.FlowBased && (len(gre.Remote) == 0 || gre.Remote.IsUnspecified() || gre.Remote.IsMulticast())
	}
	return device.Attrs().EncapType == "infiniband"
}

func (h *Hooks) attach(device netlink.Link) (*attachment, error) {
	if foreignHeader(device) {
		return nil, errors.New("InfiniBand and multipoint GRE cannot be steered; put their networks under skip.cidrs")
	}
	program := h.datapath.objects.OnTransmitIp
	if device.Attrs().EncapType == "ether" {
		program = h.datapath.objects.OnTransmitEthernet
	}
	tcx, err := link.AttachTCX(link.TCXOptions{
		Interface: device.Attrs().Index,
		Program:   program,
		Attach:    ebpf.AttachTCXEgress,
		Anchor:    link.Head(),
	})
	if errors.Is(err, ebpf.ErrNotSupported) {
		return &attachment{}, h.attachClsact(device, program)
	}
	return &attachment{tcx: tcx}, err
}

func (h *Hooks) attachClsact(device netlink.Link, program *ebpf.Program) error {
	index := device.Attrs().Index
	if err := netlink.QdiscAdd(clsact(index)); err == nil {
		if err := h.record.update(func(r *record) { r.Qdiscs = append(r.Qdiscs, index) }); err != nil {
			return err
		}
	} else if !errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("add a clsact qdisc: %w", err)
	} else if !hasClsact(device) {
		// The kernel would put our egress filter on that qdisc's ingress.
		return errors.New("it has an ingress qdisc, which has no egress hook; use clsact in its place, or Linux 6.6")
	}

	filter := &netlink.BpfFilter{
		FilterAttrs:  netlink.FilterAttrs{LinkIndex: index, Parent: netlink.HANDLE_MIN_EGRESS, Handle: filterHandle, Protocol: unix.ETH_P_ALL},
		Fd:           program.FD(),
		Name:         filterName,
		DirectAction: true,
	}
	old, err := ourFilter(device)
	if err != nil {
		return err
	}
	if old != nil {
		filter.Priority = old.Attrs().Priority
		return netlink.FilterReplace(filter)
	}
	for filter.Priority = 1; filter.Priority <= lastFilterPriority; filter.Priority++ {
		if err = netlink.FilterAdd(filter); ignore(err, unix.EINVAL, unix.EEXIST) != nil || err == nil {
			break
		}
	}
	return err
}

func clsact(index int) netlink.Qdisc {
	return &netlink.Clsact{QdiscAttrs: netlink.QdiscAttrs{LinkIndex: index, Handle: netlink.MakeHandle(0xffff, 0), Parent: netlink.HANDLE_CLSACT}}
}

func hasClsact(device netlink.Link) bool {
	qdiscs, _ := netlink.QdiscList(device) // an interrupted list serves too
	return slices.ContainsFunc(qdiscs, func(q netlink.Qdisc) bool { return q.Type() == "clsact" })
}

func ourFilter(device netlink.Link) (netlink.Filter, error) {
	filters, err := netlink.FilterList(device, netlink.HANDLE_MIN_EGRESS)
	for _, filter := range filters {
		if f, ok := filter.(*netlink.BpfFilter); ok && f.Name == filterName && f.Handle == filterHandle {
			return f, nil
		}
	}
	return nil, err
}

// removeFilters removes our clsact filters, and those qdiscs of ours that
// nobody else has come to use.
func removeFilters(qdiscs []int) error {
	devices, err := listInterfaces()
	errs := []error{err}
	for _, device := range devices {
		filter, err := ourFilter(device)
		if filter != nil {
			err = netlink.FilterDel(filter)
		}
		if index := device.Attrs().Index; err == nil && slices.Contains(qdiscs, index) && hasClsact(device) {
			ingress, err1 := netlink.FilterList(device, netlink.HANDLE_MIN_INGRESS)
			egress, err2 := netlink.FilterList(device, netlink.HANDLE_MIN_EGRESS)
			if err = errors.Join(err1, err2); err == nil && len(ingress)+len(egress) == 0 {
				err = netlink.QdiscDel(clsact(index))
			}
		}
		errs = append(errs, ignore(err, unix.ENODEV))
	}
	return errors.Join(errs...)
}
