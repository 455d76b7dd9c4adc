//go:build !race

// Under the race detector, sync.Pool drops items at random, so allocations cannot be counted.

package policy

import "testing"

func TestMatchDoesNotAllocate(t *testing.T) {
	p, url := withPatterns(t, hundredPatterns(`^https?://service-%d\.example\.com/`)...), []byte(lastURL)
	if p.Match(url) != &p.Rules[99] {
		t.Fatal("the last rule did not match")
	}
	if allocs := testing.AllocsPerRun(1000, func() { p.Match(url) }); allocs > 0 {
		t.Errorf("%v allocations", allocs)
	}
}
