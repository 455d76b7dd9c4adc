package loader

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"

	"egress-guard/userspace/linux/cgroups"
)

// Only a connection that has had a slot needs on_ingress, and only a selected cgroup gets
// slots. So that program runs for those cgroups alone, and other traffic does not pay for it.
//
// A cgroup gets a tap before the kernel is told that it is selected. A tap serves all cgroups
// below it too. Connections outlive their policy, so it stays until its cgroup goes, or one
// above takes its place. It only jumps to the on_ingress in force. So any agent may attach one,
// and one step replaces the program in them all.

// tapVersion names the directory of the taps' pins. It stands beside that of pinVersion, so
// that a release without taps detaches them.
const tapVersion = pinVersion + "-taps"

func (s State) tapPins() string { return filepath.Join(s.bpffs(), tapVersion) }

func (s State) tapPin(cgroup uint64) string {
	return filepath.Join(s.tapPins(), strconv.FormatUint(cgroup, 10))
}

// rootIngressPin is the link by which a release without taps runs on_ingress on the root.
func (s State) rootIngressPin() string { return filepath.Join(s.pins(), gateProgOnIngress) }

// hasRootIngress reports whether such a release has taken its place back. It needs no tap, and removes them.
func (s State) hasRootIngress() bool { return unix.Access(s.rootIngressPin(), unix.F_OK) == nil }

// putInForce does that for this agent's on_ingress, and then for the root's programs. Taps take
// time, and an agent that returns after a failed successor has none to lose: until its
// programs are back, requests pass uncharged. So it sees to the taps last, and only if it must.
func (d *Datapath) putInForce(root string) error {
	if err := checkShared(root, ebpf.AttachCGroupInetIngress); err != nil {
		return err
	}
	onRoot, err := link.LoadPinnedLink(d.state.rootIngressPin(), nil)
	if ignore(err, fs.ErrNotExist) != nil {
		return err
	}
	defer closeAll(onRoot)
	d.mu.Lock()
	defer d.mu.Unlock()

	first := d.tappedRoot == ""
	if first {
		if onRoot != nil { // it serves until the taps do, which must not run a dead agent's program
			_ = d.objects.Ingress.Delete(uint32(0))
		}
		if err := d.tapAll(root); err != nil {
			return err
		}
	}
	if err := d.objects.Ingress.Put(uint32(0), d.objects.OnIngress); err != nil {
		return fmt.Errorf("put %s in force: %w", gateProgOnIngress, err)
	}
	if onRoot == nil {
		return d.attachToRoot(root)
	}
	_ = onRoot.Update(d.objects.OnIngress) // fails if its cgroup has gone
	if err = d.attachToRoot(root); err == nil && !first {
		err = d.tapAll(root) // that release has detached them
	}
	if err != nil {
		return err
	}
	return errors.Join(onRoot.Detach(), onRoot.Unpin())
}

// tapAll taps the cgroups that need it, and removes the pins of those that have gone. It needs mu.
func (d *Datapath) tapAll(root string) error {
	if err := os.MkdirAll(d.state.tapPins(), 0o700); err != nil {
		return err
	}
	pins, _ := filepath.Glob(filepath.Join(d.state.tapPins(), "*"))
	for _, pin := range pins {
		if id, _ := strconv.ParseUint(filepath.Base(pin), 10, 64); d.entries[id].dir != "" {
			continue
		}
		if cgroup, err := linkedCgroup(pin); err == nil && cgroup == 0 {
			_ = os.Remove(pin) // if it stays, it costs only its memory
		}
	}
	d.closeTaps()
	d.tappedRoot = root
	parentsFirst := func(a, b uint64) int { return cmp.Compare(d.entries[a].dir, d.entries[b].dir) }
	for _, id := range slices.SortedFunc(maps.Keys(d.entries), parentsFirst) {
		if err := d.tapIfNeeded(id, d.entries[id]); err != nil {
			return fmt.Errorf("attach %s to %s: %w", gateProgOnTap, d.entries[id].dir, err)
		}
	}
	return nil
}

// tapIfNeeded gives a selected cgroup a tap, or takes up the one that an earlier agent gave
// it. It needs mu, and a tappedRoot.
func (d *Datapath) tapIfNeeded(id uint64, e entry) error {
	if d.isTapped(e.dir) {
		return nil
	}
	if l, err := link.LoadPinnedLink(d.state.tapPin(id), nil); err == nil {
		d.taps[e.dir] = l
		return nil
	}
	switch {
	case e.value.Own.Function == 0:
		return nil
	case checkShared(e.dir, ebpf.AttachCGroupInetIngress) != nil: // a program further up still runs
		return d.tap(d.tappedRoot)
	}
	return ignore(d.tap(e.dir), fs.ErrNotExist, unix.ENODEV) // the cgroup has gone
}

// tap attaches a tap, and removes those below it.
func (d *Datapath) tap(top string) error {
	id, err := cgroups.ID(top)
	if err != nil {
		return err
	}
	l, err := link.AttachCgroup(link.CgroupOptions{Path: top, Attach: ebpf.AttachCGroupInetIngress, Program: d.objects.OnTap})
	if err != nil {
		return err
	}
	// If someone has deleted the state directory, the link still serves while this agent lives.
	if errors.Is(l.Pin(d.state.tapPin(id)), fs.ErrExist) { // another agent was quicker
		if theirs, err := link.LoadPinnedLink(d.state.tapPin(id), nil); err == nil {
			closeAll(l)
			l = theirs
		}
	}
	d.taps[top] = l
	_ = cgroups.Walk(top, func(dir string, id uint64) error { // a second tap would only repeat the work
		if dir != top {
			d.untap(dir, id)
		}
		return nil
	})
	return nil
}

func (d *Datapath) isTapped(dir string) bool {
	for ; len(dir) >= len(d.tappedRoot) && dir != "/"; dir = filepath.Dir(dir) {
		if _, tapped := d.taps[dir]; tapped {
			return true
		}
	}
	return false
}

// untap removes a cgroup's tap, if it has one. It needs mu.
func (d *Datapath) untap(dir string, id uint64) {
	_ = unix.Unlink(d.state.tapPin(id))
	closeAll(d.taps[dir])
	delete(d.taps, dir)
}

func (d *Datapath) closeTaps() {
	for _, l := range d.taps {
		closeAll(l)
	}
	d.taps = map[string]link.Link{}
}
