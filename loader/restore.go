package loader

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"

	"egress-guard/userspace/linux/disk"
	"egress-guard/userspace/linux/netns"
)

// An undoList says that a namespace was changed, and holds what cannot be told from
// looking at it: which things are ours, and which were there before.
type undoList struct {
	SetAcceptLocal   bool  `json:"setAcceptLocal"`
	SetRouteLocalnet bool  `json:"setRouteLocalnet"`
	Qdiscs           []int `json:"qdiscs"` // by interface index
}

// undoFile is read anew each time, as two agents share it during an upgrade. It
// serves only to clear up, so a namespace is guarded even if it cannot be written.
type undoFile string

func (s State) undoDir() string { return filepath.Join(string(s), "namespaces") }

func (s State) undoFile(cookie uint64) undoFile {
	return undoFile(filepath.Join(s.undoDir(), strconv.FormatUint(cookie, 10)))
}

func (f undoFile) read() (r undoList, raw []byte, err error) {
	if raw, err = disk.State.Read(string(f)); err == nil {
		err = json.Unmarshal(raw, &r)
	}
	return r, raw, ignore(err, fs.ErrNotExist)
}

func (f undoFile) update(change func(*undoList)) error {
	r, old, err := f.read()
	if err != nil {
		return fmt.Errorf("read %s: %w", f, err)
	}
	change(&r)
	raw, err := json.Marshal(r)
	if err != nil || bytes.Equal(raw, old) {
		return err
	}
	disk.State.Write(string(f), raw)
	return nil
}

// Restore puts a namespace back as it was before any agent prepared it.
func (s State) Restore(ns *netns.Namespace, cookie uint64) error {
	file := s.undoFile(cookie)
	r, _, err := file.read() // if someone has deleted it, most can be told without
	if err != nil {
		return err
	}
	err = inside(ns, func() error {
		return errors.Join(detachAll(s.namespacePins(cookie)), removeLegacy(), removeFilters(r.Qdiscs), restoreLoopback(r), removeNotrack())
	})
	if err != nil {
		return fmt.Errorf("restore network namespace %d: %w", ns.Inode(), err)
	}
	disk.State.Remove(string(file))
	return nil
}

// RestoreAll restores every namespace that was changed, but for those to keep.
func (s State) RestoreAll(keep func(cookie uint64) bool) error {
	files, err := disk.State.List(s.undoDir())
	if err != nil {
		return err
	}
	var cookies []uint64
	for _, file := range files {
		if cookie, err := strconv.ParseUint(file, 10, 64); err == nil && !keep(cookie) {
			cookies = append(cookies, cookie)
		}
	}
	found, err := netns.Find(cookies)
	if err != nil {
		return err
	}
	var errs []error
	for _, cookie := range cookies {
		if ns := found[cookie]; ns != nil {
			errs = append(errs, s.Restore(ns, cookie), ns.Close())
		} else { // it has ended, and our changes with it
			errs = append(errs, os.RemoveAll(s.namespacePins(cookie)))
			disk.State.Remove(string(s.undoFile(cookie)))
		}
	}
	return errors.Join(errs...)
}

// Clear removes the pins, and restores every namespace.
func (s State) Clear() error {
	// The pins go before the namespaces, so that nothing is held in one that is half restored.
	if err := errors.Join(s.ResetStranded(), s.unmount(), s.RestoreAll(func(uint64) bool { return false })); err != nil {
		return err
	}
	disk.State.Flush()
	return os.RemoveAll(s.undoDir())
}
