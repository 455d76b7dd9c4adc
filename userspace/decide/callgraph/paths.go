package callgraph

import (
	"cmp"
	"slices"
	"sync"
	"time"
)

const (
	maxPaths = 16
	// pathsKeptFor is the silence after which a function's paths are forgotten.
	pathsKeptFor = 10 * time.Minute
)

// Paths counts the URLs that one function calls most, traced or not. A new URL
// takes the place of the lightest and inherits its weight, so paths that hold
// ids cannot push out one that is called often. The zero value is ready, and
// safe for concurrent use.
type Paths struct {
	mu    sync.Mutex
	paths []pathCount
	last  time.Time
}

type pathCount struct {
	target                 []byte
	requests, over, weight int64
}

// A Path is the calls of a function to one URL, which is plain ASCII and has no query.
type Path struct {
	URL                  string
	Requests, OverBudget int64
}

// Add counts a call to a normalised URL.
func (p *Paths) Add(url []byte, over bool, now time.Time) {
	target := targetOf(url)
	p.mu.Lock()
	defer p.mu.Unlock()
	if now.Sub(p.last) >= pathsKeptFor {
		p.paths = nil
	}
	p.last = now
	count := p.countOf(target)
	count.requests++
	count.weight++
	if over {
		count.over++
	}
}

func (p *Paths) countOf(target []byte) *pathCount {
	var lightest *pathCount
	for i := range p.paths {
		count := &p.paths[i]
		if string(count.target) == string(target) {
			return count
		}
		if lightest == nil || count.weight < lightest.weight {
			lightest = count
		}
	}
	if len(p.paths) < maxPaths {
		p.paths = append(p.paths, pathCount{})
		lightest = &p.paths[len(p.paths)-1]
	}
	*lightest = pathCount{target: append(lightest.target[:0], target...), weight: lightest.weight}
	return lightest
}

// Busiest returns the paths, the most called first.
func (p *Paths) Busiest(now time.Time) (paths []Path) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if now.Sub(p.last) >= pathsKeptFor {
		return nil
	}
	for _, count := range p.paths {
		paths = append(paths, Path{escape(string(count.target)), count.requests, count.over})
	}
	slices.SortStableFunc(paths, func(a, b Path) int { return cmp.Compare(b.Requests, a.Requests) })
	return paths
}
