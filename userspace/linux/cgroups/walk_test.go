package cgroups

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestWalkPassesOverWhatIsSkippedOrGone(t *testing.T) {
	root := t.TempDir()
	for _, name := range []string{"a/inner", "b/skipped", "c/gone", "d"} {
		check(t, os.MkdirAll(filepath.Join(root, name), 0o755))
	}
	check(t, os.WriteFile(filepath.Join(root, "a/cgroup.procs"), nil, 0o644))

	var visited []string
	check(t, Walk(root, func(dir string, id uint64) error {
		if want, err := ID(dir); id != want || err != nil {
			t.Errorf("%s has id %d, want %d (%v)", dir, id, want, err)
		}
		visited = append(visited, strings.TrimPrefix(dir, root))
		if filepath.Base(dir) != "b" {
			return nil
		}
		check(t, os.RemoveAll(filepath.Join(root, "c")))
		return fs.SkipDir
	}))
	if want := []string{"", "/a", "/a/inner", "/b", "/d"}; !slices.Equal(visited, want) {
		t.Errorf("visited %q, want %q", visited, want)
	}
	check(t, Walk(filepath.Join(root, "c"), func(string, uint64) error { return fs.ErrInvalid }))
}
