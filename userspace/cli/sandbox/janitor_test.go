package sandbox

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestTheJanitorRemovesOnlyASandbox(t *testing.T) {
	for _, c := range []struct {
		cgroup, dir string
		removed     bool
	}{
		{"egress-guard-test-1", "egress-guard-test-1", true},
		{"egress-guard-test-1", "egress-guard-test-2", false},
		{"system.slice", "egress-guard-test-1", false},
		{"data", "data", false},
	} {
		dir := filepath.Join(t.TempDir(), c.dir)
		if err := os.Mkdir(dir, 0o700); err != nil {
			t.Fatal(err)
		}
		gone := Cgroup(filepath.Join(t.TempDir(), c.cgroup))
		err := Janitor(strings.NewReader(""), gone, dir)
		_, statErr := os.Stat(dir)
		if removed := os.IsNotExist(statErr); removed != c.removed || (err == nil) != c.removed {
			t.Errorf("cgroup %s, directory %s: removed is %v, with error %v", c.cgroup, c.dir, removed, err)
		}
	}
}
