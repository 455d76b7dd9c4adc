package userspace_test

import (
	"errors"
	"go/build"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
)

const (
	module     = "egress-guard/"
	manual     = "docs/architecture.md"
	maxFolders = 11
)

// rows returns the row of each folder in the manual's table of packages. The
// table is the rule, so the two cannot drift apart.
func rows(t *testing.T) map[string]int {
	text, err := os.ReadFile(manual)
	if err != nil {
		t.Fatal(err)
	}
	_, section, _ := strings.Cut(string(text), "\n## Packages\n")
	section, _, _ = strings.Cut(section, "\n## ")

	rowOf := map[string]int{}
	for _, cells := range regexp.MustCompile("(?m)^\\| ([0-9]+) \\| `([a-z/]+)` \\|").FindAllStringSubmatch(section, -1) {
		rowOf[cells[2]], _ = strconv.Atoi(cells[1])
	}
	return rowOf
}

// folderOf returns the folder of the table that a package belongs to.
func folderOf(path string) string {
	elements := strings.Split(path, "/")
	if elements[0] == "userspace" && len(elements) > 1 {
		return "userspace/" + elements[1]
	}
	return elements[0]
}

// imports returns what each package under root imports from this module. Tests
// are left out, for they may build on any part.
func imports(t *testing.T, root string) map[string][]string {
	all := map[string][]string{}
	err := filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.IsDir() {
			return err
		}
		if entry.Name() == "testdata" {
			return fs.SkipDir
		}
		pkg, err := build.ImportDir(path, 0)
		if _, empty := errors.AsType[*build.NoGoError](err); empty {
			return nil
		}
		for _, imported := range pkg.Imports {
			if own, ok := strings.CutPrefix(imported, module); ok {
				all[path] = append(all[path], own)
			}
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	return all
}

func TestEachFolderImportsOnlyFromLowerRows(t *testing.T) {
	t.Chdir("..")
	rowOf := rows(t)
	for folder, row := range rowOf {
		for pkg, paths := range imports(t, folder) {
			for _, path := range paths {
				other := folderOf(path)
				if otherRow, listed := rowOf[other]; other != folder && (!listed || otherRow >= row) {
					t.Errorf("%s imports %s, which is not below it in %s", pkg, path, manual)
				}
			}
		}
	}
}

func TestUserspaceHasFewFoldersAndTheManualHasThemAll(t *testing.T) {
	t.Chdir("..")
	entries, err := os.ReadDir("userspace")
	if err != nil {
		t.Fatal(err)
	}
	folders := slices.DeleteFunc(entries, func(entry fs.DirEntry) bool { return !entry.IsDir() })
	if len(folders) > maxFolders {
		t.Errorf("userspace has %d folders, and may have %d", len(folders), maxFolders)
	}
	rowOf := rows(t)
	for _, folder := range folders {
		if _, listed := rowOf["userspace/"+folder.Name()]; !listed {
			t.Errorf("userspace/%s has no row in %s", folder.Name(), manual)
		}
	}
}

// Users parse what admin serves, so a change to the datapath must not change it.
func TestAdminKnowsNothingOfTheDatapath(t *testing.T) {
	t.Chdir("..")
	for pkg, paths := range imports(t, "userspace/admin") {
		for _, path := range paths {
			if folder := folderOf(path); folder == "loader" || folder == "userspace/gate" {
				t.Errorf("%s imports %s", pkg, path)
			}
		}
	}
}
