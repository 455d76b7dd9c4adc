package disk

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"
)

// changeSome leaves "new" in dir, where there was "old".
func changeSome(t *testing.T, f *Files, dir string) {
	t.Helper()
	if err := os.WriteFile(filepath.Join(dir, "old"), nil, 0o600); err != nil {
		t.Fatal(err)
	}
	f.Write(filepath.Join(dir, "new"), []byte("first"))
	f.Write(filepath.Join(dir, "new"), []byte("second"))
	f.Remove(filepath.Join(dir, "old"))
}

func wantChanged(t *testing.T, f *Files, dir string) {
	t.Helper()
	if data, err := f.Read(filepath.Join(dir, "new")); string(data) != "second" {
		t.Errorf("the new file holds %q, %v", data, err)
	}
	if _, err := f.Read(filepath.Join(dir, "old")); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("reading the old file: %v", err)
	}
	if names, err := f.List(dir); !slices.Equal(names, []string{"new"}) {
		t.Errorf("the directory holds %q, %v", names, err)
	}
}

func TestAStuckDiskIsWaitedForOnceAndBriefly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir, thawed, began := t.TempDir(), make(chan struct{}), time.Now()
		f := &Files{apply: func(path string, data []byte) error {
			<-thawed
			return applyToDisk(path, data)
		}}
		changeSome(t, f, dir)
		if waited := time.Since(began); waited != grace {
			t.Errorf("three changes took %v, want %v", waited, grace)
		}
		wantChanged(t, f, dir)

		close(thawed)
		f.Flush()
		wantChanged(t, new(Files), dir)
	})
}

func TestChangesReachAFullDiskOnceItHasRoom(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var room atomic.Bool
		dir := t.TempDir()
		f := &Files{apply: func(path string, data []byte) error {
			if !room.Load() {
				return syscall.ENOSPC
			}
			return applyToDisk(path, data)
		}}
		changeSome(t, f, dir)
		f.Flush()
		wantChanged(t, f, dir)
		if !errors.Is(f.Err(), syscall.ENOSPC) {
			t.Errorf("Err: %v", f.Err())
		}

		room.Store(true)
		time.Sleep(retryInterval)
		synctest.Wait()
		wantChanged(t, new(Files), dir)
		if f.Err() != nil {
			t.Errorf("Err: %v", f.Err())
		}
	})
}
