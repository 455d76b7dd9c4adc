package store

import (
	"cmp"
	"context"
	"net"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/valkey-io/valkey-go"
)

// A shard is a part of the store that can fail by itself: a master of a Cluster, or
// the whole of any other server.
type shard struct {
	master string
	away   atomic.Bool // never cleared: when the shard is back, a new server replaces this one

	// These are guarded by Store.mu.
	failures int // since a probe last passed
	last     failure
}

// A layout says which shard has which keys.
type layout struct {
	shards []*shard
	slots  []slotRange // in order
	slotOf func(key string) uint16
}

// A slotRange begins after the one before it.
type slotRange struct {
	last  int64
	shard *shard
}

func (r slotRange) equal(other slotRange) bool {
	return r.last == other.last && r.shard.master == other.shard.master
}

func (l *layout) shardOf(tag string) *shard {
	if len(l.shards) == 1 {
		return l.shards[0]
	}
	return l.shardOfKey("{" + tag + "}")
}

func (l *layout) shardOfKey(key string) *shard {
	slot := int64(l.slotOf(key))
	i, _ := slices.BinarySearchFunc(l.slots, slot, func(r slotRange, slot int64) int { return cmp.Compare(r.last, slot) })
	return l.slots[i].shard
}

// extend gives the slots up to last, which no master has yet, to master.
func (l *layout) extend(last int64, master string) {
	if last < 0 || len(l.slots) > 0 && last <= l.slots[len(l.slots)-1].last {
		return
	}
	i := slices.IndexFunc(l.shards, func(s *shard) bool { return s.master == master })
	if i < 0 {
		i, l.shards = len(l.shards), append(l.shards, &shard{master: master})
	}
	l.slots = append(l.slots, slotRange{last, l.shards[i]})
}

// readLayout asks a Cluster for its masters, which the client does not tell.
func readLayout(client valkey.Client, timeout time.Duration) (layout, error) {
	const lastSlot, unserved = 16383, "no master"
	l := layout{slotOf: func(key string) uint16 {
		command := client.B().Get().Key(key).Build()
		return command.Slot() & lastSlot
	}}
	var served []servedSlots
	if client.Mode() == valkey.ClientModeCluster {
		var err error
		if served, err = clusterSlots(client, timeout); err != nil {
			return l, err
		}
	}
	slices.SortFunc(served, func(a, b servedSlots) int { return cmp.Compare(a.first, b.first) })
	for _, slots := range served {
		l.extend(slots.first-1, unserved)
		l.extend(slots.last, slots.master)
	}
	l.extend(lastSlot, unserved)
	return l, nil
}

type servedSlots struct {
	first, last int64
	master      string
}

// clusterSlots asks a few nodes at once, since any of them may be dead. It returns
// nothing if the command is forbidden, and the Cluster then counts as one shard.
func clusterSlots(client valkey.Client, timeout time.Duration) (served []servedSlots, err error) {
	const asked = 3
	wait := newDeadline(timeout)
	defer wait.stop()
	results, pending := make(chan valkey.ValkeyResult, asked), 0
	for _, node := range client.Nodes() { // in random order
		// These are not cancelled: that would also fail a charge which waits for the same dial.
		go func() { results <- node.Do(context.Background(), node.B().ClusterSlots().Build()) }()
		pending++
		if pending == asked {
			break
		}
	}
	for range pending {
		result, late := wait.await(results)
		if late != nil {
			return nil, late
		}
		if err = result.NonValkeyError(); err == nil {
			entries, _ := result.ToArray()
			return parseSlots(entries), nil
		}
	}
	return nil, err
}

// parseSlots reads entries of the form [first, last, [host, port, …], replicas…].
func parseSlots(entries []valkey.ValkeyMessage) (served []servedSlots) {
	for _, entry := range entries {
		fields, _ := entry.ToArray()
		if len(fields) < 3 {
			continue
		}
		master, _ := fields[2].ToArray()
		if len(master) < 2 {
			continue
		}
		first, _ := fields[0].AsInt64()
		last, _ := fields[1].AsInt64()
		host, _ := master[0].ToString()
		port, _ := master[1].AsInt64()
		served = append(served, servedSlots{first, last, net.JoinHostPort(host, strconv.FormatInt(port, 10))})
	}
	return served
}
