package policy

import (
	"context"
	"os"
	"path/filepath"
	"testing"
	"time"
)

// scanner returns a function that scans dir at a given time after its start.
func scanner(t *testing.T, dir string) func(after time.Duration, want string) {
	d, waiting, start := NewDir(dir, nil), patience{}, time.Now()
	return func(after time.Duration, want string) {
		t.Helper()
		if set, _ := d.scan(waiting, start.Add(after)); state(set) != want {
			t.Fatalf("after %v: got %q, want %q", after, state(set), want)
		}
	}
}

func TestMissingFileStaysInForceBriefly(t *testing.T) {
	dir := t.TempDir()
	scan := scanner(t, dir)
	write(t, dir, "a.yaml", withLocal("/a", 1))
	scan(0, "a.yaml=1")

	must(t, os.Rename(filepath.Join(dir, "a.yaml"), filepath.Join(dir, "a.yaml~")))
	scan(time.Second, "a.yaml=1")
	write(t, dir, "a.yaml", withLocal("/a", 2))
	scan(2*time.Second, "a.yaml=2")

	must(t, os.Rename(filepath.Join(dir, "a.yaml"), filepath.Join(dir, "z.yaml")))
	scan(time.Minute, "z.yaml=2")

	must(t, os.Remove(filepath.Join(dir, "z.yaml")))
	scan(time.Hour, "z.yaml=2")
	scan(time.Hour+missingGrace, "")
}

func TestHalfWrittenFileIsNotApplied(t *testing.T) {
	dir := t.TempDir()
	scan := scanner(t, dir)
	write(t, dir, "a.yaml", withLocal("/a", 1))
	scan(0, "a.yaml=1")

	file, err := os.Create(filepath.Join(dir, "a.yaml"))
	must(t, err)
	defer file.Close()
	scan(time.Second, "a.yaml=1")
	file.WriteString("cgroup: /a\nrules:\n- matches: x\n  ttl: 1\n  budget:\n    global: 1\n    local: 2")
	scan(2*time.Second, "a.yaml=1")
	file.WriteString("00\n")
	scan(3*time.Second, "a.yaml=1")
	// A writer that never closes the file does not hold it back for ever.
	scan(time.Second+writerGrace, "a.yaml=200")
}

// watch returns a function that waits for the next change to be applied.
func watch(t *testing.T, dir string) func(want string) {
	ctx, cancel := context.WithCancel(t.Context())
	states, done := make(chan string, 100), make(chan struct{})
	watcher, err := NewDir(dir, nil).NewWatcher()
	must(t, err)
	go func() {
		defer close(done)
		defer watcher.Close()
		watcher.Watch(ctx, func(set *Set) { states <- state(set) })
	}()
	t.Cleanup(func() {
		cancel()
		<-done
	})
	return func(want string) {
		t.Helper()
		select {
		case got := <-states:
			if got != want {
				t.Fatalf("applied %q, want %q", got, want)
			}
		case <-time.After(time.Minute):
			t.Fatalf("%q was never applied", want)
		}
	}
}

func TestWatchFollowsAConfigMap(t *testing.T) {
	dir := t.TempDir()
	swap := func(generation, text string) {
		write(t, filepath.Join(dir, generation), "a.yaml", text)
		must(t, os.Symlink(generation, filepath.Join(dir, "..data_tmp")))
		must(t, os.Rename(filepath.Join(dir, "..data_tmp"), filepath.Join(dir, "..data")))
	}
	swap("..1", withLocal("/a", 1))
	must(t, os.Symlink("..data/a.yaml", filepath.Join(dir, "a.yaml")))
	next := watch(t, dir)
	next("a.yaml=1")
	swap("..2", "rules: [")
	next("a.yaml=1 !a.yaml")
	swap("..3", withLocal("/a", 3))
	next("a.yaml=3")
}

func TestWatchFollowsAReplacedDirectory(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "policies")
	write(t, dir, "a.yaml", withLocal("/a", 1))
	next := watch(t, dir)
	next("a.yaml=1")

	must(t, os.Rename(dir, dir+".old"))
	next("a.yaml=1 !policies")
	write(t, dir+".new", "a.yaml", withLocal("/a", 2))
	must(t, os.Rename(dir+".new", dir))
	next("a.yaml=2")

	write(t, dir, "b.tmp", withLocal("/b", 3))
	must(t, os.Rename(filepath.Join(dir, "b.tmp"), filepath.Join(dir, "b.yaml")))
	next("a.yaml=2 b.yaml=3")
}

func TestNoScanAppliesHalfOfASave(t *testing.T) {
	dir := t.TempDir()
	head := "cgroup: /a\nrules:\n- matches: x\n  ttl: 1\n  budget:\n    global: 1\n    local: 2"
	write(t, dir, "a.yaml", head+"00\n")
	d, now := NewDir(dir, nil), time.Now()
	wantLoad(t, d, "a.yaml=200")

	saved := make(chan error)
	go func() {
		var err error
		for i := 0; i < 300 && err == nil; i++ {
			var file *os.File
			if file, err = os.Create(filepath.Join(dir, "a.yaml")); err == nil {
				file.WriteString(head)
				file.WriteString("00\n")
				err = file.Close()
			}
		}
		saved <- err
	}()
	for {
		if set, _ := d.scan(patience{}, now); state(set) != "a.yaml=200" {
			t.Errorf("applied %q", state(set))
		}
		select {
		case err := <-saved:
			must(t, err)
			return
		default:
		}
	}
}
