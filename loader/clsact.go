package loader

import (
	"errors"
	"fmt"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Before Linux 6.6 the TC programs are filters of a clsact qdisc.
const (
	filterName   = "egress-guard"
	filterHandle = 0xe7
	// A priority holds filters of one kind only, so the first may be taken.
	lastFilterPriority = 16
)

func (at hook) parent() uint32 {
	if at.ingress {
		return netlink.HANDLE_MIN_INGRESS
	}
	return netlink.HANDLE_MIN_EGRESS
}

func (h *Hooks) attachClsact(device netlink.Link, at hook, program *ebpf.Program) error {
	if err := netlink.QdiscAdd(clsact(at.ifindex)); err == nil {
		if err := h.record.update(func(r *record) { r.Qdiscs = append(r.Qdiscs, at.ifindex) }); err != nil {
			return err
		}
	} else if !errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("add a clsact qdisc: %w", err)
	} else if !at.ingress && !hasClsact(device) {
		// The kernel would put our egress filter on that qdisc's ingress.
		return errors.New("it has an ingress qdisc, which has no egress hook; use clsact in its place, or Linux 6.6")
	}

	filter := &netlink.BpfFilter{
		FilterAttrs:  netlink.FilterAttrs{LinkIndex: at.ifindex, Parent: at.parent(), Handle: filterHandle, Protocol: unix.ETH_P_ALL},
		Fd:           program.FD(),
		Name:         filterName,
		DirectAction: true,
	}
	old, err := findFilter(device, at.parent(), filterHandle)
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

func findFilter(device netlink.Link, parent, handle uint32) (netlink.Filter, error) {
	filters, err := netlink.FilterList(device, parent)
	for _, filter := range filters {
		if f, ok := filter.(*netlink.BpfFilter); ok && f.Name == filterName && f.Handle == handle {
			return f, nil
		}
	}
	return nil, err
}

func removeFilter(device netlink.Link, parent, handle uint32) error {
	filter, err := findFilter(device, parent, handle)
	if filter != nil {
		err = netlink.FilterDel(filter)
	}
	return ignore(err, unix.ENODEV)
}

// removeFilters removes our clsact filters, and those qdiscs of ours that
// nobody else has come to use.
func removeFilters(qdiscs []int) error {
	devices, err := listInterfaces()
	errs := []error{err}
	for _, device := range devices {
		err := errors.Join(
			removeFilter(device, netlink.HANDLE_MIN_EGRESS, filterHandle),
			removeFilter(device, netlink.HANDLE_MIN_INGRESS, filterHandle),
		)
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
