package store

import (
	_ "embed"
	"errors"
	"time"

	"github.com/valkey-io/valkey-go"

	"egress-guard/userspace/limiter"
)

// orderTimeout bounds each step of an operator's command. No request waits for those.
const orderTimeout = time.Second

var (
	//go:embed reset.lua
	resetSource string
	resetScript = valkey.NewLuaScript(resetSource)

	// These use only the commands that a charge needs, so one ACL serves both.
	readOrdersScript  = valkey.NewLuaScript(`return redis.call('HGET', KEYS[1], 'book') or ''`)
	writeOrdersScript = valkey.NewLuaScript(`redis.call('HSET', KEYS[1], 'book', ARGV[1]) return redis.call('PEXPIRE', KEYS[1], ARGV[2])`)
)

var errAway = errors.New("the store is away")

func (s *Store) ordersKey() string { return s.config.Prefix + ":" + formatVersion + ":orders" }

// ReadOrders returns what some node has last given to WriteOrders, if any has.
func (s *Store) ReadOrders() ([]byte, error) {
	result, err := s.order(readOrdersScript, s.ordersKey())
	if err != nil {
		return nil, err
	}
	return result.AsBytes()
}

// WriteOrders keeps the operators' orders for other nodes to read.
func (s *Store) WriteOrders(book []byte, keep time.Duration) error {
	_, err := s.order(writeOrdersScript, s.ordersKey(), string(book), millis(keep))
	return err
}

// Forget drops counts from the node's table and from the server. The server has no
// index, so it loses those that the table had, and those under the given counters,
// which a table does not know of after a restart. All nodes must give the same id for
// one reset. After an error the server may still have the counts.
func (s *Store) Forget(r limiter.Reset, id string, counters ...limiter.Counter) error {
	defer s.spent.clear()
	charges := s.table.Forget(r)
	for _, counter := range counters {
		counter.Value = r.Value
		charges = append(charges, limiter.Charge{Trace: r.Trace, Function: r.Function, Counter: counter})
	}
	done := map[subject]bool{}
	for _, c := range charges {
		counted := functionOf(&c)
		if !c.Trace.IsZero() {
			counted = traceOf(&c)
		}
		if done[counted] {
			continue
		}
		if _, err := s.order(resetScript, counted.key(s.config.Prefix), id, millis(c.Counter.TTL)); err != nil {
			return err
		}
		done[counted] = true
	}
	return nil
}

func (s *Store) order(script *valkey.Lua, key string, args ...string) (valkey.ValkeyResult, error) {
	server := s.server.Load()
	if server == nil || server.shardOfKey(key).away.Load() {
		return valkey.ValkeyResult{}, errAway
	}
	wait := newDeadline(orderTimeout)
	defer wait.stop()
	result, err := server.exec(wait, script, []string{key}, args)
	if errors.Is(err, errNoAnswer) {
		err = errAway
	}
	return result, err
}
