package policy

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func withLocal(cgroup string, local int) string {
	return ruleWith("x", "1", fmt.Sprintf("{local: %d, global: 1}", local))[len("cgroup: /a\n"):] + "cgroup: " + cgroup + "\n"
}

func write(t *testing.T, dir, name, text string) {
	t.Helper()
	must(t, os.MkdirAll(dir, 0o755))
	must(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644))
}

// state shows each policy as "file=local" and each error as "!file".
func state(set *Set) string {
	var parts []string
	for _, p := range set.Policies {
		parts = append(parts, fmt.Sprintf("%s=%d", filepath.Base(p.File), p.Rules[0].Budget.Local))
	}
	for _, err := range set.Errors {
		parts = append(parts, "!"+filepath.Base(err.File))
	}
	return strings.Join(parts, " ")
}

func wantLoad(t *testing.T, d *Dir, want string) *Set {
	t.Helper()
	set, err := d.Load()
	must(t, err)
	if got := state(set); got != want {
		t.Fatalf("got %q, want %q; errors: %v", got, want, set.Errors)
	}
	return set
}

func TestLoadReadsPolicyFilesOnly(t *testing.T) {
	dir := t.TempDir()
	write(t, dir, "a.yaml", withLocal("/a", 1))
	write(t, dir, "b.YML", withLocal("/b", 2))
	for _, name := range []string{".a.yaml.swp", "a.yaml~", "#a.yaml#", "a.yaml.bak", "a.yaml.dpkg-old", "._a.yaml", "4913", "README.md"} {
		write(t, dir, name, "not a policy")
	}
	must(t, os.Symlink("user@host.1234", filepath.Join(dir, ".#a.yaml")))
	wantLoad(t, NewDir(dir, nil), "a.yaml=1 b.YML=2")

	must(t, unix.Mkfifo(filepath.Join(dir, "fifo.yaml"), 0o644))
	must(t, os.Mkdir(filepath.Join(dir, "dir.yaml"), 0o755))
	must(t, os.Symlink("nowhere", filepath.Join(dir, "link.yaml")))
	write(t, dir, "huge.json", "")
	must(t, os.Truncate(filepath.Join(dir, "huge.json"), 1<<36))
	wantLoad(t, NewDir(dir, nil), "a.yaml=1 b.YML=2 !dir.yaml !fifo.yaml !huge.json !link.yaml")

	if _, err := NewDir(filepath.Join(dir, "absent"), nil).Load(); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("a missing directory gave %v", err)
	}
}

func TestBrokenFileKeepsItsLastGoodVersion(t *testing.T) {
	dir := t.TempDir()
	d := NewDir(dir, nil)
	write(t, dir, "a.yaml", withLocal("/a", 1))
	write(t, dir, "b.yaml", withLocal("/b", 1))
	before := wantLoad(t, d, "a.yaml=1 b.yaml=1")

	write(t, dir, "a.yaml", "")
	write(t, dir, "b.yaml", withLocal("/b", 2))
	if after := wantLoad(t, d, "a.yaml=1 b.yaml=2 !a.yaml"); after.Policies[0] != before.Policies[0] {
		t.Error("the last good version is not the same Policy")
	}

	successor := NewDir(dir, nil)
	successor.Inherit(d.LastGood())
	wantLoad(t, successor, "a.yaml=1 b.yaml=2 !a.yaml")

	must(t, os.Remove(filepath.Join(dir, "a.yaml")))
	wantLoad(t, d, "b.yaml=2")
}

func TestCheckIsAskedAtEveryLoad(t *testing.T) {
	dir := t.TempDir()
	var refusal error
	d := NewDir(dir, func(*Policy) error { return refusal })
	write(t, dir, "a.yaml", "tls: {inspect: [a.example]}\n"+withLocal("/a", 1))
	wantLoad(t, d, "a.yaml=1")
	refusal = errors.New("the CA cannot sign")
	if got := wantLoad(t, d, "a.yaml=1 !a.yaml").Errors[0].Error(); !strings.HasSuffix(got, "a.yaml:1: the CA cannot sign") {
		t.Error(got)
	}
}

func TestTwoFilesNamingOneCgroup(t *testing.T) {
	dir := t.TempDir()
	d := NewDir(dir, nil)
	write(t, dir, "b.yaml", withLocal("/b", 1))
	wantLoad(t, d, "b.yaml=1")

	// The newcomer is at fault, though it is first by name and both have changed.
	write(t, dir, "a.yaml", withLocal("b/", 2))
	write(t, dir, "b.yaml", withLocal("/b", 3))
	err := wantLoad(t, d, "b.yaml=3 !a.yaml").Errors[0]
	if err.Line != 5 || !strings.Contains(err.Message, `b.yaml also selects the cgroup "/b"`) {
		t.Error(err)
	}
	wantLoad(t, NewDir(dir, nil), "a.yaml=2 !b.yaml")

	write(t, dir, "a.yaml", withLocal("/b", 2)+"priority: 1")
	wantLoad(t, d, "a.yaml=2 b.yaml=3")

	// Two files may trade places in one step.
	write(t, dir, "a.yaml", withLocal("/b", 4))
	write(t, dir, "b.yaml", withLocal("/b", 5)+"priority: 1")
	wantLoad(t, d, "a.yaml=4 b.yaml=5")

	// A file that falls back keeps what it had from one that hoped to take it.
	write(t, dir, "0.yaml", withLocal("/b", 6))
	write(t, dir, "a.yaml", withLocal("/b", 7)+"priority: 1")
	wantLoad(t, d, "a.yaml=4 b.yaml=5 !0.yaml !a.yaml")
}
