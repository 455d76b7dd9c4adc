package cgroups

import (
	"fmt"
	"sync"

	"github.com/fsnotify/fsnotify"
)

// A watcher collects what inotify reports, until it is taken.
type watcher struct {
	inotify *fsnotify.Watcher
	changed chan struct{} // holds a value while there may be something to take
	running sync.WaitGroup

	mu   sync.Mutex
	dirs map[string]bool // that may have come or gone
	lost bool            // some reports were lost
}

func newWatcher() (*watcher, error) {
	inotify, err := fsnotify.NewWatcher()
	if err != nil {
		return nil, fmt.Errorf("watch cgroups (raise fs.inotify.max_user_instances): %w", err)
	}
	w := &watcher{inotify: inotify, changed: make(chan struct{}, 1), dirs: map[string]bool{}}
	w.running.Go(w.collect)
	return w, nil
}

func (w *watcher) close() error {
	defer w.running.Wait()
	return w.inotify.Close()
}

func (w *watcher) add(dir string) error {
	if err := w.inotify.Add(dir); err != nil && !gone(err) {
		return fmt.Errorf("watch %s (raise fs.inotify.max_user_watches): %w", dir, err)
	}
	return nil
}

func (w *watcher) remove(dir string) {
	// Older kernels keep the watch of a removed cgroup; newer ones have dropped it.
	_ = w.inotify.Remove(dir)
}

func (w *watcher) collect() {
	for {
		select {
		case event, open := <-w.inotify.Events:
			if !open {
				return
			}
			if !event.Has(fsnotify.Create | fsnotify.Remove) {
				continue
			}
			w.mu.Lock()
			w.dirs[event.Name] = true
			w.mu.Unlock()
		case _, open := <-w.inotify.Errors:
			if !open {
				return
			}
			w.mu.Lock()
			w.lost = true
			w.mu.Unlock()
		}
		select {
		case w.changed <- struct{}{}:
		default:
		}
	}
}

func (w *watcher) take() (dirs map[string]bool, lost bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	dirs, lost = w.dirs, w.lost
	w.dirs, w.lost = map[string]bool{}, false
	return dirs, lost
}
