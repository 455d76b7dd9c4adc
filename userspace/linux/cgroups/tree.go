package cgroups

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/fsnotify/fsnotify"
	"golang.org/x/sys/unix"
)

// Cgroup is one directory of a Tree.
type Cgroup struct {
	ID     uint64
	Path   string  // from the root, which is "/"
	Dir    string  // in the file system
	Parent *Cgroup // nil for the root

	children map[string]*Cgroup
}

// Observer is told of a parent's coming before its children's, and of its going after.
type Observer interface {
	Added(*Cgroup)
	Removed(*Cgroup)
}

// Tree mirrors the cgroups under a root. It is not safe for concurrent use,
// and changes only in the calls that say so.
type Tree struct {
	root     *Cgroup
	handle   *os.File // of the root, for Discover
	watcher  *fsnotify.Watcher
	observer Observer
}

// NewTree returns a tree that is empty until the first Rescan.
func NewTree(root string, observer Observer) (*Tree, error) {
	id, err := ID(root)
	if err != nil {
		return nil, err
	}
	t := &Tree{root: &Cgroup{ID: id, Path: "/", Dir: root}, observer: observer}
	if t.handle, err = os.Open(root); err != nil {
		return nil, err
	}
	if t.watcher, err = fsnotify.NewWatcher(); err != nil {
		return nil, errors.Join(fmt.Errorf("watch cgroups (raise fs.inotify.max_user_instances): %w", err), t.handle.Close())
	}
	return t, nil
}

// Close ends Watch.
func (t *Tree) Close() error { return errors.Join(t.watcher.Close(), t.handle.Close()) }

// Watch calls changed with each path that may have come or gone, or with "" if
// that is not known, until Close. It may run beside the other methods.
func (t *Tree) Watch(changed func(path string)) {
	for {
		select {
		case event, ok := <-t.watcher.Events:
			if !ok {
				return
			}
			if event.Has(fsnotify.Create | fsnotify.Remove) {
				changed(strings.TrimPrefix(event.Name, t.root.Dir))
			}
		case _, ok := <-t.watcher.Errors:
			if !ok {
				return
			}
			changed("")
		}
	}
}

// RootGone reports whether the root has been removed, even if it was made anew.
// It may run beside the other methods.
func (t *Tree) RootGone() bool {
	id, err := ID(t.root.Dir)
	return gone(err) || (err == nil && id != t.root.ID)
}

// Rescan brings the whole tree up to date.
func (t *Tree) Rescan() error { return t.scan(nil, t.root.Dir) }

// Refresh brings the cgroup at path, and its ancestors, up to date.
func (t *Tree) Refresh(path string) error {
	c := t.root
	for name := range strings.SplitSeq(strings.Trim(path, "/"), "/") {
		if name == "" {
			break
		}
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
// for Watch to report it.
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
	return t.Refresh(strings.TrimPrefix(dir, t.root.Dir))
}

// Walk visits each cgroup, parents first.
func (t *Tree) Walk(visit func(*Cgroup)) { t.root.walk(visit) }

func (c *Cgroup) walk(visit func(*Cgroup)) {
	visit(c)
	for _, child := range c.children {
		child.walk(visit)
	}
}

// scan brings the cgroup at top, and all below it, up to date. parent is nil
// for the root.
func (t *Tree) scan(parent *Cgroup, top string) error {
	var unwatched error
	found := map[string]*Cgroup{filepath.Dir(top): parent} // by directory
	err := Walk(top, func(dir string, id uint64) error {
		found[dir] = t.put(found[filepath.Dir(dir)], dir, id)
		// The watch comes before the listing, so that no child falls between them.
		if err := t.watcher.Add(dir); err != nil && !gone(err) {
			unwatched = fmt.Errorf("watch %s (raise fs.inotify.max_user_watches): %w", dir, err)
		}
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
		t.observer.Added(c)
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
	// Older kernels keep the watch of a removed cgroup; newer ones have dropped it.
	_ = t.watcher.Remove(c.Dir)
	delete(c.Parent.children, path.Base(c.Path))
	t.observer.Removed(c)
}
