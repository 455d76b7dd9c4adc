package gate

import (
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
	"egress-guard/userspace/gate/namespaces"
	"egress-guard/userspace/linux/sockets"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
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

// The count needs only a scan's result, and so can take no lock of the gate or of a namespace.
func TestUnguardedConnectionsAreCountedFromAScanAlone(t *testing.T) {
	socket := connectToSelf(t)
	onlyThisPort := &policy.Policy{Only: policy.Destinations{Ports: []uint16{socket.Remote.Port()}}}
	member := functions.Member{ID: socket.Cgroup, Policy: onlyThisPort, Dir: t.TempDir()}
	check(t, os.WriteFile(filepath.Join(member.Dir, "cgroup.procs"), []byte(strconv.Itoa(os.Getpid())+"\n"), 0o600))
	set := &namespaces.Set{Options: namespaces.Options{Datapath: &loader.Datapath{}}}
	found := set.Scan([]functions.Function{{Name: "a", Members: []functions.Member{member}}})

	outbound, err := outboundSocketsOf(found)
	check(t, err)
	if counts := countUnguarded(found, outbound, nil, 0); counts["a"] != 1 {
		t.Errorf("got %v, want one connection of a", counts)
	}
	if counts := countUnguarded(found, outbound, map[uint64]bool{socket.Cookie: true}, 0); counts["a"] != 0 {
		t.Errorf("once it has a slot: got %v, want none", counts)
	}
}
