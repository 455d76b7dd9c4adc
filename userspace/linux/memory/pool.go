// Package memory keeps the agent within the memory that it has been given.
//
// A third of that is a [Pool] for what functions make the agent hold. The rest is for
// the table of traces, the kernel's maps and the collector's slack.
package memory

import (
	"math"
	"sync"
)

// A Pool bounds the bytes that all its accounts hold together. Its last eighth is only
// for accounts that hold at most half as much as the biggest. While any of that is in
// use the pool is crowded, and its owner should make the biggest give some back. So a
// small holder finds room even if the big ones never let go by themselves.
//
// Two rules keep that room from being used up. Bytes that could not be refused do not
// count against it. And an account must leave half as much of it as it holds.
type Pool struct {
	crowded chan struct{}

	mu      sync.Mutex
	size    int
	total   int
	forced  int // of the excess, the bytes that could not be refused
	holders map[*Account]struct{}
}

// An Account is one holder's part of a pool. The zero value holds nothing.
type Account struct{ held int }

// NewPool returns a pool that has no bound until it is resized.
func NewPool() *Pool {
	return &Pool{crowded: make(chan struct{}, 1), size: math.MaxInt, holders: map[*Account]struct{}{}}
}

// Resize sets the bound.
func (p *Pool) Resize(size int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.size = size
	p.reportCrowding()
}

// Size returns the bound.
func (p *Pool) Size() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.size
}

// Take adds bytes to an account. It reports false, and adds nothing, if there is no room.
func (p *Pool) Take(a *Account, bytes int) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	room := p.size - (p.total - p.forced)
	if p.excess()+bytes > 0 && (bytes+a.held/2 > room || a.held+bytes > p.biggest()/2) {
		return false
	}
	p.add(a, bytes)
	return true
}

// Return gives back bytes that Take has added.
func (p *Pool) Return(a *Account, bytes int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.add(a, -bytes)
}

// Force adds bytes that cannot be refused, as they are in use already. A negative number
// gives such bytes back.
func (p *Pool) Force(a *Account, bytes int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.forced += bytes
	p.add(a, bytes)
}

// Move hands bytes of either kind from one account to another.
func (p *Pool) Move(from, to *Account, bytes int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.add(to, bytes)
	p.add(from, -bytes)
}

// Held returns what an account holds.
func (p *Pool) Held(a *Account) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return a.held
}

// Crowded receives a value some time after the pool has become crowded.
func (p *Pool) Crowded() <-chan struct{} { return p.crowded }

// Excess returns how much must be given back for the pool not to be crowded, which
// may be less than nothing, and how much the biggest account holds.
func (p *Pool) Excess() (excess, biggest int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.excess(), p.biggest()
}

func (p *Pool) excess() int { return p.total - (p.size - p.size/8) }

func (p *Pool) biggest() (held int) {
	for a := range p.holders {
		held = max(held, a.held)
	}
	return held
}

func (p *Pool) add(a *Account, bytes int) {
	if a.held == 0 {
		p.holders[a] = struct{}{}
	}
	a.held += bytes
	p.total += bytes
	p.forced = max(0, min(p.forced, p.excess()))
	if a.held == 0 {
		delete(p.holders, a)
	}
	p.reportCrowding()
}

func (p *Pool) reportCrowding() {
	if p.excess() > 0 {
		select {
		case p.crowded <- struct{}{}:
		default:
		}
	}
}
