package loader

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// A TC program that runs before ours can end the chain, and so let requests out
// uncounted. Ours leave each packet that they pass to the programs behind them.

// tcPrograms are those of gateObjects that go on interfaces.
type tcPrograms struct {
	TransmitEthernet *ebpf.Program `ebpf:"on_transmit_ethernet"`
	TransmitIP       *ebpf.Program `ebpf:"on_transmit_ip"`
	ReceiveEthernet  *ebpf.Program `ebpf:"on_receive_ethernet"`
	ReceiveIP        *ebpf.Program `ebpf:"on_receive_ip"`
}

func (d *Datapath) tcPrograms() *tcPrograms {
	o := &d.objects
	return &tcPrograms{o.OnTransmitEthernet, o.OnTransmitIp, o.OnReceiveEthernet, o.OnReceiveIp}
}

func (p *tcPrograms) choose(device netlink.Link, at hook) *ebpf.Program {
	ethernet := device.Attrs().EncapType == "ether" || at.ifindex == LoopbackIndex
	switch {
	case at.ingress && ethernet:
		return p.ReceiveEthernet
	case at.ingress:
		return p.ReceiveIP
	case ethernet:
		return p.TransmitEthernet
	}
	return p.TransmitIP
}

// twinPrograms returns a second copy of the TC programs, which is loaded when first
// needed. TCX takes a program only once, and ours must not be missing while it moves.
func (d *Datapath) twinPrograms() (*tcPrograms, error) {
	d.twinning.Lock()
	defer d.twinning.Unlock()
	if d.twins != nil {
		return d.twins, nil
	}
	spec, err := configure(d.mark, 0, d.casts)
	if err != nil {
		return nil, err
	}
	var twins tcPrograms
	if err := spec.LoadAndAssign(&twins, &ebpf.CollectionOptions{Maps: ebpf.MapOptions{PinPath: d.state.pins()}}); err != nil {
		return nil, err
	}
	d.twins = &twins
	return d.twins, nil
}

func (d *Datapath) closeTwins() {
	d.twinning.Lock()
	defer d.twinning.Unlock()
	if p := d.twins; p != nil {
		closeAll(p.TransmitEthernet, p.TransmitIP, p.ReceiveEthernet, p.ReceiveIP)
	}
}

// keepFirst moves our program to the front if another is there, and returns the link
// that now holds it. After an error that is l, which is still attached.
func (h *Hooks) keepFirst(l link.Link, device netlink.Link, at hook) (_ link.Link, err error) {
	var rival string
	if l != nil {
		rival = tcxRival(l, at)
		if rival != "" {
			l, err = h.overtakeTCX(l, device, at)
		}
	} else if filter := clsactRival(device, at); filter != nil {
		rival, err = describeFilter(filter), overtakeFilter(filter, device, at, h.datapath.tcPrograms().choose(device, at))
	}
	switch {
	case rival == "":
	case err == nil:
		rival += " on " + device.Attrs().Name
		if !slices.Contains(h.overtaken, rival) {
			h.overtaken = append(h.overtaken, rival)
		}
	case !at.ingress: // a shaper often comes first on an ingress, and hands the packets back
		return l, fmt.Errorf("%s runs before our program on %s, and may let requests past it; give it a later priority: %w",
			rival, device.Attrs().Name, err)
	}
	return l, nil
}

// Overtaken describes the programs that ours has had to be moved ahead of. It returns each once.
func (h *Hooks) Overtaken() []string {
	h.mu.Lock()
	defer h.mu.Unlock()
	news := h.overtaken[h.announced:]
	h.announced = len(h.overtaken)
	return news
}

// displaced reports whether a TCX link has been detached, or is not first. Netlink
// announces neither. It runs in the namespace.
func (h *Hooks) displaced() bool {
	for at, l := range h.attached {
		if l != nil && (!intact(l, nil, at) || tcxRival(l, at) != "") {
			return true
		}
	}
	return false
}

