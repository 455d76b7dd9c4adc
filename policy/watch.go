package policy

import (
	"context"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"time"

	"github.com/fsnotify/fsnotify"
)

const (
	// settleTime lets the several events of one save arrive before a scan.
	settleTime = 100 * time.Millisecond
	// missingGrace is how long a deleted file stays in force. Editors, git and
	// rsync remove a file before they write its successor.
	missingGrace = 2 * time.Second
	// writerGrace is how long a file that is open for writing is left unread.
	writerGrace = 10 * time.Second
	// scanInterval catches what raises no event, such as an edit to the target
	// of a symbolic link.
	scanInterval = 5 * time.Second
)

// A Watcher follows a directory's changes.
type Watcher struct {
	dir    *Dir
	events *fsnotify.Watcher
}

// NewWatcher does all that can fail. The Watcher must be closed.
func (d *Dir) NewWatcher() (*Watcher, error) {
	events, err := fsnotify.NewWatcher()
	if err != nil {
		return nil, fmt.Errorf("watch the policy directory (is fs.inotify.max_user_instances too low?): %w", err)
	}
	return &Watcher{d, events}, nil
}

// Close must not be called while Watch runs.
func (w *Watcher) Close() { _ = w.events.Close() }

// Watch calls apply with a new Set whenever the policies in force or their
// errors differ from the last that it, or Load before it, gave. It returns
// when ctx ends. While the directory cannot be read, its policies stay in force
// and the Set carries that error.
func (w *Watcher) Watch(ctx context.Context, apply func(*Set)) {
	d, watcher := w.dir, w.events
	d.mu.Lock()
	applied := d.set
	d.mu.Unlock()

	waiting := patience{}
	timer := time.NewTimer(0)
	defer timer.Stop()
	// Events never put off a scan that is already near, so that a busy file
	// cannot starve the others.
	near := true
	scanSoon := func() {
		if !near {
			timer.Reset(settleTime)
			near = true
		}
	}
	for {
		select {
		case <-ctx.Done():
			return
		case event := <-watcher.Events:
			if name := filepath.Clean(event.Name); name == d.path || filepath.Dir(name) == d.path {
				scanSoon()
			}
		case <-watcher.Errors: //nolint:errcheck // events were lost, and a scan makes up for any
			scanSoon()
		case <-d.reload:
			scanSoon()
		case <-timer.C:
			// A watch follows an inode, so it is renewed in case the directory was
			// replaced, which its parent reports. Where a watch cannot be had, the
			// periodic scan does its work.
			_ = watcher.Add(d.path)
			_ = watcher.Add(filepath.Dir(d.path))

			set, settled := d.scan(waiting, time.Now())
			if !set.equal(applied) {
				applied = set
				apply(set)
			}
			timer.Reset(scanInterval)
			near = false
			if !settled {
				scanSoon()
			}
		}
	}
}

// Reload makes a [Watcher] read the directory and run its check again, for instance
// because the CA has changed. It does not wait.
func (d *Dir) Reload() {
	select {
	case d.reload <- struct{}{}:
	default:
	}
}

// patience holds the time at which each file was first seen in mid-save.
type patience map[string]time.Time

// scan is Load for a directory that may be changing under it. Unless every
// file has settled, it should be called again soon.
func (d *Dir) scan(waiting patience, now time.Time) (set *Set, settled bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	contents, err := readContents(d.path)
	if err != nil {
		clear(waiting)
		set = NewSet(d.set.Policies...)
		set.Errors = []*Error{readError(d.path, err)}
		d.set = set
		return set, true
	}

	graces := map[string]time.Duration{}
	for name := range d.inForce {
		if _, exists := contents[name]; !exists {
			graces[name] = missingGrace
		}
	}
	for name, c := range contents {
		if c.open {
			graces[name] = writerGrace
		}
	}
	maps.DeleteFunc(waiting, func(name string, _ time.Time) bool { return graces[name] == 0 })
	unsettled := map[string]bool{}
	for name, grace := range graces {
		if waiting[name].IsZero() {
			waiting[name] = now
		}
		if now.Sub(waiting[name]) < grace {
			unsettled[name] = true
		}
	}
	return d.update(contents, unsettled), len(unsettled) == 0
}

func (s *Set) equal(other *Set) bool {
	return slices.Equal(s.Policies, other.Policies) &&
		slices.EqualFunc(s.Errors, other.Errors, func(a, b *Error) bool { return *a == *b })
}
