package store

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"time"
)

const (
	// probeInterval is the mean time between probes, or attempts to reconnect.
	probeInterval = time.Second
	// maxFailures is how many charges and probes may fail before a shard counts as away.
	// Only a probe that passes resets the count. A charge that succeeds does not, because a
	// server with several shards behind one address may fail only some charges.
	maxFailures = 3
	// firstTag is where to probe while nothing has failed.
	firstTag = "probe"
)

// Status says whether all counts are being shared. It never holds the password.
type Status struct {
	Address string `json:"address"`
	Up      bool   `json:"up"`
	// Mode is standalone, sentinel or cluster, once the server has been reached.
	Mode string `json:"mode,omitempty"`
	// Error is why the server, or a master of a Cluster, is away.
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

// check probes the shards that are in use, and tries those that are away on a new
// connection.
func (s *Store) check() {
	current := s.server.Load()
	if current == nil {
		s.reconnect(nil, []string{firstTag})
		return
	}
	inUse, away := s.suspects(current)
	for i, failed := range current.probeAll(inUse) {
		if failed != nil {
			s.fail(current, failed)
			continue
		}
		s.members = current.members()
		s.mu.Lock()
		current.shardOf(inUse[i]).failures = 0
		s.mu.Unlock()
	}
	if len(away) > 0 {
		s.reconnect(current, away)
	}
}

// suspects returns the tags at which to probe a server.
func (s *Store) suspects(server *server) (inUse, away []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, shard := range server.shards {
		switch {
		case shard.away.Load():
			away = append(away, shard.last.tag)
		case shard.failures > 0:
			inUse = append(inUse, shard.last.tag)
		case shard == server.shardOf(firstTag):
			inUse = append(inUse, firstTag)
		}
	}
	return inUse, away
}

// probeAll probes at each tag, all at once. It returns nil for each probe that passed.
func (s *server) probeAll(tags []string) []*failure {
	failures := make([]*failure, len(tags))
	var probes sync.WaitGroup
	for i, tag := range tags {
		probes.Go(func() { failures[i] = s.probe(tag) })
	}
	probes.Wait()
	return failures
}

// reconnect puts a new connection in the place of current, if it does better at
// one of the tags or finds that the slots have moved.
func (s *Store) reconnect(current *server, tags []string) {
	next, err := connect(&s.config, s.members)
	if err != nil {
		s.markAway(err)
		return
	}
	failures := next.probeAll(tags)
	for _, failed := range failures {
		if failed != nil {
			shard := next.shardOf(failed.tag)
			shard.last = *failed
			shard.away.Store(true)
		}
	}
	same := current != nil && !slices.Contains(failures, nil) && slices.EqualFunc(current.slots, next.slots, slotRange.equal)
	if next.allAway() || same {
		next.close()
		s.markAway(next.whyAway())
		return
	}
	s.members = next.members()
	s.use(next)
}

// fail counts a failure of server, and gives the shard up after too many.
func (s *Store) fail(server *server, failed *failure) {
	s.metrics.errors.Inc()
	s.mu.Lock()
	defer s.mu.Unlock()
	shard := server.shardOf(failed.tag)
	if s.server.Load() != server || shard.away.Load() {
		return
	}
	shard.last = *failed
	shard.failures++
	if shard.failures < maxFailures {
		return
	}
	shard.away.Store(true)
	if server.allAway() {
		server.close()
	}
	s.setAway(server.whyAway())
}

func (s *server) allAway() bool {
	return !slices.ContainsFunc(s.shards, func(shard *shard) bool { return !shard.away.Load() })
}

// whyAway returns nil if no shard is away.
func (s *server) whyAway() (err error) {
	var masters []string
	for _, shard := range s.shards {
		if shard.away.Load() {
			masters, err = append(masters, shard.master), shard.last.err
		}
	}
	if err == nil || s.allAway() {
		return err
	}
	return fmt.Errorf("only for the slots of %s: %w", strings.Join(masters, " and "), err)
}

// markAway gives the latest reason why the server is away, if it is.
func (s *Store) markAway(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.status.Up && !s.closed {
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

// use sends the charges to server from now on.
func (s *Store) use(server *server) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		server.close()
		return
	}
	if old := s.server.Swap(server); old != nil {
		time.AfterFunc(s.config.connectTimeout(), old.close) // charges may still be on their way
	}
	s.status.Mode = string(server.client.Mode())
	if err := server.whyAway(); err != nil {
		s.setAway(err)
		return
	}
	s.status.Up, s.status.Error, s.status.Since = true, "", time.Now()
	s.config.Logger.Info("shared store is up", "store", s.status.Address, "mode", s.status.Mode)
}
