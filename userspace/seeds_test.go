package userspace_test

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// Without a fixed seed, go test could pass and then fail on the same code.
func TestEachPackageWithPropertyTestsFixesTheSeed(t *testing.T) {
	t.Chdir("..")
	importsRapid := regexp.MustCompile(`(?m)^(import|\t).*"pgregory\.net/rapid"$`)
	setsSeed := regexp.MustCompile(`flag\.Set\("rapid\.seed", "1"\)`)
	hasProperties, hasSeed := map[string]bool{}, map[string]bool{}
	err := filepath.WalkDir(".", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(path, "_test.go") {
			return err
		}
		text, err := os.ReadFile(path)
		if importsRapid.Match(text) {
			hasProperties[filepath.Dir(path)] = true
		}
		if setsSeed.Match(text) {
			hasSeed[filepath.Dir(path)] = true
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	if len(hasProperties) == 0 {
		t.Error("no property test was found")
	}
	for pkg := range hasProperties {
		if !hasSeed[pkg] {
			t.Errorf("%s has property tests but no fixed seed; copy policy/seed_test.go there", pkg)
		}
	}
}
