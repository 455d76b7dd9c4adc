package logs

import (
	"maps"
	"sync"

	"golang.org/x/time/rate"
)

const minPrune = 64

// A Throttle keeps one token bucket per key, such as a function's name. It
// bounds log lines, and other work that a function could cause without end. It
// is safe for concurrent use.
//
// It protects the agent, and is no budget: nothing here is shared, reported or
// handed to a successor. A full bucket is as good as none, so full ones are
// dropped, and keys that come and go leave nothing behind.
type Throttle struct {
	perSecond rate.Limit
	burst     int

	mu      sync.Mutex
	buckets map[string]*rate.Limiter
	pruneAt int
}

// NewThrottle returns a Throttle that allows each key burst events at once, and
// perSecond after that.
func NewThrottle(perSecond float64, burst int) *Throttle {
	return &Throttle{perSecond: rate.Limit(perSecond), burst: burst, buckets: make(map[string]*rate.Limiter)}
}

// Allow takes a token from key's bucket, if there is one.
func (t *Throttle) Allow(key string) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	bucket := t.buckets[key]
	if bucket == nil {
		if len(t.buckets) >= t.pruneAt {
			maps.DeleteFunc(t.buckets, func(_ string, b *rate.Limiter) bool { return b.Tokens() >= float64(t.burst) })
			t.pruneAt = max(minPrune, 2*len(t.buckets))
		}
		bucket = rate.NewLimiter(t.perSecond, t.burst)
		t.buckets[key] = bucket
	}
	return bucket.Allow()
}

// Empty reports whether Allow would refuse key now.
func (t *Throttle) Empty(key string) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	bucket := t.buckets[key]
	return bucket != nil && bucket.Tokens() < 1
}
