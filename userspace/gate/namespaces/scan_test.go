package namespaces

import (
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"testing"

	"egress-guard/loader"
	"egress-guard/policy"
	"egress-guard/userspace/decide"
	"egress-guard/userspace/functions"
	"egress-guard/userspace/limiter"
	"egress-guard/userspace/linux/netns"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// locateThisProcess scans for a function whose only process is the test.
func locateThisProcess(t *testing.T, member functions.Member) (found []Function, inode uint64) {
	t.Helper()
	member.Dir = t.TempDir()
	check(t, os.WriteFile(filepath.Join(member.Dir, "cgroup.procs"), []byte(strconv.Itoa(os.Getpid())+"\n"), 0o600))
	own, err := netns.Own()
	check(t, err)
	return locate([]functions.Function{{Name: "a", Members: []functions.Member{member}}}, 0), own.Inode()
}

// nobody stands for the parts that a roster keeps informed.
type nobody struct{}

func (nobody) SetCgroup(uint64, loader.Cgroup) error { return nil }
func (nobody) DeleteCgroup(uint64) error             { return nil }
func (nobody) Watch(string, string, *policy.Policy)  {}
func (nobody) Forget(string)                         {}

func TestScanSeesANewProcessAndPreparesNothing(t *testing.T) {
	root := t.TempDir()
	procs := filepath.Join(root, "a", "cgroup.procs")
	check(t, os.Mkdir(filepath.Dir(procs), 0o700))
	check(t, os.WriteFile(procs, nil, 0o600))
	p, err := policy.Parse("a.yaml", []byte("cgroup: /a\nrules: [{matches: '.*', ttl: 60, budget: {local: 1, global: 1}}]"))
	check(t, err)
	roster, err := functions.New(functions.Options{
		Root: root, Kernel: nobody{}, Arrivals: nobody{}, Logger: slog.New(slog.DiscardHandler),
		Guard: decide.New(decide.Options{Limiter: limiter.NewTable(1)}),
	}, policy.NewSet(p))
	check(t, err)
	defer roster.Close()
	s := &Set{Options: Options{Datapath: &loader.Datapath{}}, all: map[uint64]*Namespace{}}

	if found := s.Scan(roster.Functions()); len(Processes(found)) != 0 {
		t.Errorf("before the process starts: got %+v, want no namespace", found)
	}
	check(t, os.WriteFile(procs, []byte(strconv.Itoa(os.Getpid())+"\n"), 0o600))
	if found := s.Scan(roster.Functions()); len(Processes(found)) != 1 || len(found[0].Problems) > 0 {
		t.Errorf("got %+v, want one namespace and no problem", found)
	}
	if held := s.list(); len(held) > 0 {
		t.Errorf("the agent now holds %d namespaces", len(held))
	}
}

func TestAFailedNamespaceIsItsFunctionsProblem(t *testing.T) {
	found, inode := locateThisProcess(t, functions.Member{ID: 1})
	failed := &Namespace{inode: inode, failure: &failure{err: errors.New("no nftables")}}
	(&Set{all: map[uint64]*Namespace{1: failed}}).describe(found)

	want := []string{"network namespace " + strconv.FormatUint(inode, 10) + ": no nftables"}
	if got := found[0].Problems; !slices.Equal(got, want) {
		t.Errorf("got problems %q, want %q", got, want)
	}
}
