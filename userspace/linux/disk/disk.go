// Package disk keeps small files of state, on a disk that may be full or stuck.
//
// The process that makes a change sees it at once. It is written to the disk in the
// background, and retried until that works. The price is that a crash meanwhile loses it.
package disk

import (
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/google/renameio/v2"
)

const (
	// grace is how long a change is waited for, unless the disk is known to lag.
	grace         = 100 * time.Millisecond
	retryInterval = time.Second
)

// Files is a set of files. Its zero value is ready, and safe for concurrent use.
type Files struct {
	// apply stands in for the disk in tests.
	apply func(path string, data []byte) error

	mu      sync.Mutex
	pending map[string]*change
	writing bool // the goroutine runs
	lags    bool
	err     error
}

type change struct {
	data []byte        // nil removes the file
	done chan struct{} // closed once it has been tried
	once sync.Once
}

// State has the files of the state directory.
var State Files

// Write replaces a file in one step, and makes its directory if need be.
func (f *Files) Write(path string, data []byte) { f.change(path, append([]byte{}, data...)) }

// Remove removes a file, if there is one.
func (f *Files) Remove(path string) { f.change(path, nil) }

func (f *Files) change(path string, data []byte) {
	c := &change{data: data, done: make(chan struct{})}
	f.mu.Lock()
	if f.pending == nil {
		f.pending = map[string]*change{}
	}
	if older := f.pending[path]; older != nil {
		older.end()
	}
	f.pending[path] = c
	if !f.writing {
		f.writing = true
		go f.writeAll()
	}
	lags := f.lags
	f.mu.Unlock()
	if lags {
		return
	}
	select {
	case <-c.done:
	case <-time.After(grace):
		f.mu.Lock()
		defer f.mu.Unlock()
		f.lags = f.writing
	}
}

func (c *change) end() { c.once.Do(func() { close(c.done) }) }

// Read returns a file as the changes so far leave it.
func (f *Files) Read(path string) ([]byte, error) {
	f.mu.Lock()
	c := f.pending[path]
	f.mu.Unlock()
	switch {
	case c == nil:
		return os.ReadFile(path)
	case c.data == nil:
		return nil, fs.ErrNotExist
	}
	return slices.Clone(c.data), nil
}

// List returns the names in a directory, as the changes so far leave it.
func (f *Files) List(dir string) ([]string, error) {
	f.mu.Lock()
	pending := maps.Clone(f.pending)
	f.mu.Unlock()
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var names []string
	for _, entry := range entries {
		if pending[filepath.Join(dir, entry.Name())] == nil {
			names = append(names, entry.Name())
		}
	}
	for path, c := range pending {
		if c.data != nil && filepath.Dir(path) == dir {
			names = append(names, filepath.Base(path))
		}
	}
	return names, nil
}

// Err returns why a change is not on the disk, or nil if none has failed.
func (f *Files) Err() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.err
}

// Flush returns once each change so far has been tried, however long that takes.
func (f *Files) Flush() {
	f.mu.Lock()
	pending := slices.Collect(maps.Values(f.pending))
	f.mu.Unlock()
	for _, c := range pending {
		<-c.done
	}
}

func (f *Files) writeAll() {
	apply := f.apply
	if apply == nil {
		apply = applyToDisk
	}
	for {
		f.mu.Lock()
		round := maps.Clone(f.pending)
		if len(round) == 0 {
			f.writing, f.lags, f.err = false, false, nil
			f.mu.Unlock()
			return
		}
		f.mu.Unlock()

		failed := false
		for path, c := range round {
			err := apply(path, c.data)
			f.mu.Lock()
			if err != nil {
				failed, f.lags, f.err = true, true, err
			} else if f.pending[path] == c {
				delete(f.pending, path)
			}
			f.mu.Unlock()
			c.end()
		}
		if failed {
			time.Sleep(retryInterval)
		}
	}
}

func applyToDisk(path string, data []byte) error {
	if data == nil {
		if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return nil
	}
	dir := filepath.Dir(path)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	return renameio.WriteFile(path, data, 0o600, renameio.WithTempDir(dir))
}
