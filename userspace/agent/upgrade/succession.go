package upgrade

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// acceptPause is the wait after a failed accept, for descriptors to come free.
const acceptPause = 100 * time.Millisecond

// An Estate is what the running agent passes on.
type Estate struct {
	Offer
	Lock    *os.File     // from Claim; it is closed once a successor has taken over
	Metrics syscall.Conn // the listener on the metrics address

	// Patience is how long a successor may take from the counts to its last step.
	Patience time.Duration

	// Describe returns how the agent stands now.
	Describe func() Standing
	// OpenBPFFS opens the place where the links are pinned.
	OpenBPFFS func() (*os.File, error)
	// SnapshotTraces returns the traces that the functions have received.
	SnapshotTraces func() ([]byte, error)
	// HandOverCounts sends the counts, and then each charge. It returns when the
	// connection ends.
	HandOverCounts func(net.Conn) error
}

// An Owner is the running agent, as a takeover moves it. Each Pause is followed
// by either Resume or Resign, and no two calls overlap.
type Owner interface {
	// Pause stops changing what both agents share, for a successor has come.
	Pause()
	// Resume takes all back from a successor that failed, however far it came.
	Resume()
	// Resign stops serving what the successor serves from now on.
	Resign(Terms)
}

// A Succession is the running agent's side of a takeover. It deals with one
// successor at a time, until one succeeds. The agent calls Serve when it is
// ready, End when it has drained, and Close when it has closed its parts.
type Succession struct {
	estate Estate
	owner  Owner
	logger *slog.Logger

	succeeded chan struct{}
	accepting sync.WaitGroup

	// abort ends a takeover that has not succeeded, and the wait for one.
	aborted context.Context
	abort   context.CancelFunc

	// mu is held throughout a takeover.
	mu        sync.Mutex
	ended     bool
	successor *successor // nil until one has succeeded
}

// NewSuccession returns a Succession that does not listen yet.
func NewSuccession(estate Estate, owner Owner, logger *slog.Logger) *Succession {
	s := &Succession{estate: estate, owner: owner, logger: logger, succeeded: make(chan struct{})}
	s.aborted, s.abort = context.WithCancel(context.Background())
	return s
}

// Serve starts to take successors, from the listener on [Socket], which it closes.
func (s *Succession) Serve(listener *net.UnixListener) {
	s.accepting.Go(func() { s.accept(listener) })
}

// Succeeded is closed once a successor has taken over, and the owner has resigned.
func (s *Succession) Succeeded() <-chan struct{} { return s.succeeded }

// WhileOwner runs fn unless this agent has been succeeded or is about to exit.
// It waits for the outcome of a takeover in progress, and none begins during fn.
func (s *Succession) WhileOwner(fn func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.successor == nil && !s.ended {
		fn()
	}
}

// End takes no more successors, and reports whether one has taken over. One that
// is under way has until ctx ends. The Owner is not called after End returns.
func (s *Succession) End(ctx context.Context) (succeeded bool) {
	defer context.AfterFunc(ctx, s.abort)()
	s.mu.Lock()
	s.ended = true
	succeeded = s.successor != nil
	s.mu.Unlock()

	s.abort()
	s.accepting.Wait()
	return succeeded
}

// Close tells the successor, if there is one, that this agent uses nothing any
// more. It must follow End.
func (s *Succession) Close() {
	if s.successor != nil {
		s.successor.close()
	}
}

func (s *Succession) accept(listener *net.UnixListener) {
	defer listener.Close()
	defer closeWhenDone(s.aborted, listener)()
	for {
		conn, err := listener.AcceptUnix()
		if err != nil {
			select {
			case <-s.aborted.Done():
				return
			case <-time.After(acceptPause):
				continue
			}
		}
		if s.admit(&successor{conn: conn, in: json.NewDecoder(conn), out: json.NewEncoder(conn)}) {
			return
		}
	}
}

