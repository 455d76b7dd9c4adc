package loader

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// hook is one direction of one interface.
type hook struct {
	ifindex int
	ingress bool
}

func (at hook) tcx() ebpf.AttachType {
	if at.ingress {
		return ebpf.AttachTCXIngress
	}
	return ebpf.AttachTCXEgress
}

func attachTCX(program *ebpf.Program, at hook) (link.Link, error) {
	return link.AttachTCX(link.TCXOptions{Interface: at.ifindex, Program: program, Attach: at.tcx(), Anchor: link.Head()})
}

// attachInterfaces attaches to each interface that lacks a program, and describes
// those that hold requests. It returns nil if it cannot list them.
func (h *Hooks) attachInterfaces(need needs, relaying bool) (map[int]string, error) {
	devices, err := listInterfaces()
	if err != nil {
		return nil, err
	}
	var errs []error
	holding, previous := map[int]string{}, h.attached
	h.attached = make(map[hook]link.Link, len(previous))
	ensure := func(device netlink.Link, at hook) (l link.Link, ok bool) {
		l, had := previous[at]
		delete(previous, at)
		if !had || !intact(l, device, at) {
			closeAll(l)
			if l, err = h.attach(device, at); err != nil {
				errs = append(errs, ignore(fmt.Errorf("attach to %s: %w", device.Attrs().Name, err), unix.ENODEV))
				return nil, false
			}
		} else if need.reclaim {
			errs = append(errs, h.reclaim(l, device, at))
		}
		l, err = h.keepFirst(l, device, at)
		h.attached[at], errs = l, append(errs, err)
		return l, true
	}

	for _, device := range devices {
		attrs := device.Attrs()
		// A port of a bridge or a bond needs no program, because packets pass its master
		// first. An interface with a foreign header is left alone until a function uses it.
		optional := attrs.MasterIndex != 0 || foreignHeader(device)
		if _, had := previous[hook{ifindex: attrs.Index}]; had || !optional || attrs.Index == need.ifindex {
			if l, ok := ensure(device, hook{ifindex: attrs.Index}); ok {
				holding[attrs.Index] = describe(attrs.Name, l)
			}
		}
		// Arriving packets pass a port before its master, and br_netfilter undoes NAT before
		// the bridge sees them. So the ports need the ingress program too.
		if relaying && attrs.Index != LoopbackIndex && !foreignHeader(device) {
			ensure(device, hook{attrs.Index, true})
		}
	}
	for at, gone := range previous {
		_ = os.Remove(h.pin(at)) // a filter has none
		closeAll(gone)
	}
	return holding, errors.Join(errs...)
}

// reclaim puts this agent's program in a link, or with none in our filter.
func (h *Hooks) reclaim(l link.Link, device netlink.Link, at hook) (err error) {
	if program := h.datapath.tcPrograms().choose(device, at); l == nil {
		err = h.attachClsact(device, at, program)
	} else {
		err = l.Update(program)
	}
	if err = ignore(err, unix.ENODEV, unix.ENOLINK); err != nil { // those say that the device has gone
		return fmt.Errorf("replace the program on %s: %w", device.Attrs().Name, err)
	}
	return nil
}

func describe(name string, l link.Link) string {
	if l != nil {
		return name + " (tcx)"
	}
	return name + " (clsact)"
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

// intact reports whether a link, or with none our filter, is still on the device.
func intact(l link.Link, device netlink.Link, at hook) bool {
	if l == nil {
		filter, _ := findFilter(device, at.parent(), filterHandles...)
		return filter != nil
	}
	info, err := l.Info()
	return err == nil && int(info.TCX().Ifindex) == at.ifindex
}

// foreignHeader reports whether packets reach TC with a link-layer header other
// than Ethernet's, which the programs have no way to take off.
func foreignHeader(device netlink.Link) bool {
	if gre, ok := device.(*netlink.Gretun); ok {
		return !gre.FlowBased && (len(gre.Remote) == 0 || gre.Remote.IsUnspecified() || gre.Remote.IsMulticast())
	}
	return device.Attrs().EncapType == "infiniband"
}

func (h *Hooks) pin(at hook) string {
	direction := "egress"
	if at.ingress {
		direction = "ingress"
	}
	return filepath.Join(h.datapath.state.namespacePins(h.cookie), fmt.Sprintf("%d-%s", at.ifindex, direction))
}

// attach returns nil if the program is attached as a clsact filter.
func (h *Hooks) attach(device netlink.Link, at hook) (link.Link, error) {
	if foreignHeader(device) {
		return nil, errors.New("InfiniBand and multipoint GRE cannot be guarded; put their networks under skip.cidrs")
	}
	program, pin := h.datapath.tcPrograms().choose(device, at), h.pin(at)
	if old, err := link.LoadPinnedLink(pin, nil); err == nil {
		if intact(old, device, at) && old.Update(program) == nil {
			return old, nil
		}
		_ = old.Unpin() // if it stays, the new link is merely not pinned
		closeAll(old)
	}

	l, err := attachTCX(program, at)
	if errors.Is(err, ebpf.ErrNotSupported) {
		return nil, h.attachClsact(device, at, program)
	} else if err != nil {
		return nil, err
	}
	// If someone has deleted the state directory, the link still serves while this agent lives.
	if os.MkdirAll(filepath.Dir(pin), 0o700) == nil {
		_ = l.Pin(pin)
	}
	return l, nil
}
