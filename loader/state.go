package loader

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"

	"egress-guard/userspace/linux/cgroups"
)

// pinVersion names the directory of the pins. While it stays, each release replaces
// the programs of the last in place.
const pinVersion = "v1"

// State is the state directory, in which the loader keeps what must outlive the
// process: the pins under bpf/, and under namespaces/ how to undo its changes.
type State string

func (s State) bpffs() string { return filepath.Join(string(s), "bpf") }
func (s State) pins() string  { return filepath.Join(s.bpffs(), pinVersion) }

// namespacePins is the directory of the TC links in one network namespace.
func (s State) namespacePins(cookie uint64) string {
	return filepath.Join(s.pins(), "netns-"+strconv.FormatUint(cookie, 10))
}

// Mount makes room for the pins: in a directory of the mounted bpffs named, or
// else on one of our own. Pins that are already there are kept where they are.
func (s State) Mount(bpffs string) error {
	if !isBPFFS(s.bpffs()) {
		if err := s.makeBPFFS(bpffs); err != nil {
			return err
		}
	}
	return os.MkdirAll(s.pins(), 0o700)
}

func (s State) makeBPFFS(bpffs string) error {
	if err := ignore(os.Remove(s.bpffs()), fs.ErrNotExist); err != nil {
		return err
	}
	if bpffs == "" {
		if err := os.Mkdir(s.bpffs(), 0o700); err != nil {
			return err
		}
		if err := mountBPFFS("egress-guard", s.bpffs()); err != nil {
			return fmt.Errorf("mount bpffs on %s (or name a mounted one with --bpffs): %w", s.bpffs(), err)
		}
		return nil
	}
	if err := CheckBPFFS(bpffs); err != nil {
		return err
	}
	// Agents on other state directories may name the same bpffs.
	state, err := filepath.Abs(string(s))
	if err != nil {
		return err
	}
	sum := sha256.Sum256([]byte(state))
	dir, err := filepath.Abs(filepath.Join(bpffs, fmt.Sprintf("egress-guard-%x", sum[:4])))
	if err != nil {
		return err
	}
	// The link lets uninstall find the pins without being told.
	return errors.Join(os.MkdirAll(dir, 0o700), os.Symlink(dir, s.bpffs()))
}

// SharePins returns a copy of our own bpffs mount, for a successor in another
// mount namespace, as each 'ip netns exec' makes one. With --bpffs it fails.
func (s State) SharePins() (*os.File, error) {
	if _, err := os.Readlink(s.bpffs()); err == nil {
		return nil, errors.New("the bpffs is not ours")
	}
	fd, err := unix.OpenTree(unix.AT_FDCWD, s.bpffs(), unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), "bpffs"), nil
}

// AdoptPins makes sure that a running agent's pins can be seen here, by mounting
// what it has shared, which may be nil. Without them, Mount would detach its programs.
func (s State) AdoptPins(shared *os.File) error {
	if shared != nil && !isBPFFS(s.bpffs()) {
		if err := unix.MoveMount(int(shared.Fd()), "", unix.AT_FDCWD, s.bpffs(), unix.MOVE_MOUNT_F_EMPTY_PATH); err != nil {
			return fmt.Errorf("mount the running agent's bpffs on %s: %w", s.bpffs(), err)
		}
	}
	if !s.Attached() {
		return fmt.Errorf("the running agent's pins are not in %s; mount its bpffs at the same path here, or stop it first", s.bpffs())
	}
	return nil
}

// Attached reports whether some agent's programs are attached.
func (s State) Attached() bool { return len(s.egressPins()) > 0 }

// AttachedCgroup returns the id of the cgroup that some agent's programs are attached
// to. It is 0 if there are none, or if that cgroup has been removed.
func (s State) AttachedCgroup() (uint64, error) {
	pins := s.egressPins()
	if len(pins) == 0 {
		return 0, nil
	}
	return linkedCgroup(pins[0])
}

// linkedCgroup returns the id of a pinned link's cgroup, or 0 if that has gone.
func linkedCgroup(pin string) (uint64, error) {
	l, err := link.LoadPinnedLink(pin, nil)
	if err != nil {
		return 0, fmt.Errorf("open %s: %w", pin, err)
	}
	defer l.Close()
	info, err := l.Info()
	if err != nil {
		return 0, fmt.Errorf("read %s: %w", pin, err)
	}
	return info.Cgroup().CgroupId, nil
}