// admit reports whether next has taken over.
func (s *Succession) admit(next *successor) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ended {
		next.close()
		return false
	}

	s.owner.Pause()
	terms, err := s.handOver(next)
	if err != nil {
		next.close()
		s.logger.Warn("a successor did not take over; going on", "error", err)
		s.owner.Resume()
		return false
	}

	s.successor = next
	_ = s.estate.Lock.Close()
	s.owner.Resign(terms)
	_ = next.out.Encode(struct{}{}) // if it has just died, the next agent adopts its place
	close(s.succeeded)
	return true
}

// handOver returns once next has attached its programs.
func (s *Succession) handOver(next *successor) (_ Terms, err error) {
	defer closeWhenDone(s.aborted, next.conn)()
	if next.counts, err = s.sendFiles(next.conn); err != nil {
		return Terms{}, err
	}
	if err := next.out.Encode(versionedOffer{version, s.estate.Offer, s.estate.Describe()}); err != nil {
		return Terms{}, err
	}
	if _, err := next.await(stepCounts); err != nil {
		return Terms{}, err
	}
	traces, err := s.estate.SnapshotTraces()
	if err != nil {
		return Terms{}, err
	}
	if err := next.out.Encode(traces); err != nil {
		return Terms{}, err
	}
	next.counting.Go(func() {
		if err := s.estate.HandOverCounts(next.counts); err != nil {
			s.logger.Warn("cannot hand the counts over", "error", err)
		}
	})
	spare := next.killAfter(s.estate.Patience)
	attached, err := next.await(stepAttached)
	if !spare() {
		return Terms{}, fmt.Errorf("it hung for %v before the step %q, and has been killed", s.estate.Patience, stepAttached)
	}
	return attached.Terms, err
}

// sendFiles returns this agent's end of the socket for the counts.
func (s *Succession) sendFiles(conn *net.UnixConn) (net.Conn, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	ours, theirs := os.NewFile(uintptr(pair[0]), "counts"), pair[1]
	defer ours.Close()
	defer unix.Close(theirs)

	fds := []int{fileLock: int(s.estate.Lock.Fd()), fileCounts: theirs}
	if bpffs, err := s.estate.OpenBPFFS(); err == nil { // a successor that needs it says so
		defer bpffs.Close()
		fds = append(fds, int(bpffs.Fd()))
	}
	metrics, err := s.estate.Metrics.SyscallConn()
	if err != nil {
		return nil, err
	}
	var sendErr error
	err = metrics.Control(func(fd uintptr) {
		fds[fileMetrics] = int(fd)
		_, _, sendErr = conn.WriteMsgUnix([]byte{0}, unix.UnixRights(fds...), nil)
	})
	if err := errors.Join(err, sendErr); err != nil {
		return nil, err
	}
	return net.FileConn(ours)
}

// A successor is an agent that has come to take over.
type successor struct {
	conn *net.UnixConn
	in   *json.Decoder
	out  *json.Encoder

	counts   net.Conn // nil until the files are sent
	counting sync.WaitGroup
}

func (n *successor) await(name string) (step, error) {
	var got step
	if err := n.in.Decode(&got); err != nil || got.Name != name {
		return step{}, fmt.Errorf("it left before the step %q; its log says why", name)
	}
	return got, nil
}

// killAfter kills the successor after patience, unless spare is called first. spare reports
// false if the successor has been killed. Hanging up would not be enough: a successor that
// hangs may have replaced the programs already, or may do so when it wakes.
func (n *successor) killAfter(patience time.Duration) (spare func() bool) {
	// The wait is cut into pauses, so that a time in which this agent itself is frozen
	// counts as only one of them.
	const pauses = 10
	spared, killed := make(chan struct{}), make(chan bool, 1)
	process := openPeer(n.conn)
	go func() {
		defer process.Close()
		for range pauses {
			select {
			case <-spared:
				killed <- false
				return
			case <-time.After(patience / pauses):
			}
		}
		killed <- kill(process) == nil
	}()
	return func() bool {
		close(spared)
		return !<-killed
	}
}

// close returns once no charge goes to the successor any more. The counts can go
// to only one agent at a time, so the next must not be admitted sooner.
func (n *successor) close() {
	if n.counts != nil {
		_ = n.counts.Close()
	}
	n.counting.Wait()
	_ = n.conn.Close()
}
