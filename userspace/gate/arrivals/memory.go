package arrivals

import (
	"cmp"
	"maps"
	"slices"

	"egress-guard/userspace/linux/memory"
)

// About what a followed connection takes, and what HTTP/2 adds with its header table.
const (
	flowCost   = 1 << 10
	framesCost = 8 << 10
)

// KeepBeside bounds the memory for all functions' connections to a quarter of the pool's size.
func (o *Observer) KeepBeside(pool *memory.Pool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.pool = pool
}

func (f *flow) weigh() int {
	if f.reader.frames != nil {
		return f.counted + flowCost + framesCost
	}
	return f.counted + flowCost
}

// noteGrowth is told how much a ledger has grown. Each time that the ledgers have grown by a
// sixteenth of the bound, the heaviest ones drop connections until a sixteenth is free
// again.
func (o *Observer) noteGrowth(bytes int) {
	o.headroom -= max(bytes, 0)
	if o.headroom >= 0 || o.pool == nil {
		return
	}
	bound := o.pool.Size() / 4
	o.headroom = bound / 16
	functions, total := slices.Collect(maps.Values(o.functions)), 0
	for _, f := range functions {
		total += f.ledger.weight
	}
	for total > bound-o.headroom {
		l := slices.MaxFunc(functions, func(a, b *function) int { return cmp.Compare(a.ledger.weight, b.ledger.weight) }).ledger
		total -= l.weight
		l.current, l.now = nil, o.now
		l.lighten()
		total += l.weight
	}
}

// lighten drops some connections. If most of the weight is buffered bytes, it begins with
// the connections that buffer most.
func (l *ledger) lighten() {
	before := l.weight
	if l.buffered > before/2 {
		l.shed()
	}
	for l.weight > before-before/16-1 && len(l.flows) > 0 {
		l.evict()
	}
}
