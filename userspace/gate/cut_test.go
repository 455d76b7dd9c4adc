package gate

import (
	"errors"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"
	"testing"
	"time"

	"egress-guard/userspace/functions"
	"egress-guard/userspace/linux/sockets"
)

func TestAConnectionIsCutOnAKernelThatDestroysNoSockets(t *testing.T) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(err)
	defer listener.Close()
	client, err := net.Dial("tcp", listener.Addr().String())
	check(err)
	defer client.Close()
	all, err := sockets.TCP(sockets.Established)
	check(err)
	own := slices.DeleteFunc(all, func(s sockets.Socket) bool {
		return s.Local.String() != client.LocalAddr().String() || s.Remote.String() != listener.Addr().String()
	})

	cgroup := t.TempDir()
	check(os.WriteFile(filepath.Join(cgroup, "cgroup.procs"), []byte(strconv.Itoa(os.Getpid())+"\n"), 0o600))
	open := openConnections{members: map[uint64]functions.Member{1: {Dir: cgroup}}}
	if cut, err := open.reset(own, slices.Clone); cut != 1 || err != nil {
		t.Fatalf("cut %d connections: %v", cut, err)
	}
	check(client.SetDeadline(time.Now().Add(time.Minute)))
	if _, err := client.Read(make([]byte, 1)); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("want a reset, got %v", err)
	}
}
