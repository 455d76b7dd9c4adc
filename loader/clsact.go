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
	filterName = "egress-guard"
	// One priority holds filters of only one kind. If another kind has priority 1, the next
	// ones are tried, up to this one.
	lastFilterPriority = 16
)

// filterHandles has two, because a filter moves by being added before it is removed.
var filterHandles = []uint32{0xe7, 0xe8}

func (at hook) parent() uint32 {
	if at.ingress {
		return netlink.HANDLE_MIN_INGRESS
	}
	return netlink.HANDLE_MIN_EGRESS
}

func (h *Hooks) attachClsact(device netlink.Link, at hook, program *ebpf.Program) error {
	if err := netlink.QdiscAdd(clsact(at.ifindex)); err == nil {
		if err := h.undo.update(func(r *undoList) { r.Qdiscs = append(r.Qdiscs, at.ifindex) }); err != nil {
			return err
		}
	} else if !errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("add a clsact qdisc: %w", err)
	} else if !at.ingress && !hasClsact(device) {
		// The kernel would put our egress filter on that qdisc's ingress.
		return errors.New("it has an ingress qdisc, which has no egress hook; use clsact in its place, or Linux 6.6")
	}

	old, err := findFilter(device, at.parent(), filterHandles...)
	if err != nil {
		return err
	}
	if old == nil {
		return addFilter(newFilter(at, filterHandles[0], program), lastFilterPriority)
	}
	filter := newFilter(at, old.Attrs().Handle, program)
	filter.Priority = old.Attrs().Priority
	return netlink.FilterReplace(filter)
}

func newFilter(at hook, handle uint32, program *ebpf.Program) *netlink.BpfFilter {
	return &netlink.BpfFilter{
		FilterAttrs:  netlink.FilterAttrs{LinkIndex: at.ifindex, Parent: at.parent(), Handle: handle, Protocol: unix.ETH_P_ALL},
		Fd:           program.FD(),
		Name:         filterName,
		DirectAction: true,
	}
}

// addFilter gives a filter the earliest priority that takes it, up to last.
func addFilter(filter *netlink.BpfFilter, last uint16) (err error) {
	for filter.Priority = 1; filter.Priority <= last; filter.Priority++ {
		err = netlink.FilterAdd(filter)
		if taken := errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EEXIST); !taken {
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

func isOurFilter(filter netlink.Filter, handles ...uint32) bool {
	f, ok := filter.(*netlink.BpfFilter)
	return ok && f.Name == filterName && slices.Contains(handles, f.Handle)
}

func findFilter(device netlink.Link, parent uint32, handles ...uint32) (netlink.Filter, error) {
	filters, err := netlink.FilterList(device, parent)
	for _, filter := range filters {
		if isOurFilter(filter, handles...) {
			return filter, nil
		}
	}
	return nil, err
}

func removeFilter(device netlink.Link, parent uint32, handles ...uint32) error {
	filters, err := netlink.FilterList(device, parent)
	for _, filter := range filters {
		if isOurFilter(filter, handles...) {
			err = errors.Join(err, netlink.FilterDel(filter))
		}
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
			removeFilter(device, netlink.HANDLE_MIN_EGRESS, filterHandles...),
			removeFilter(device, netlink.HANDLE_MIN_INGRESS, filterHandles...),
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
