package upgrade

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"egress-guard/userspace/admin"
)

var (
	errInjected = errors.New("injected fault")
	testOffer   = Offer{Mark: 4096, Namespace: 7, MetricsAddr: ":9464"}
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// oldAgent owns a state directory, and notes what its Succession asks of it.
type oldAgent struct {
	*Succession
	t     *testing.T
	dir   string
	calls chan string
	// handingOver counts the calls of HandOverCounts that have yet to return.
	handingOver atomic.Int32
}

func startOldAgent(t *testing.T, faults ...func(*Estate)) *oldAgent {
	t.Helper()
	a := &oldAgent{t: t, dir: filepath.Join(t.TempDir(), "state"), calls: make(chan string, 16)}
	lock, previous, err := Claim(t.Context(), a.dir)
	check(t, err)
	if previous != nil {
		t.Fatal("a new directory has a predecessor")
	}
	metrics, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	check(t, err)

	estate := Estate{
		Offer: testOffer, Lock: lock, Metrics: metrics, Patience: time.Hour,
		Describe:       func() Standing { return Standing{} },
		OpenBPFFS:      func() (*os.File, error) { return os.Open(os.DevNull) },
		SnapshotTraces: func() ([]byte, error) { return []byte("traces"), nil },
		HandOverCounts: a.handOverCounts,
	}
	for _, inject := range faults {
		inject(&estate)
	}
	a.Succession = NewSuccession(estate, a, slog.New(slog.DiscardHandler))
	listener, err := admin.Listen(a.dir, Socket)
	check(t, err)
	check(t, listener.Publish())
	a.Serve(listener.UnixListener)
	t.Cleanup(func() {
		a.End(t.Context()) // the context has ended by now
		a.Close()
		metrics.Close()
		lock.Close()
		if len(a.calls) > 0 {
			t.Errorf("the owner got an unexpected call: %s", <-a.calls)
		}
	})
	return a
}

func (a *oldAgent) handOverCounts(conn net.Conn) error {
	a.handingOver.Add(1)
	defer a.handingOver.Add(-1)
	if _, err := io.WriteString(conn, "counts"); err != nil {
		return err
	}
	_, err := io.Copy(io.Discard, conn)
	return err
}

func (a *oldAgent) Pause() { a.calls <- "pause" }

func (a *oldAgent) Resume() {
	if a.handingOver.Load() > 0 {
		a.t.Error("the owner resumes while its charges still go to the successor")
	}
	a.calls <- "resume"
}

func (a *oldAgent) Resign(terms Terms) {
	if terms.TookMetrics {
		a.calls <- "resign with metrics"
	} else {
		a.calls <- "resign"
	}
}

// await waits for the owner's next calls.
func (a *oldAgent) await(calls ...string) {
	a.t.Helper()
	for _, want := range calls {
		if got := <-a.calls; got != want {
			a.t.Fatalf("the owner was told to %s, want %s", got, want)
		}
	}
}

func (a *oldAgent) owns() (owns bool) {
	a.WhileOwner(func() { owns = true })
	return owns
}

// newAgent is a successor that has met its predecessor.
type newAgent struct {
	*Predecessor
	t    *testing.T
	lock *os.File
}

func startNewAgent(t *testing.T, dir string) *newAgent {
	t.Helper()
	lock, previous, err := Claim(t.Context(), dir)
	check(t, err)
	if previous == nil {
		t.Fatal("the directory was free")
	}
	a := &newAgent{previous, t, lock}
	t.Cleanup(a.die)
	return a
}

func (a *newAgent) die() {
	a.Close()
	a.lock.Close()
}

// takeCounts keeps the socket for the counts open until the test ends.
func (a *newAgent) takeCounts(ctx context.Context) error {
	return a.TakeCounts(ctx, func(traces []byte) error {
		if string(traces) != "traces" {
			a.t.Errorf("the traces came as %q", traces)
		}
		return nil
	}, func(conn net.Conn) error {
		a.t.Cleanup(func() { conn.Close() })
		expect(a.t, conn, "counts")
		return nil
	})
}

// expect reads exactly the bytes of want.
func expect(t *testing.T, r io.Reader, want string) {
	t.Helper()
	got := make([]byte, len(want))
	if n, err := io.ReadFull(r, got); string(got) != want {
		t.Errorf("read %q, %v; want %q", got[:n], err, want)
	}
}

func locked(t *testing.T, dir string) bool {
	t.Helper()
	lock, err := Lock(dir)
	if errors.Is(err, unix.EWOULDBLOCK) {
		return true
	}
	check(t, err)
	lock.Close()
	return false
}

func cancelled() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}