// egressPins returns the pins of on_egress's link, under any version of the layout.
func (s State) egressPins() []string {
	pins, _ := filepath.Glob(filepath.Join(s.bpffs(), "*", gateProgOnEgress))
	return pins
}

// unmount detaches the pinned programs, and undoes Mount.
func (s State) unmount() error {
	if isBPFFS(s.bpffs()) {
		if err := s.unpin(func(string) bool { return true }); err != nil {
			return err
		}
		var err error
		if dir, notLink := os.Readlink(s.bpffs()); notLink == nil {
			err = os.Remove(dir)
		} else {
			for err == nil && isBPFFS(s.bpffs()) { // a successor's copy may have propagated here
				err = unix.Unmount(s.bpffs(), unix.MNT_DETACH)
			}
		}
		if err != nil {
			return fmt.Errorf("remove %s: %w", s.bpffs(), err)
		}
	}
	return ignore(os.Remove(s.bpffs()), fs.ErrNotExist)
}

// unpin removes the pins of the versions chosen.
func (s State) unpin(chosen func(version string) bool) error {
	versions, err := os.ReadDir(s.bpffs())
	errs := []error{err}
	for _, version := range versions {
		if !version.IsDir() || !chosen(version.Name()) {
			continue
		}
		dir := filepath.Join(s.bpffs(), version.Name())
		errs = append(errs, detachAll(dir))
	}
	return errors.Join(errs...)
}

// detachAll removes a directory of pins. Unpinning alone would detach a link only
// some time later.
func detachAll(dir string) error {
	err := filepath.WalkDir(dir, func(pin string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		if l, notLink := link.LoadPinnedLink(pin, nil); notLink == nil {
			return errors.Join(l.Detach(), l.Close())
		}
		return nil
	})
	return errors.Join(ignore(err, fs.ErrNotExist), os.RemoveAll(dir))
}

// Attach puts the programs in force for the cgroups under root. Where an
// earlier agent's are attached, each is replaced in one step.
func (d *Datapath) Attach(root string) error {
	if err := d.putInForce(root); err != nil {
		return err
	}
	foreign := func(version string) bool { return version != pinVersion && version != tapVersion }
	return errors.Join(d.precedeBalancers(root), d.state.unpin(foreign))
}

func (d *Datapath) attachToRoot(root string) error {
	id, err := cgroups.ID(root)
	if err != nil {
		return err
	}
	// on_egress gives out slots, so it follows the programs that serve them.
	for _, hook := range []struct {
		pin     string
		attach  ebpf.AttachType
		program *ebpf.Program
	}{
		{gateProgOnRelease, ebpf.AttachCgroupInetSockRelease, d.objects.OnRelease},
		{gateProgOnEgress, ebpf.AttachCGroupInetEgress, d.objects.OnEgress},
		{gateProgOnConnect4, ebpf.AttachCGroupInet4Connect, d.objects.OnConnect4},
		{gateProgOnConnect6, ebpf.AttachCGroupInet6Connect, d.objects.OnConnect6},
	} {
		options := link.CgroupOptions{Path: root, Attach: hook.attach, Program: hook.program}
		l, err := attachPinned(filepath.Join(d.state.pins(), hook.pin), id, options)
		if l != nil {
			closeAll(d.links[hook.pin])
			d.links[hook.pin] = l
		}
		if err != nil {
			return fmt.Errorf("attach %s to %s: %w", hook.pin, root, err)
		}
	}
	return nil
}

// attachPinned may return a link to be closed along with an error.
func attachPinned(pin string, cgroup uint64, options link.CgroupOptions) (link.Link, error) {
	old, err := link.LoadPinnedLink(pin, nil)
	if err == nil {
		info, err := old.Info()
		if err != nil {
			return old, err
		}
		if info.Cgroup().CgroupId == cgroup {
			return old, old.Update(options.Program)
		}
		if err := errors.Join(old.Detach(), old.Unpin(), old.Close()); err != nil {
			return nil, err
		}
	} else if !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}

	l, err := attachCgroup(options.Path, options.Attach, options.Program)
	if err != nil {
		return nil, err
	}
	return l, l.Pin(pin)
}
