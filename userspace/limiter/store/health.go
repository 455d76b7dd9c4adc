package store

import (
	"context"
	"math/rand/v2"
	"time"
)

const (
	// probeInterval is the mean time between probes, or attempts to reconnect.
	probeInterval = time.Second
	// maxFailures is how many charges and probes may fail, with no probe passing
	// in between, before the server is away. Charges that succeed do not excuse
	// them: one dead master of a Cluster fails only its share.
	maxFailures = 3
)

// Status says whether counts are being shared. It never holds the password.
type Status struct {
	Address string `json:"address"`
	Up      bool   `json:"up"`
	// Mode is standalone, sentinel or cluster, once the server has been reached.
	Mode string `json:"mode,omitempty"`
	// Error is why the server is away.
	Error string `json:"error,omitempty"`
	// Since is when Up last changed.
	Since time.Time `json:"since"`
}

// Status returns the state of the server.
func (s *Store) Status() Status {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.status
}

// monitor connects, probes and reconnects until ctx ends.
func (s *Store) monitor(ctx context.Context, tried func()) {
	for {
		s.check()
		tried()
		s.spent.prune(time.Now())
		select {
		case <-ctx.Done():
			return
		case <-time.After(probeInterval/2 + rand.N(probeInterval)): // nodes do not come back all at once
		}
	}
}

func (s *Store) check() {
	s.mu.Lock()
	tag := s.suspect
	s.mu.Unlock()

	if server := s.server.Load(); server != nil {
		if failed := server.probe(tag); failed != nil {
			s.fail(server, failed)
			return
		}
		s.members = server.members()
		s.mu.Lock()
		s.failures = 0
		s.mu.Unlock()
		return
	}

	server, err := connect(&s.config, s.members)
	if err != nil {
		s.markAway(err)
	} else if failed := server.probe(tag); failed != nil {
		server.close()
		s.markAway(failed.err)
	} else {
		s.members = server.members()
		s.markUp(server)
	}
}

// fail counts a failure of server, and drops it after too many.
func (s *Store) fail(server *server, failed *failure) {
	s.metrics.errors.Inc()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.server.Load() != server {
		return
	}
	s.suspect = failed.tag
	if s.failures++; s.failures >= maxFailures {
		s.server.Store(nil)
		server.close()
		s.setAway(failed.err)
	}
}

// markAway gives the reason why there is no server, if there is none.
func (s *Store) markAway(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.server.Load() == nil && !s.closed {
		s.setAway(err)
	}
}

func (s *Store) setAway(err error) {
	if s.status.Error == "" {
		s.status.Up, s.status.Since = false, time.Now()
		s.config.Logger.Warn("shared store is away: this node counts alone until it is back",
			"store", s.status.Address, "error", err)
	}
	s.status.Error = err.Error()
}

func (s *Store) markUp(server *server) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		server.close()
		return
	}
	s.status = Status{Address: s.status.Address, Up: true, Mode: string(server.client.Mode()), Since: time.Now()}
	s.failures = 0
	s.server.Store(server)
	s.config.Logger.Info("shared store is up", "store", s.status.Address, "mode", s.status.Mode)
}
