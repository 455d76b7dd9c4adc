package memory

import (
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
)

const (
	// Between two collections Go lets the heap grow by as much as is in use, stacks
	// included, so a flood would cost twice what it holds. The agent allows that while at
	// most freeSlack is in use. Above that it lowers GOGC in steps, down to leastPercent.
	freeSlack    = 16 << 20
	leastPercent = 25
)

// PaceCollector keeps a large heap's garbage to a quarter of it, unless GOGC is set.
// Call it once.
func PaceCollector() {
	if os.Getenv("GOGC") == "" {
		afterCollection(100)
	}
}

// afterCollection has the pace corrected once the next collection has ended.
func afterCollection(percent int) {
	runtime.AddCleanup(new(*byte), func(percent int) {
		samples := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/gc/scan/stack:bytes"}}
		metrics.Read(samples)
		next := percentFor(samples[0].Value.Uint64() + samples[1].Value.Uint64())
		if next != percent {
			debug.SetGCPercent(next)
		}
		afterCollection(next)
	}, percent)
}

// percentFor goes in steps, because each change stops all goroutines for a moment.
func percentFor(inUse uint64) int {
	percent := 100
	for ; percent > leastPercent && inUse > freeSlack; inUse /= 2 {
		percent /= 2
	}
	return percent
}
