package decide

import (
	"sync/atomic"
	"time"
)

// A Block has all calls of a function refused, whatever its rules and its mode.
type Block struct {
	// Function is a function's name, or key/value for one value of per.
	Function string
	Until    time.Time // zero: it has no end
}

type blockInForce struct {
	until  time.Time
	logged atomic.Bool // its first refusal
}

// SetBlocks replaces the blocks, from the next request on. Only one goroutine
// may call it at a time.
func (g *Guard) SetBlocks(blocks []Block) {
	if len(blocks) == 0 {
		g.blocks.Store(nil)
		return
	}
	next := make(map[string]*blockInForce, len(blocks))
	for _, b := range blocks {
		next[b.Function] = g.blockOf(b.Function)
		if next[b.Function] == nil || !next[b.Function].until.Equal(b.Until) {
			next[b.Function] = &blockInForce{until: b.Until}
		}
	}
	g.blocks.Store(&next)
}

// blockOf returns the block that holds for a name now, or nil.
func (g *Guard) blockOf(name string) *blockInForce {
	blocks := g.blocks.Load()
	if blocks == nil {
		return nil
	}
	if b := (*blocks)[name]; b != nil && (b.until.IsZero() || time.Now().Before(b.until)) {
		return b
	}
	return nil
}

// Blocked reports whether the caller's whole function is blocked. Its connections
// that carry no request to refuse must then be reset.
func (c *Caller) Blocked() bool { return c.guard.blockOf(c.Function()) != nil }

// HasValue reports whether a function has lately made a call with this value of "per".
func (g *Guard) HasValue(function, text string) bool {
	g.mu.RLock()
	f := g.functions[function]
	g.mu.RUnlock()
	if f == nil {
		return false
	}
	f.values.mu.Lock()
	defer f.values.mu.Unlock()
	return f.values.byText[text] != nil
}

// refuseBlocked makes d a refusal, and reports true, if a block holds for the
// request. Such a request spends no budget, and need not have matched a rule.
func (g *Guard) refuseBlocked(d *Decision, r request) bool {
	b := g.blockOf(r.from.Function)
	if b == nil {
		b = g.blockOf(d.Function)
	}
	if b == nil {
		return false
	}
	d.Outcome, d.Budget = Refused, Blocked
	if r.unstoppable {
		d.Outcome = WouldRefuse
	}
	if !b.until.IsZero() {
		d.RetryAfter = max(time.Until(b.until), time.Millisecond)
	}
	r.from.function.requests[d.Outcome].Add(1)
	r.from.function.blocked.Add(1)
	if r.value != nil {
		r.value.requests[d.Outcome].Add(1)
	}
	if !b.logged.Swap(true) {
		g.logRefusal(r, *d)
	}
	return true
}
