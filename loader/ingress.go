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
	"strings"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"

	"egress-guard/userspace/linux/cgroups"
)

// Only a connection that has had a slot needs on_ingress, and only a selected cgroup gets
// slots. So that program runs for those cgroups alone, and other traffic does not pay for it.
//
// A cgroup gets a tap before the kernel is told that it is selected. It keeps the tap for life,
// because connections outlive their policy. A tap serves all cgroups below it too. It only
// jumps to the on_ingress in force, so any agent may attach one, and one step replaces the
// program in them all.

// tapVersion names the directory of the taps' pins. It stands beside that of pinVersion, so
// that a release without taps detaches them.
const tapVersion = pinVersion + "-taps"

func (s State) tapPins() string { return filepath.Join(s.bpffs(), tapVersion) }

func (s State) tapPin(cgroup uint64) string {
	return filepath.Join(s.tapPins(), strconv.FormatUint(cgroup, 10))
}

type tap struct {
	cgroup uint64
	link   link.Link // it keeps the tap attached if someone deletes the pin
}

// attachIngress puts this agent's on_ingress in force.
func (d *Datapath) attachIngress(root string) error {
	if err := cmp.Or(checkShared(root, ebpf.AttachCGroupInetIngress), os.MkdirAll(d.state.tapPins(), 0o700)); err != nil {
		return err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.closeTaps() // another agent may have detached them
	d.tappedRoot = root
	parentsFirst := func(a, b uint64) int { return cmp.Compare(d.entries[a].dir, d.entries[b].dir) }
	for _, id := range slices.SortedFunc(maps.Keys(d.entries), parentsFirst) {
		if err := d.tapIfNeeded(id, d.entries[id]); err != nil {
			return err
		}
	}
	if err := d.objects.Ingress.Put(uint32(0), d.objects.OnIngress); err != nil {
		return fmt.Errorf("put %s in force: %w", gateProgOnIngress, err)
	}
	d.unpinDeadTaps()
	return detachAll(filepath.Join(d.state.pins(), gateProgOnIngress)) // a release without taps has it on the root
}

// tapIfNeeded gives a selected cgroup a tap, or takes up the one that an earlier agent gave
// it. It needs mu.
func (d *Datapath) tapIfNeeded(id uint64, e entry) error {
	if d.tappedRoot == "" || d.isTapped(e.dir) {
		return nil
	}
	if _, err := os.Stat(d.state.tapPin(id)); err != nil && e.value.Own.Function == 0 {
		return nil //nolint:nilerr // it has no tap, and needs none
	}
	dir := e.dir
	if checkShared(dir, ebpf.AttachCGroupInetIngress) != nil { // a program above still runs
		root, err := cgroups.ID(d.tappedRoot)
		if err != nil {
			return err
		}
		id, dir = root, d.tappedRoot
	}

	options := link.CgroupOptions{Path: dir, Attach: ebpf.AttachCGroupInetIngress, Program: d.objects.OnTap}
	l, err := attachPinned(d.state.tapPin(id), id, options)
	if errors.Is(err, fs.ErrExist) { // another agent was quicker
		closeAll(l)
		l, err = link.LoadPinnedLink(d.state.tapPin(id), nil)
	}
	if l == nil { // with a link, it serves even if it could not be pinned
		return ignore(err, fs.ErrNotExist) // the cgroup has gone
	}
	for below := range d.taps {
		if strings.HasPrefix(below, dir+"/") {
			d.untap(below)
		}
	}
	d.taps[dir] = tap{id, l}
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

// untap removes the tap of a directory, if it has one. It needs mu.
func (d *Datapath) untap(dir string) {
	if t, tapped := d.taps[dir]; tapped {
		_ = os.Remove(d.state.tapPin(t.cgroup)) // another agent may have been quicker
		closeAll(t.link)
		delete(d.taps, dir)
	}
}

// unpinDeadTaps clears up after the cgroups that went while no agent ran. A pin that stays
// costs only its memory.
func (d *Datapath) unpinDeadTaps() {
	pins, _ := filepath.Glob(filepath.Join(d.state.tapPins(), "*"))
	for _, pin := range pins {
		if cgroup, err := linkedCgroup(pin); err == nil && cgroup == 0 {
			_ = os.Remove(pin)
		}
	}
}

func (d *Datapath) closeTaps() {
	for _, t := range d.taps {
		closeAll(t.link)
	}
	d.taps = map[string]tap{}
}
