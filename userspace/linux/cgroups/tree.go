package cgroups

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"iter"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Cgroup is one directory of a Tree. Its exported fields never change.
type Cgroup struct {
	ID     uint64
	Path   string  // from the root, which is "/"
	Dir    string  // in the file system
	Parent *Cgroup // nil for the root

	children map[string]*Cgroup
}

// Tree mirrors the cgroups under a root. It is not safe for concurrent use,
// and changes only in Rescan, Update and Discover.
type Tree struct {
	root    *Cgroup
	handle  *os.File // of the root, for Discover
	watcher *watcher

	// These wait for TakeChanges.
	added   map[*Cgroup]bool
	removed []*Cgroup
}

// NewTree returns a tree that is empty until the first Rescan.
func NewTree(root string) (*Tree, error) {
	id, err := ID(root)
	if err != nil {
		return nil, err
	}
	t := &Tree{root: &Cgroup{ID: id, Path: "/", Dir: root}, added: map[*Cgroup]bool{}}
	if t.handle, err = os.Open(root); err != nil {
		return nil, err
	}
	if t.watcher, err = newWatcher(); err != nil {
		return nil, errors.Join(err, t.handle.Close())
	}
	return t, nil
}

// Close stops watching.
func (t *Tree) Close() error { return errors.Join(t.watcher.close(), t.handle.Close()) }

// Changed receives a value when Update may find something.
func (t *Tree) Changed() <-chan struct{} { return t.watcher.changed }

// Update looks at the cgroups that the kernel has reported as come or gone.
func (t *Tree) Update() error {
	dirs, lost := t.watcher.take()
	if lost {
		return t.Rescan()
	}
	var errs []error
	for dir := range dirs {
		errs = append(errs, t.refresh(dir))
	}
	return errors.Join(errs...)
}

// TakeChanges returns how the tree differs from that of the last call. The
// added cgroups are in no order. Of the removed, children come first.
func (t *Tree) TakeChanges() (added, removed []*Cgroup) {
	added, removed = slices.Collect(maps.Keys(t.added)), t.removed
	t.added, t.removed = map[*Cgroup]bool{}, nil
	return added, removed
}

// RootGone reports whether the root has been removed, even if it was made anew.
// It may run beside the other methods.
func (t *Tree) RootGone() bool {
	id, err := ID(t.root.Dir)
	return gone(err) || (err == nil && id != t.root.ID)
}

// Rescan brings the whole tree up to date.
func (t *Tree) Rescan() error { return t.scan(nil, t.root.Dir) }

// refresh brings the cgroup at target, and its ancestors, up to date.
func (t *Tree) refresh(target string) error {
	c := t.root
	for name := range names(strings.TrimPrefix(target, t.root.Dir)) {
		dir := filepath.Join(c.Dir, name)
		id, err := ID(dir)
		if err != nil && !gone(err) {
			return err
		}
		child := c.children[name]
		if child == nil || child.ID != id {
			return t.scan(c, dir)
		}
		c = child
	}
	return nil
}

// Discover adds the cgroup with this id, if it still exists, without waiting
// for the kernel to report it.
func (t *Tree) Discover(id uint64) error {
	const kernfsID = 0xfe // FILEID_KERNFS
	handle := unix.NewFileHandle(kernfsID, binary.NativeEndian.AppendUint64(nil, id))
	fd, err := unix.OpenByHandleAt(int(t.handle.Fd()), handle, unix.O_PATH|unix.O_CLOEXEC)
	if errors.Is(err, unix.ESTALE) {
		return nil
	} else if err != nil {
		return fmt.Errorf("open cgroup %d: %w", id, err)
	}
	defer unix.Close(fd)
	dir, err := os.Readlink("/proc/self/fd/" + strconv.Itoa(fd))
	if err != nil {
		return err
	}
	return t.refresh(dir)
}

// Subtree yields the cgroup at path, if there is one, and all below it.
func (t *Tree) Subtree(path string) iter.Seq[*Cgroup] {
	return func(yield func(*Cgroup) bool) {
		c := t.root
		for name := range names(path) {
			c = c.children[name]
			if c == nil {
				return
			}
		}
		c.all(yield)
	}
}

func (c *Cgroup) all(yield func(*Cgroup) bool) bool {
	if !yield(c) {
		return false
	}
	for _, child := range c.children {
		if !child.all(yield) {
			return false
		}
	}
	return true
}

// names yields the levels of a path.
func names(path string) iter.Seq[string] {
	return strings.FieldsFuncSeq(path, func(r rune) bool { return r == '/' })
}

// scan brings the cgroup at top, and all below it, up to date. parent is nil
// for the root.
func (t *Tree) scan(parent *Cgroup, top string) error {
	var unwatched error
	found := map[string]*Cgroup{filepath.Dir(top): parent} // by directory
	err := Walk(top, func(dir string, id uint64) error {
		found[dir] = t.put(found[filepath.Dir(dir)], dir, id)
		// The watch comes before the listing, so that no child falls between them.
		unwatched = cmp.Or(t.watcher.add(dir), unwatched)
		return nil
	})
	if err != nil {
		return err // what the walk did not reach may still exist
	}
	known := t.root
	if parent != nil {
		known = parent.children[filepath.Base(top)]
	}
	if known != nil {
		t.prune(known, found)
	}
	return unwatched
}

// put returns the cgroup with this id, which replaces any other of its name.
func (t *Tree) put(parent *Cgroup, dir string, id uint64) *Cgroup {
	c := t.root
	if parent != nil {
		name := filepath.Base(dir)
		if known := parent.children[name]; known != nil && known.ID != id {
			t.remove(known)
		}
		if parent.children[name] == nil {
			parent.children[name] = &Cgroup{ID: id, Path: path.Join(parent.Path, name), Dir: dir, Parent: parent}
		}
		c = parent.children[name]
	}
	if c.children == nil {
		c.children = map[string]*Cgroup{}
		t.added[c] = true
	}
	return c
}

// prune removes the cgroups from c down that a scan has not found.
func (t *Tree) prune(c *Cgroup, found map[string]*Cgroup) {
	if c != t.root && found[c.Dir] != c {
		t.remove(c)
		return
	}
	for _, child := range c.children {
		t.prune(child, found)
	}
}

func (t *Tree) remove(c *Cgroup) {
	for _, child := range c.children {
		t.remove(child)
	}
	t.watcher.remove(c.Dir)
	delete(c.Parent.children, path.Base(c.Path))
	if t.added[c] {
		delete(t.added, c) // nobody has been told of it
	} else {
		t.removed = append(t.removed, c)
	}
}
