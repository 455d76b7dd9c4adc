//go:build !race

// Under the race detector, sync.Pool drops items at random, so allocations cannot be counted.

package proxy

import "testing"

func TestForwardingDoesNotAllocate(t *testing.T) {
	if allocs := testing.AllocsPerRun(200, exchanger(newFixture(t).connect())); allocs > 0 {
		t.Errorf("a request makes %v allocations", allocs)
	}
}
