// Package store shares budgets between nodes through Valkey or Redis:
// standalone, behind Sentinel, or a Cluster.
//
// A [Store] stands in front of the node's [limiter.Table]. Each charge is one
// Lua script on the server, and is then settled in the table, which therefore
// knows what this node has spent and never lets it exceed one budget. A budget
// that the server has refused is refused from memory until it resets.
//
// The server must never take traffic down. A charge that fails, or misses its
// deadline, is decided by the table alone. After a few of those the server is
// away: nothing waits for it until a probe in the background passes again. Each
// master of a Cluster is judged by itself. Meanwhile each node admits up to one
// budget; docs/shared-store.md has the bounds.
//
// Where a trace and its function are in different shards, a traced charge takes
// two steps: the trace, then the total. If the total refuses, the trace is
// refunded, so it may admit too few for a moment but never too many. A trace that
// is new to a node, and that a remembered total refuses, never reaches the server.
// If it then waits for longer than its TTL, its lifetime starts again.
//
// # Stored format
//
// Each key is a hash, and expires by itself:
//
//	PREFIX:v1:trace:{TRACE ID}:MODE:TTL:SCOPE:COUNTER
//		local, local_end and lifetime. It expires a TTL after its last request; under
//		a lifetime, twice that and a second after a request that was told to wait.
//	PREFIX:v1:function:{FUNCTION}:MODE:TTL::COUNTER[:VALUE]
//		global, global_end, total and total_end. It expires with its last window.
//	PREFIX:v1:probe:…
//		As a function's. It expires after a second.
//	PREFIX:v1:orders
//		book, which is the JSON of orders.json in the state directory. It expires 30
//		days after its last change, and the agents then write it back.
//
// MODE is enforce or observe. TTL is in milliseconds, and an _end in Unix
// milliseconds. SCOPE is a pod's namespace under the default counter, and otherwise
// empty. VALUE is that of a rule's per. Names are escaped as in a URL's query. A
// reset sets the counts to 0 and adds the field reset, so that only the first node
// to carry it out has an effect.
package store

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"egress-guard/policy"
	"egress-guard/userspace/limiter"
	"egress-guard/userspace/wire/trace"
)

// A Store is a limiter.Limiter whose counts are shared. It is also a
// prometheus.Collector.
type Store struct {
	table   *limiter.Table
	config  config
	spent   spentBudgets
	metrics metrics

	server  atomic.Pointer[server] // nil until one has been reached
	members []string               // of a Cluster; only monitor uses it

	mu     sync.Mutex // also guards the health of the server's shards
	status Status
	closed bool

	stop context.CancelFunc
}

// Open returns a Store in front of table. It fails only for bad options: if the
// server does not answer within a short wait, the Store starts without it.
func Open(table *limiter.Table, options Options) (*Store, error) {
	config, err := options.parse()
	if err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(context.Background())
	s := &Store{
		table:   table,
		config:  config,
		metrics: newMetrics(),
		status:  Status{Address: config.address},
		stop:    stop,
	}
	tried := make(chan struct{})
	go s.monitor(ctx, sync.OnceFunc(func() { close(tried) }))
	select {
	case <-tried:
	case <-time.After(config.connectTimeout()):
		s.markAway(errNoAnswer)
	}
	return s, nil
}

// Close disconnects, in the background. Later charges are decided by the table.
func (s *Store) Close() {
	s.stop()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	if server := s.server.Swap(nil); server != nil {
		server.close()
	}
}

// Len returns the number of traces in the node's table.
func (s *Store) Len() int { return s.table.Len() }

// Cap returns the capacity of the node's table. It also bounds the keys that a
// node makes on the server, since a trace with no room is charged as untraced.
func (s *Store) Cap() int { return s.table.Cap() }

// Room is [limiter.Table.Room]. It does not ask the server.
func (s *Store) Room(c limiter.Charge) (room int64, untouched bool) { return s.table.Room(c) }

// OnClose is [limiter.Table.OnClose].
func (s *Store) OnClose(f func(limiter.ClosedWindow)) { s.table.OnClose(f) }

// Charge implements limiter.Limiter. It waits for the server for at most Options.Timeout.
func (s *Store) Charge(c limiter.Charge) limiter.Verdict {
	presence := s.table.Probe(c)
	if presence == limiter.NoRoom {
		c.Trace = trace.ID{}
	}
	// The server must hear that a trace was told to wait, or it would forget
	// the trace's lifetime count during that wait.
	mustTell := presence == limiter.Present && c.Limits.Lifetime != policy.Unlimited

	v := s.table.Settle(c, s.ask(&c, mustTell))
	v.Overflow = v.Overflow || presence == limiter.NoRoom
	return v
}

// ask returns the shared decision, or the zero one to leave it to the table.
func (s *Store) ask(c *limiter.Charge, mustTell bool) limiter.Shared {
	known := s.spent.lookup(c, time.Now())
	server := s.server.Load()
	if server != nil && (known.Spent == 0 || mustTell && known.Spent != limiter.Lifetime) {
		start := time.Now()
		a, failed := server.charge(c, s.table)
		if failed != nil {
			s.fail(server, failed)
		}
		// An answer may be about only some of the budgets, and not the one that is spent.
		if a != nil && (a.Spent != 0 || known.Spent == 0 || a.Used[known.Spent] != 0) {
			s.metrics.latency.Observe(time.Since(start).Seconds())
			s.metrics.byStore.Inc()
			s.spent.remember(c, *a)
			return a.Shared
		}
	}
	if known.Spent != 0 {
		s.metrics.byCache.Inc()
	} else {
		s.metrics.byTable.Inc()
	}
	return known
}
