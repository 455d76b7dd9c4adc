package rig

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"

	"egress-guard/userspace/cli/sandbox"
)

// A testBox holds every cgroup and file of this run, and ends with the process.
type testBox struct {
	*sandbox.Sandbox
	binary string // the egress-guard under test, which is also the box's janitor
}

var box = sync.OnceValues(func() (testBox, error) {
	given := os.Getenv("EGRESS_GUARD_TEST_BINARY")
	if given == "" {
		return buildIntoBox()
	}
	binary, err := filepath.Abs(given)
	if err != nil {
		return testBox{}, err
	}
	made, err := sandbox.New("test", binary)
	return testBox{made, binary}, err
})

// buildIntoBox builds the binary outside the box, which cannot be made without
// it, and then moves it in, so that it is removed with the rest.
func buildIntoBox() (testBox, error) {
	dir, err := os.MkdirTemp("", "egress-guard-build-")
	if err != nil {
		return testBox{}, err
	}
	defer os.RemoveAll(dir)

	built := filepath.Join(dir, "egress-guard")
	build := exec.Command("go", "build", "-buildvcs=false", "-o", built, "egress-guard/cmd/egress-guard")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if out, err := build.CombinedOutput(); err != nil {
		return testBox{}, fmt.Errorf("build egress-guard (or set EGRESS_GUARD_TEST_BINARY): %w\n%s", err, out)
	}
	made, err := sandbox.New("test", built)
	if err != nil {
		return testBox{}, err
	}
	binary := filepath.Join(made.Dir, "egress-guard")
	return testBox{made, binary}, os.Rename(built, binary)
}

// Binary returns the path of the egress-guard under test.
func Binary(t testing.TB) string {
	t.Helper()
	box, err := box()
	Check(t, err)
	return box.binary
}
