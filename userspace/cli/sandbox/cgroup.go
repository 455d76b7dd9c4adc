package sandbox

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// Cgroup is the directory of a cgroup v2.
type Cgroup string

// Make returns the descendant at path, making it and its parents if need be.
func (c Cgroup) Make(path string) (Cgroup, error) {
	dir := filepath.Join(string(c), path)
	return Cgroup(dir), os.MkdirAll(dir, 0o755)
}

// Remove kills the processes of the cgroup and its descendants, and removes
// them all. A cgroup that is already gone is no error.
func (c Cgroup) Remove() error {
	const patience = time.Minute
	for deadline := time.Now().Add(patience); ; time.Sleep(2 * time.Millisecond) {
		err := os.WriteFile(filepath.Join(string(c), "cgroup.kill"), []byte("1"), 0)
		if err == nil {
			err = removeTree(string(c))
		}
		if _, statErr := os.Stat(string(c)); errors.Is(statErr, fs.ErrNotExist) {
			return nil
		}
		// EBUSY: the killed processes have yet to exit.
		if !errors.Is(err, unix.EBUSY) || time.Now().After(deadline) {
			return fmt.Errorf("remove cgroup: %w", err)
		}
	}
}

// removeTree removes directories only: a cgroup's files go with it.
func removeTree(dir string) error {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if !entry.IsDir() {
			continue
		}
		if err := removeTree(filepath.Join(dir, entry.Name())); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return os.Remove(dir)
}
