package stream

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
	"weak"

	"golang.org/x/sys/unix"
)

// patience only ends a test that has already failed.
const patience = time.Minute

// A relay copies between a client and a server. It passes the client's bytes on one line at
// a time, and stops at a line that says "wait" until it may go on.
type relay struct {
	Pair
	t              *testing.T
	caller, server *net.TCPConn
	goOn, ended    chan struct{}
	letGoOn        func()
	calls, corked  atomic.Int32 // of the client's consumer; and those in a round
	err            error        // of the client's pump
}

// startRelay returns a relay whose loans do not run out, which would hide a missed event.
func startRelay(t *testing.T) *relay { return startRelayWith(t, time.Hour) }

func startRelayWith(t *testing.T, maxLoan time.Duration) *relay {
	r := &relay{t: t, goOn: make(chan struct{}), ended: make(chan struct{})}
	r.letGoOn = sync.OnceFunc(func() { close(r.goOn) })
	var accepted, dialled *net.TCPConn
	accepted, r.caller = connect(t)
	dialled, r.server = connect(t)
	must(t, errors.Join(r.caller.SetDeadline(time.Now().Add(patience)), r.server.SetDeadline(time.Now().Add(patience))))
	r.Init(accepted, dialled, unlimited{})
	r.maxLoan = maxLoan
	go func() {
		defer close(r.ended)
		defer r.Close(false)
		d := Duplex{Client: &r.Client, Upstream: &r.Upstream}
		d.Run(
			func() error { r.err = r.Client.Pump(r.consume, &r.Upstream, copier{}); return r.err },
			func() error { return r.Upstream.Pump(copier{&r.Client}.consume, &r.Client, copier{}) },
		)
	}()
	t.Cleanup(func() {
		r.letGoOn()
		go r.Abort()
		r.wantEnded()
	})
	return r
}

func (r *relay) consume(data []byte) (int, error) {
	r.calls.Add(1)
	if r.upstream.cork.on.Load() {
		r.corked.Add(1)
	}
	if end := bytes.IndexByte(data, '\n'); end >= 0 {
		data = data[:end+1]
	}
	if string(data) == "wait\n" {
		<-r.goOn
	}
	return copier{&r.Upstream}.consume(data)
}

func (r *relay) send(text string) {
	r.t.Helper()
	_, err := io.WriteString(r.caller, text)
	must(r.t, err)
}

func (r *relay) want(text string) {
	r.t.Helper()
	got := make([]byte, len(text))
	if n, err := io.ReadFull(r.server, got); string(got[:n]) != text {
		r.t.Fatalf("the server got %.50q and %v, want %.50q", got[:n], err, text)
	}
}

func (r *relay) wantEnd(want error) {
	r.t.Helper()
	if n, err := r.server.Read(make([]byte, 1)); !errors.Is(err, want) {
		r.t.Fatalf("the server got %d bytes and %v, want %v", n, err, want)
	}
}

func (r *relay) wantEnded() {
	r.t.Helper()
	select {
	case <-r.ended:
	case <-time.After(patience):
		r.t.Fatal("the relay has not ended")
	}
}

func (r *relay) isLent() bool {
	w := thePoller()
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, l := range w.loans {
		if l.src == &r.Client {
			return true
		}
	}
	return false
}

func (r *relay) lend() {
	r.t.Helper()
	until(r.t, "the pump is lent", func() bool {
		if !r.isLent() {
			r.send(".")
			r.want(".")
			time.Sleep(time.Millisecond)
		}
		return r.isLent()
	})
}