// tcxRival describes the first program of a chain, unless that is some agent's.
func tcxRival(ours link.Link, at hook) string {
	chain, err := link.QueryPrograms(link.QueryOptions{Target: at.ifindex, Attach: at.tcx()})
	if err != nil || len(chain.Programs) < 2 {
		return ""
	}
	first := chain.Programs[0].ID
	if info, err := ours.Info(); err != nil || info.Program == first {
		return ""
	}
	if name := programName(first); !isOurs(name) {
		return "program " + name
	}
	return ""
}

func (h *Hooks) overtakeTCX(old link.Link, device netlink.Link, at hook) (link.Link, error) {
	l, err := attachTCX(h.datapath.tcPrograms().choose(device, at), at)
	if errors.Is(err, unix.EEXIST) {
		var twins *tcPrograms
		if twins, err = h.datapath.twinPrograms(); err == nil {
			l, err = attachTCX(twins.choose(device, at), at)
		}
	}
	if err != nil {
		return old, err
	}
	_ = old.Unpin() // as in attach, a link serves without its pin
	_ = l.Pin(h.pin(at))
	_ = old.Detach() // another agent may hold it too
	closeAll(old)
	return l, nil
}

// clsactRival returns the first filter that can see a TCP packet, unless that is ours.
func clsactRival(device netlink.Link, at hook) netlink.Filter {
	filters, _ := netlink.FilterList(device, at.parent()) // after an error, the next repair looks again
	for _, filter := range filters {
		attrs := filter.Attrs()
		otherChain := attrs.Chain != nil && *attrs.Chain != 0
		if otherChain || !slices.Contains([]uint16{unix.ETH_P_ALL, unix.ETH_P_IP, unix.ETH_P_IPV6}, attrs.Protocol) {
			continue
		}
		if isOurFilter(filter, filterHandles...) {
			return nil
		}
		return filter
	}
	return nil
}

func overtakeFilter(rival netlink.Filter, device netlink.Link, at hook, program *ebpf.Program) error {
	old, err := findFilter(device, at.parent(), filterHandles...)
	if old == nil {
		return err
	}
	handle := filterHandles[0]
	if old.Attrs().Handle == handle {
		handle = filterHandles[1]
	}
	// Of the filters with one priority, the newest runs first.
	if err := addFilter(newFilter(at, handle, program), min(rival.Attrs().Priority, lastFilterPriority)); err != nil {
		return err
	}
	return netlink.FilterDel(old)
}

func describeFilter(filter netlink.Filter) string {
	if f, ok := filter.(*netlink.BpfFilter); ok && f.Id != 0 {
		return "program " + programName(ebpf.ProgramID(f.Id))
	}
	return fmt.Sprintf("the %s filter of priority %d", filter.Type(), filter.Attrs().Priority)
}

// programName returns a name that 'bpftool prog' shows too, such as "balance (id 7)".
func programName(id ebpf.ProgramID) string {
	var name string
	if program, err := ebpf.NewProgramFromID(id); err == nil {
		defer program.Close()
		if info, err := program.Info(); err == nil {
			name = info.Name
		}
	}
	return strings.TrimSpace(fmt.Sprintf("%s (id %d)", name, id))
}

// isOurs reports whether a program's name is one of any agent's, whose ids differ.
func isOurs(name string) bool {
	return slices.ContainsFunc([]string{"on_transmit_", "on_receive_", "on_connect"}, func(prefix string) bool {
		return strings.HasPrefix(name, prefix)
	})
}

// ForeignTC describes other programs' TC hooks on the egress of the interfaces of
// the calling thread's namespace.
func ForeignTC() (found []string, _ error) {
	devices, err := listInterfaces()
	for _, device := range devices {
		at, where := hook{ifindex: device.Attrs().Index}, " on "+device.Attrs().Name
		if chain, err := link.QueryPrograms(link.QueryOptions{Target: at.ifindex, Attach: at.tcx()}); err == nil {
			for _, program := range chain.Programs {
				if name := programName(program.ID); !isOurs(name) {
					found = append(found, "program "+name+where)
				}
			}
		}
		if !hasClsact(device) {
			continue
		}
		filters, _ := netlink.FilterList(device, at.parent()) // the interface may have gone
		for _, filter := range filters {
			if f, ok := filter.(*netlink.BpfFilter); !ok || f.Name != filterName {
				found = append(found, describeFilter(filter)+where)
			}
		}
	}
	return slices.Compact(found), err
}
