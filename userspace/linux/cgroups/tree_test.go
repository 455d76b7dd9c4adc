package cgroups

import (
	"os"
	"path/filepath"
	"slices"
	"testing"
)

func paths(cgroups []*Cgroup) (list []string) {
	for _, c := range cgroups {
		list = append(list, c.Path)
	}
	return list
}

func TestATreeReportsWhatHasComeAndGone(t *testing.T) {
	root := t.TempDir()
	mkdir := func(cgroup string) { check(t, os.MkdirAll(filepath.Join(root, cgroup), 0o755)) }
	remove := func(cgroup string) { check(t, os.RemoveAll(filepath.Join(root, cgroup))) }
	tree, err := NewTree(root)
	check(t, err)
	defer tree.Close()
	// follow updates the tree until it has this many cgroups.
	follow := func(count int) {
		for len(slices.Collect(tree.Subtree("/"))) != count {
			<-tree.Changed()
			check(t, tree.Update())
		}
	}
	expect := func(wantAdded, wantRemoved []string) {
		t.Helper()
		added, removed := tree.TakeChanges()
		if !slices.Equal(slices.Sorted(slices.Values(paths(added))), wantAdded) || !slices.Equal(paths(removed), wantRemoved) {
			t.Errorf("added %q and removed %q, want %q and %q", paths(added), paths(removed), wantAdded, wantRemoved)
		}
	}

	mkdir("a/b")
	check(t, tree.Rescan())
	expect([]string{"/", "/a", "/a/b"}, nil)

	mkdir("a/b/c")
	mkdir("brief")
	follow(5)
	remove("brief")
	follow(4)
	expect([]string{"/a/b/c"}, nil)

	remove("a/b")
	follow(2)
	expect(nil, []string{"/a/b/c", "/a/b"})
	if left := slices.Collect(tree.Subtree("/a/b")); left != nil {
		t.Errorf("%q are left", paths(left))
	}
}
