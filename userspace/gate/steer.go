// Package gate turns each SYN that the kernel holds into a pair of connected
// sockets, or into the failure that the function would have met unguarded.
//
// For a held SYN it dials the destination from inside the function's network
// namespace. If that succeeds, it replays the SYN to a transparent listener of
// its own there, and hands both connections to the proxy. If the destination
// refuses or is unreachable, it says so in the destination's name; if it is
// silent, so is the agent.
//
// A namespace is prepared when its first SYN arrives or [Steerer.Follow] finds a
// function in it, whichever is first, and is let go soon after the last has left.
package gate

import (
	"context"
	"log/slog"
	"net"
	"net/netip"
	"sync"
	"time"

	"egress-guard/loader"
	"egress-guard/userspace/decide"
	"egress-guard/userspace/functions"
	"egress-guard/userspace/logs"
)

// Options configure a Steerer.
type Options struct {
	Datapath *loader.Datapath
	State    loader.State
	Roster   *functions.Roster
	// Serve relays a connection, and closes both sockets before it returns.
	Serve  func(client, upstream *net.TCPConn, dst netip.AddrPort, caller *decide.Caller)
	Logger *slog.Logger

	MaxConnections int           // of one function
	KeepAlive      time.Duration // idle time before, and between, TCP's probes
}

// Steerer is the datapath's [loader.Handler].
type Steerer struct {
	Options
	namespaces *namespaces
	quota      *quota
	warnings   *logs.Throttle

	// dials ends the dials of an agent that is leaving.
	dials     context.Context
	stopDials context.CancelFunc

	mu      sync.Mutex
	holds   map[uint64]*hold // by socket cookie
	relays  map[*relay]struct{}
	drained chan struct{} // non-nil while draining; closed when nothing is left
	closed  bool
}

// New prepares the agent's own namespace, and all in which a function runs.
// Until [Steerer.Own], it removes nothing from any.
func New(options Options) (*Steerer, error) {
	quota, err := newQuota(options.MaxConnections)
	if err != nil {
		return nil, err
	}
	s := &Steerer{
		Options:  options,
		quota:    quota,
		warnings: logs.New(1.0/60, 3),
		holds:    map[uint64]*hold{},
		relays:   map[*relay]struct{}{},
	}
	if s.namespaces, err = newNamespaces(&s.Options); err != nil {
		return nil, err
	}
	s.dials, s.stopDials = context.WithCancel(context.Background())
	s.scanAndPrepare()
	return s, nil
}

// Own says whether this agent is the one that mends and restores namespaces.
// It is not while another is taking over from it, or it from another.
func (s *Steerer) Own(own bool) { s.namespaces.own(own) }

// RestoreLeftovers restores the namespaces that only other agents had use for.
func (s *Steerer) RestoreLeftovers() error { return s.namespaces.restoreLeftovers() }

// Held starts on a SYN, or tells the work on it of a retransmission.
func (s *Steerer) Held(syn *loader.SYN) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return
	}
	if h := s.holds[syn.Socket]; h != nil {
		if h.syn.Wire == syn.Wire {
			h.retransmitted(syn)
			return
		}
		h.cancel() // the socket has given up, and tries another address
	}
	ctx, cancel := context.WithCancel(context.Background())
	h := &hold{syn: syn, cancel: cancel, again: make(chan *loader.SYN, 1), accepted: make(chan *net.TCPConn, 1)}
	s.holds[syn.Socket] = h
	go func() {
		r := s.connect(ctx, h)
		cancel()
		s.update(func() {
			if s.holds[syn.Socket] == h {
				delete(s.holds, syn.Socket)
			}
			if r != nil {
				s.relays[r] = struct{}{}
				go s.serve(r) // on a new stack: dialling has grown this one
			}
		})
	}()
}

// Abandoned ends the work on a SYN whose sender has closed its socket.
func (s *Steerer) Abandoned(socket uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if h := s.holds[socket]; h != nil {
		h.cancel()
	}
}

// relay is a steered connection.
type relay struct {
	client, upstream *net.TCPConn
	dst              netip.AddrPort
	socket           uint64 // the function's
	lease            *functions.Lease
	namespace        *namespace
}

func (s *Steerer) serve(r *relay) {
	s.Serve(r.client, r.upstream, r.dst, r.lease.Caller)
	s.quota.close(r.lease.Function)
	s.namespaces.release(r.namespace)
	r.lease.Release()
	s.update(func() { delete(s.relays, r) })
}

// update changes holds or relays, and ends a drain if that leaves none.
func (s *Steerer) update(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
	if s.drained != nil && !s.closed && len(s.holds)+len(s.relays) == 0 {
		s.closed = true
		close(s.drained)
	}
}

// Drain waits until no connection is left, or ctx ends. The kernel must have
// stopped sending SYNs here.
func (s *Steerer) Drain(ctx context.Context) {
	// A slow dial is not waited for: its SYN comes again, and goes elsewhere.
	defer time.AfterFunc(retransmitTimeout, s.stopDials).Stop()
	drained := make(chan struct{})
	s.update(func() { s.drained = drained })
	select {
	case <-drained:
	case <-ctx.Done():
	}
}

// Close lets go of all namespaces, and restores them if they are this agent's.
func (s *Steerer) Close() {
	s.stopDials()
	s.update(func() {
		s.closed = true
		for _, h := range s.holds {
			h.cancel()
		}
	})
	s.namespaces.close()
}

// OpenConnections returns how many connections of a function are held or relayed.
func (s *Steerer) OpenConnections(function string) int { return s.quota.used(function) }

func (s *Steerer) warn(function, message string, err error) {
	if s.warnings.Allow(function) {
		s.Logger.Warn(message, "function", function, "error", err)
	}
}
