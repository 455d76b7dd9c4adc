package upgrade

import (
	"io"
	"net"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"egress-guard/userspace/admin"
)

// These are the bytes of version 1. Released agents send and expect them, so
// they must never change.
const (
	v1Socket    = "takeover.sock"
	v1Offer     = `{"version":1,"mark":4096,"namespace":7,"metricsAddr":":9464"}` + "\n"
	v1Counts    = `{"name":"counts","tookMetrics":false}` + "\n"
	v1Traces    = `"dHJhY2Vz"` + "\n"
	v1Attached  = `{"name":"attached","tookMetrics":true}` + "\n"
	v1Dismissed = "{}\n"

	// Later versions differ only in their number, which keeps an earlier agent from taking over.
	v2Offer = `{"version":2,"mark":4096,"namespace":7,"metricsAddr":":9464"}` + "\n"
	v3Offer = `{"version":3,"mark":4096,"namespace":7,"metricsAddr":":9464"}` + "\n"
)

func TestASuccessionSpeaksVersion3(t *testing.T) {
	old := startOldAgent(t)
	conn, err := admin.Dial(t.Context(), old.dir, v1Socket)
	check(t, err)
	defer conn.Close()

	files, err := receiveFiles(conn)
	check(t, err)
	defer files.close()
	wantFile(t, files[0], old.dir)
	metrics, err := net.FileListener(files[1])
	check(t, err)
	defer metrics.Close()
	if want := old.estate.Metrics.(net.Listener).Addr(); metrics.Addr().String() != want.String() {
		t.Errorf("the second file listens on %v, want %v", metrics.Addr(), want)
	}
	wantFile(t, files[3], os.DevNull)

	expect(t, conn, v3Offer)
	io.WriteString(conn, v1Counts)
	expect(t, conn, v1Traces)
	expect(t, files[2], "counts")
	io.WriteString(conn, v1Attached)
	expect(t, conn, v1Dismissed)
	old.await("pause", "resign with metrics")
}

func TestAPredecessorSpeaksEarlierVersions(t *testing.T) {
	takeOverFrom(t, v1Offer)
	takeOverFrom(t, v2Offer)
}

func takeOverFrom(t *testing.T, offer string) {
	dir := script(t, func(s *stage) {
		s.offer(4, offer)
		expect(t, s, v1Counts)
		io.WriteString(s, v1Traces)
		io.WriteString(s.counts, "counts")
		expect(t, s, v1Attached)
		io.WriteString(s, v1Dismissed)
	})
	next := startNewAgent(t, dir)
	if next.Offer != testOffer {
		t.Errorf("the offer came as %+v", next.Offer)
	}
	wantFile(t, next.lock, dir)
	wantFile(t, next.Metrics, os.DevNull)
	wantFile(t, next.BPFFS, "/")
	check(t, next.takeCounts(t.Context()))
	next.Dismiss(t.Context(), Terms{TookMetrics: true})
	if !next.AwaitExit(t.Context()) {
		t.Error("the successor did not see the exit")
	}
}

func wantFile(t *testing.T, file *os.File, path string) {
	t.Helper()
	got, err := file.Stat()
	check(t, err)
	want, err := os.Stat(path)
	check(t, err)
	if !os.SameFile(got, want) {
		t.Errorf("another file came in place of %s", path)
	}
}

// A stage is the old agent's end of a connection, for a test to play by hand.
type stage struct {
	*net.UnixConn
	counts *os.File
	files  []*os.File // to be passed
}

// script returns a state directory whose owner runs play for its first successor,
// and then dies.
func script(t *testing.T, play func(*stage)) (dir string) {
	t.Helper()
	dir = t.TempDir()
	lock, err := Lock(dir)
	check(t, err)
	metrics, err := os.Open(os.DevNull)
	check(t, err)
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	check(t, err)
	bpffs, err := os.Open("/")
	check(t, err)
	listener, err := admin.Listen(dir, v1Socket)
	check(t, err)
	check(t, listener.Publish())

	s := &stage{
		counts: os.NewFile(uintptr(pair[0]), "ours"),
		files:  []*os.File{lock, metrics, os.NewFile(uintptr(pair[1]), "theirs"), bpffs},
	}
	dead := make(chan struct{})
	go func() {
		defer close(dead)
		conn, err := listener.AcceptUnix()
		listener.Close()
		if err == nil {
			defer conn.Close()
			s.UnixConn = conn
			play(s)
		}
		for _, file := range append(s.files, s.counts) {
			file.Close()
		}
	}()
	t.Cleanup(func() {
		listener.Close()
		<-dead
	})
	return dir
}

// offer passes the first n files, and then text.
func (s *stage) offer(n int, text string) {
	var fds []int
	for _, file := range s.files[:n] {
		fds = append(fds, int(file.Fd()))
	}
	s.WriteMsgUnix([]byte{0}, unix.UnixRights(fds...), nil)
	io.WriteString(s, text)
}

// freeze answers nothing until the successor hangs up.
func (s *stage) freeze() { io.Copy(io.Discard, s) }