func until(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(100 * time.Microsecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// inOneRound has the poller learn at once of all that act does, and of a line on another
// relay after that. That line must get through whatever becomes of r.
func (r *relay) inOneRound(act func()) {
	r.t.Helper()
	other := startRelay(r.t)
	other.lend()
	r.lend()
	func() {
		thePoller().mu.Lock()
		defer thePoller().mu.Unlock()
		act()
		other.send("other\n")
	}()
	other.want("other\n")
}

func reset(t *testing.T, conn *net.TCPConn) {
	must(t, errors.Join(conn.SetLinger(0), conn.Close()))
}

func TestATurnThatWaitsHoldsUpNoOtherTurnAndNoEarlierWrite(t *testing.T) {
	r := startRelay(t)
	r.inOneRound(func() { r.send("first\nwait\n") })
	r.want("first\n")
	r.send("meanwhile\n")
	r.letGoOn()
	r.want("wait\nmeanwhile\n")
}

func TestATurnThatWaitsKeepsNoOtherConnectionInMemory(t *testing.T) {
	waiting := startRelay(t)
	var other weak.Pointer[relay]
	t.Run("the other", func(t *testing.T) {
		r := startRelay(t)
		other = weak.Make(r)
		waiting.lend()
		r.inOneRound(func() { waiting.send("wait\n"); r.send("line\n") })
		r.want("line\n")
	})
	until(t, "the other is collected", func() bool {
		runtime.GC()
		return other.Value() == nil
	})
}

func TestALongWriteInARoundFollowsTheShortOnes(t *testing.T) {
	for _, text := range []string{
		"short\n" + strings.Repeat("x", maxOwed),
		strings.Repeat("x", bufferSize-len("\nshort")) + "\nshort" + "spliced",
	} {
		r := startRelay(t)
		r.inOneRound(func() { r.send(text) })
		r.want(text)
	}
}

func TestAnEndThatComesWithTheLastBytesIsNotMissed(t *testing.T) {
	r := startRelay(t)
	r.inOneRound(func() { r.send("last\n"); must(t, r.caller.CloseWrite()) })
	r.want("last\n")
	r.wantEnd(io.EOF)

	r = startRelay(t)
	r.inOneRound(func() { r.send("last\n"); reset(t, r.caller) })
	r.want("last\n")
	r.wantEnd(syscall.ECONNRESET)
}

func TestBytesBehindUrgentDataAreNotMissed(t *testing.T) {
	r := startRelay(t)
	raw, err := r.caller.SyscallConn()
	must(t, err)
	r.inOneRound(func() {
		must(t, raw.Control(func(fd uintptr) { must(t, unix.Send(int(fd), []byte("before\n!"), unix.MSG_OOB)) }))
		r.send("after\n")
	})
	r.want("before\nafter\n")
}

// fill writes to the relay's socket for the server until the kernel takes no more.
func (r *relay) fill() (text string) {
	must(r.t, errors.Join(r.upstream.SetWriteBuffer(4<<10), r.server.SetReadBuffer(64<<10)))
	must(r.t, r.upstream.raw.Control(func(fd uintptr) {
		for refusals := 0; refusals < 5; { // an acknowledgement may yet make room
			if n, err := unix.Write(int(fd), make([]byte, 1<<10)); err == nil {
				text, refusals = text+string(make([]byte, n)), 0
			} else {
				refusals++
				time.Sleep(20 * time.Millisecond)
			}
		}
	}))
	return text
}

func TestWhatARoundCannotSendIsSentWhenTheServerReads(t *testing.T) {
	r := startRelay(t)
	var filling string
	r.inOneRound(func() { filling = r.fill(); r.send("late\n") })
	r.want(filling + "late\n")
}

func TestAWriteThatFailsAfterItsTurnEndsThePump(t *testing.T) {
	r := startRelay(t)
	r.inOneRound(func() {
		must(t, r.upstream.CloseWrite()) // only a write can notice this
		r.send("lost\n")
	})
	must(t, r.server.Close())
	r.wantEnded()
	if !errors.Is(r.err, syscall.EPIPE) {
		t.Errorf("the pump ended with %v", r.err)
	}
}

func TestAFlushWaitsForTheEndOfTheRound(t *testing.T) {
	r := startRelay(t)
	r.upstream.cork.on.Store(true)
	_, err := io.WriteString(&r.Upstream, "kept")
	must(t, err)
	time.AfterFunc(10*time.Millisecond, func() { r.upstream.uncork() })
	r.upstream.flush(time.Time{})
	r.Abort()
	r.want("kept")
}

func TestAFlushDoesNotWaitForWhatWasLost(t *testing.T) {
	r := startRelay(t)
	must(t, r.upstream.CloseWrite()) // the socket stays open, but a write fails
	r.upstream.cork.on.Store(true)
	_, err := io.WriteString(&r.Upstream, "lost")
	must(t, err)
	if r.upstream.uncork() || r.upstream.cork.owed != nil {
		t.Error("the bytes count as sent, or are still kept")
	}
	deadline := time.Now().Add(patience)
	if r.upstream.flush(deadline); time.Now().After(deadline) {
		t.Error("the flush lasted until its deadline")
	}
	if err := r.upstream.settle(); !errors.Is(err, syscall.EPIPE) {
		t.Errorf("the loss is reported as %v", err)
	}
}

func TestAWakeReachesALentPump(t *testing.T) {
	r := startRelay(t)
	r.lend()
	calls := r.calls.Load()
	r.Client.Wake()
	until(t, "the consumer is called", func() bool { return r.calls.Load() > calls })
}

func TestClosingTheSocketFromElsewhereEndsALentPump(t *testing.T) {
	r := startRelayWith(t, maxLoan)
	r.lend()
	go r.client.TCPConn.Close()
	r.wantEnded()
}

func TestALonePumpTakesItsOwnTurns(t *testing.T) {
	r := startRelay(t)
	for range 10 * readsBeforeLending {
		r.send(".")
		r.want(".")
	}
	if n := r.corked.Load(); n > 0 {
		t.Errorf("its consumer was called in a round %d times", n)
	}
}

func TestACrowdOfRelaysKeepsEveryByte(t *testing.T) {
	const relays, messages = 2*pumpsPerRound + 1, 6 * readsBeforeLending
	var clients sync.WaitGroup
	var crowd []*relay
	for i := range uint64(relays) {
		r := startRelay(t)
		crowd = append(crowd, r)
		go func() { // the server echoes
			_, _ = io.Copy(struct{ io.Writer }{r.server}, struct{ io.Reader }{r.server})
			_ = r.server.CloseWrite()
		}()
		clients.Go(func() {
			source := rand.NewChaCha8([32]byte{byte(i)})
			random := rand.New(source)
			var due []byte
			for n := range messages {
				message := make([]byte, 1+random.IntN(1<<random.IntN(14)))
				_, _ = source.Read(message)
				deadline := time.Now().Add(patience)
				_, _ = r.caller.SetDeadline(deadline), r.server.SetDeadline(deadline)
				_, err := r.caller.Write(message)
				due = append(due, message...)
				if n == messages-1 {
					err = errors.Join(err, r.caller.CloseWrite())
				} else if random.IntN(4) == 0 {
					continue // the next is sent before this one is back
				}
				if random.IntN(100) == 0 {
					r.Client.Wake()
				}
				got := make([]byte, len(due))
				if _, readErr := io.ReadFull(r.caller, got); errors.Join(err, readErr) != nil || !bytes.Equal(got, due) {
					t.Errorf("relay %d did not echo message %d: %v, %v", i, n, err, readErr)
					return
				}
				due = nil
			}
		})
	}
	clients.Wait()
	inRounds := 0
	for _, r := range crowd {
		r.wantEnded()
		inRounds += int(r.corked.Load())
	}
	if inRounds == 0 {
		t.Error("no turn was taken in a round")
	}
}
