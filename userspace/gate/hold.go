package gate

import (
	"context"
	"errors"
	"net"
	"time"

	"golang.org/x/sys/unix"

	"egress-guard/loader"
	"egress-guard/userspace/functions"
)

const (
	// retransmitTimeout is how soon the kernel sends an unanswered SYN again.
	retransmitTimeout = time.Second
	// handshakeTimeout ends the wait for a sender that has left without a word.
	handshakeTimeout = 10 * time.Second
)

// hold is a connection between its SYN and its accept.
type hold struct {
	syn      *loader.SYN
	cancel   context.CancelFunc
	again    chan *loader.SYN
	accepted chan *net.TCPConn
}

func (h *hold) retransmitted(syn *loader.SYN) {
	select {
	case h.again <- syn:
	default:
	}
}

// connect returns nil if the SYN is not to be, or could not be, relayed. Unless
// it was answered, the kernel then judges its retransmission anew.
func (s *Steerer) connect(ctx context.Context, h *hold) (r *relay) {
	lease := s.identify(ctx, h.syn)
	if lease == nil {
		return nil
	}
	defer func() {
		if r == nil {
			lease.Release()
		}
	}()

	n := s.enter(ctx, h, lease)
	if n == nil {
		return nil
	}
	defer func() {
		if r == nil {
			s.namespaces.release(n)
		}
	}()

	p, err := s.namespaces.port(n, h.syn, lease.Function)
	if p == nil {
		if err != nil {
			s.warn(lease.Function, "cannot steer a connection", err)
		}
		return nil
	}
	if limit := s.quota.hold(lease.Function); limit != "" {
		lease.Caller.CountLimit(limit)
		s.answer(p, h.syn, lease, unix.ECONNREFUSED)
		return nil
	}
	defer func() { s.quota.settle(lease.Function, r != nil) }()

	keep := context.AfterFunc(s.dials, h.cancel)
	upstream, err := p.dial(ctx, h.syn)
	keep()
	if err != nil {
		s.answer(p, h.syn, lease, err)
		return nil
	}
	client, err := p.handshake(ctx, h)
	if client == nil {
		_ = upstream.SetLinger(0)
		_ = upstream.Close()
		if err != nil {
			s.answer(p, h.syn, lease, err)
		}
		return nil
	}
	return &relay{client, upstream, h.syn.Dialled.Dst, h.syn.Socket, lease, n}
}

// identify returns the lease of the SYN's function, or nil if it is none of ours.
func (s *Steerer) identify(ctx context.Context, syn *loader.SYN) *functions.Lease {
	if syn.Unclassified {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, retransmitTimeout*9/10)
		defer cancel()
	}
	lease, err := s.Roster.Acquire(ctx, syn.Cgroup)
	if err != nil {
		s.warn("", "cannot find the cgroup of a connection", err)
	}
	if lease == nil || !syn.Unclassified {
		return lease
	}
	// Only the kernel can tell whether a local call goes to another container.
	if !lease.Policy.Steers(syn.Dialled.Dst) || (lease.Container && syn.Interface == loader.LoopbackIndex) {
		lease.Release()
		return nil
	}
	return lease
}

// enter returns the SYN's namespace, prepared and to be released, or nil.
func (s *Steerer) enter(ctx context.Context, h *hold, lease *functions.Lease) *namespace {
	n, err := s.namespaces.acquire(h.syn.Netns, lease)
	if errors.Is(err, errNotFound) {
		// Most likely the sender has just died. If it has not, it must not hang.
		select {
		case <-h.again:
			if n, err = s.namespaces.acquire(h.syn.Netns, lease); errors.Is(err, errNotFound) {
				s.namespaces.giveUp(h.syn.Netns, lease.Function, err)
			}
		case <-ctx.Done():
			return nil
		case <-time.After(handshakeTimeout):
			return nil
		}
	}
	if err != nil {
		s.warn(lease.Function, "cannot steer in a network namespace", err)
	}
	return n
}

// answer makes the function's connect fail as the agent's own did.
func (s *Steerer) answer(p *port, syn *loader.SYN, lease *functions.Lease, cause error) {
	var errno unix.Errno
	if !errors.As(cause, &errno) || errno == unix.ETIMEDOUT {
		return // silence, or nobody waits any more
	}
	packet, ok := unreachable(syn, errno)
	if !ok {
		packet = reset(syn)
		if errno != unix.ECONNREFUSED && errno != unix.ECONNRESET {
			s.warn(lease.Function, "refused a connection that the agent could not make", cause)
		}
	}
	if err := p.send(packet, syn.Wire.Src.Addr()); err != nil {
		s.warn(lease.Function, "cannot tell a function that its connection failed", err)
	}
}
