package gate

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"testing"

	"egress-guard/loader"
	"egress-guard/policy"
	"egress-guard/userspace/functions"
	"egress-guard/userspace/linux/netns"
	"egress-guard/userspace/linux/sockets"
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

func TestANewNamespaceIsNoProblemAndIsNotPrepared(t *testing.T) {
	held := &namespaces{all: map[uint64]*namespace{}}
	found, inode := locateThisProcess(t, functions.Member{ID: 1})
	held.describe(found)

	if f := found[0]; f.processes[inode] != os.Getpid() || len(f.Problems) > 0 {
		t.Errorf("got %+v, want namespace %d and no problem", f, inode)
	}
	if len(held.all) > 0 {
		t.Errorf("the agent now holds %d namespaces", len(held.all))
	}
}

func TestAFailedNamespaceIsItsFunctionsProblem(t *testing.T) {
	found, inode := locateThisProcess(t, functions.Member{ID: 1})
	failed := &namespace{inode: inode, failure: &failure{err: errors.New("no nftables")}}
	(&namespaces{all: map[uint64]*namespace{1: failed}}).describe(found)

	want := []string{"network namespace " + strconv.FormatUint(inode, 10) + ": no nftables"}
	if got := found[0].Problems; !slices.Equal(got, want) {
		t.Errorf("got problems %q, want %q", got, want)
	}
}

// connectToSelf returns the client's side of a new connection over loopback.
func connectToSelf(t *testing.T) sockets.Socket {
	t.Helper()
	listener, err := net.Listen("tcp4", "127.0.0.1:0")
	check(t, err)
	t.Cleanup(func() { listener.Close() })
	conn, err := net.Dial("tcp4", listener.Addr().String())
	check(t, err)
	t.Cleanup(func() { conn.Close() })

	all, err := sockets.TCP(sockets.Established)
	check(t, err)
	server := netip.MustParseAddrPort(listener.Addr().String())
	i := slices.IndexFunc(all, func(s sockets.Socket) bool { return s.Remote == server })
	if i < 0 {
		t.Fatalf("no socket is connected to %s", server)
	}
	return all[i]
}

func TestCountingUnguardedConnectionsTakesNoNamespaceLock(t *testing.T) {
	socket := connectToSelf(t)
	onlyThisPort := &policy.Policy{Only: policy.Destinations{Ports: []uint16{socket.Remote.Port()}}}
	found, inode := locateThisProcess(t, functions.Member{ID: socket.Cgroup, Policy: onlyThisPort})
	busy := &namespace{inode: inode}
	s := &Steerer{
		Options:    Options{Datapath: &loader.Datapath{}},
		namespaces: &namespaces{all: map[uint64]*namespace{1: busy}},
	}
	busy.mu.Lock() // a count that needs this lock never returns
	defer busy.mu.Unlock()

	counts, err := s.Unguarded(found)
	if err != nil || counts["a"] != 1 {
		t.Errorf("got %v (%v), want one connection of a", counts, err)
	}
	s.relays = map[*relay]struct{}{{socket: socket.Cookie}: {}}
	counts, err = s.Unguarded(found)
	if err != nil || counts["a"] != 0 {
		t.Errorf("once it is relayed: got %v (%v), want none", counts, err)
	}
}
