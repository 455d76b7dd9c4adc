package agent

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"egress-guard/userspace/admin"
	"egress-guard/userspace/linux/netns"
)

// succession is the old agent's side of a takeover.
type succession struct {
	agent     *agent
	succeeded chan struct{}

	// abort ends a takeover that has not succeeded, and the wait for one.
	aborted context.Context
	abort   context.CancelFunc

	// mu is held throughout a takeover.
	mu        sync.Mutex
	ended     bool
	successor *net.UnixConn // open until this agent has drained
}

func newSuccession(a *agent) *succession {
	s := &succession{agent: a, succeeded: make(chan struct{})}
	s.aborted, s.abort = context.WithCancel(context.Background())
	return s
}

func (s *succession) listen() error {
	listener, err := admin.Listen(s.agent.StateDir, takeoverSocket)
	if err != nil {
		return err
	}
	context.AfterFunc(s.aborted, func() { _ = listener.Close() })
	go func() {
		defer listener.Close()
		for s.aborted.Err() == nil {
			conn, err := listener.AcceptUnix()
			if err != nil {
				time.Sleep(100 * time.Millisecond) // out of descriptors
			} else if s.offer(conn) {
				return
			}
		}
	}()
	return nil
}

// whileAlone runs fn unless this agent has been succeeded or is about to exit.
// It waits for the outcome of a takeover in progress.
func (s *succession) whileAlone(fn func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.successor == nil && !s.ended {
		fn()
	}
}

// end reports whether there is a successor. One that is under way has until ctx ends.
func (s *succession) end(ctx context.Context) bool {
	defer s.abort()
	defer context.AfterFunc(ctx, s.abort)()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ended = true
	return s.successor != nil
}

// close tells the successor that nothing of this agent's is in use any more.
func (s *succession) close() {
	if s.successor != nil {
		_ = s.successor.Close()
	}
}

// offer reports whether the agent at conn has taken over.
func (s *succession) offer(conn *net.UnixConn) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ended {
		_ = conn.Close()
		return false
	}
	a := s.agent
	a.steerer.Own(false)
	keep := context.AfterFunc(s.aborted, func() { _ = conn.Close() })
	tookMetrics, err := s.handOver(conn)
	keep()
	if err != nil {
		_ = conn.Close()
		a.Logger.Warn("a successor did not take over; going on", "error", err)
		if err := a.datapath.Attach(a.CgroupRoot); err != nil { // it may have come that far
			a.fail(err)
		}
		a.steerer.Own(true)
		a.clearLeftovers()
		return false
	}

	s.successor = conn
	_ = a.lock.Close()
	a.stopping.Store(true)
	a.commands.Close()
	if tookMetrics {
		a.metrics.close()
	}
	_ = json.NewEncoder(conn).Encode(struct{}{}) // if it has just died, the next agent adopts its place
	close(s.succeeded)
	return true
}

func (s *succession) handOver(conn *net.UnixConn) (tookMetrics bool, err error) {
	a := s.agent
	own, err := netns.Own()
	if err != nil {
		return false, err
	}
	counts, err := s.sendFiles(conn)
	if err != nil {
		return false, err
	}
	defer func() {
		if err != nil {
			_ = counts.Close()
		}
	}()
	in, out := json.NewDecoder(conn), json.NewEncoder(conn)
	var last step
	await := func(want string) error {
		if err := in.Decode(&last); err != nil || last.Name != want {
			return fmt.Errorf("it left before the step %q; its log says why", want)
		}
		return nil
	}

	if err := out.Encode(offer{takeoverVersion, a.Mark, own.Inode(), a.MetricsAddr}); err != nil {
		return false, err
	}
	if err := await(stepCounts); err != nil {
		return false, err
	}
	traces, err := a.inbound.Snapshot()
	if err != nil {
		return false, err
	}
	if err := out.Encode(traces); err != nil {
		return false, err
	}
	go func() {
		if err := a.table.HandOver(counts); err != nil {
			a.Logger.Warn("cannot hand the counts over", "error", err)
		}
	}()
	err = await(stepAttached)
	return last.TookMetrics, err
}

// sendFiles returns this agent's end of the socket for the counts.
func (s *succession) sendFiles(conn *net.UnixConn) (net.Conn, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	ours := os.NewFile(uintptr(pair[0]), "counts")
	defer ours.Close()
	defer unix.Close(pair[1])

	metrics, err := s.agent.metrics.listener.SyscallConn()
	if err != nil {
		return nil, err
	}
	var optional []int
	if bpffs, err := s.agent.state.SharePins(); err == nil { // a successor that needs it says so
		defer bpffs.Close()
		optional = append(optional, int(bpffs.Fd()))
	}
	failed := metrics.Control(func(fd uintptr) {
		fds := append([]int{int(s.agent.lock.Fd()), int(fd), pair[1]}, optional...)
		_, _, err = conn.WriteMsgUnix([]byte{0}, unix.UnixRights(fds...), nil)
	})
	if err := errors.Join(failed, err); err != nil {
		return nil, err
	}
	return net.FileConn(ours)
}
