package arrivals

import (
	"log/slog"
	"slices"
	"strings"
	"sync"
	"time"

	"egress-guard/loader"
	"egress-guard/userspace/wire/trace"
)

const (
	// drainInterval is how long a request can lie in the ring when nobody asks.
	drainInterval = time.Second
	// expireInterval is how often memory is given back.
	expireInterval = 10 * time.Second
)

// A function is the tap and the ledger of one function. Nothing in it is
// shared with another, so a flood slows and blinds only its own target.
type function struct {
	name   string
	logger *slog.Logger

	mu       sync.Mutex
	tap      *loader.InboundTap // nil if it would not load, or once closed
	ledger   *ledger
	lost     uint64    // the tap's count at the last drain
	untapped int       // cgroups of the function that the tap does not cover
	excused  time.Time // when an unknown id last passed because of a doubt

	surveyMu  sync.Mutex // taken before mu
	surveyDue time.Time
}

func newFunction(name string, logger *slog.Logger) *function {
	f := &function{name: name, logger: logger.With("function", name)}
	tap, err := loader.NewInboundTap()
	if err != nil {
		f.logger.Error("cannot observe inbound requests", "error", err)
		f.ledger = newLedger(func(loader.InboundFlow, uint32, uint32) {})
		return f
	}
	f.tap, f.ledger = tap, newLedger(tap.Omit)
	go f.run(tap)
	return f
}

// run keeps the ring from filling, until the tap is closed.
func (f *function) run(tap *loader.InboundTap) {
	expired, logged := time.Now(), ""
	for tap.Wait(drainInterval) == nil {
		f.mu.Lock()
		now := f.drain()
		if now.Sub(expired) >= expireInterval && f.tap != nil {
			f.ledger.expire(now)
			expired = now
		}
		fallback := explain(f.fallback(now))
		f.mu.Unlock()

		if fallback != logged && fallback != "" {
			f.logger.Warn("traces: received falls back to any", "reason", fallback)
		} else if fallback != logged {
			f.logger.Info("traces: received is in force again")
		}
		logged = fallback
	}
}

// drain brings the ledger up to the present, which it returns. The caller holds mu.
func (f *function) drain() time.Time {
	now := time.Now()
	if f.tap == nil {
		return now
	}
	lost, err := f.tap.Drain(func(segment loader.InboundSegment) { f.ledger.observe(segment, now) })
	if err != nil || lost != f.lost {
		f.ledger.doubts.raise(doubt{reasonLost, wholeFunction}, now.Add(Retention))
	}
	if err == nil {
		f.lost = lost
	}
	return now
}

// received reports whether id is known to have arrived. A request that the
// function has read is in the ring by now, so after a drain "no" is final.
func (f *function) received(id trace.ID) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.ledger.ids.renew(id, time.Now()) || f.ledger.ids.renew(id, f.drain())
}

// excuses reports whether an unknown id must be let through. cgroup is called
// only if the answer depends on it.
func (f *function) excuses(cgroup func() uint64) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	now := time.Now()
	if len(f.reasons(wholeFunction, now)) == 0 ||
		f.ledger.doubts.sidecarOnly(now) && len(f.reasons(cgroup(), now)) == 0 {
		return false
	}
	f.excused = now
	return true
}

func (f *function) reasons(cgroup uint64, now time.Time) []reason {
	if f.tap == nil || f.untapped > 0 {
		return []reason{reasonUnavailable}
	}
	return f.ledger.reasons(cgroup, now)
}

// fallback returns the reasons to show to an operator. What a sidecar receives
// is none, until the sidecar itself makes a call that we cannot judge.
func (f *function) fallback(now time.Time) []reason {
	reasons := f.reasons(wholeFunction, now)
	if !slices.Contains(reasons, reasonUnavailable) && f.ledger.doubts.sidecarOnly(now) && now.Sub(f.excused) > Retention {
		return nil
	}
	return reasons
}

func (f *function) raise(why doubt) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.ledger.doubts.raise(why, time.Now().Add(Retention))
}

// addUntapped adds to the count of cgroups that the tap misses.
func (f *function) addUntapped(n int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.untapped += n
	// Whatever arrived until now was missed too.
	f.ledger.doubts.raise(doubt{reasonUnavailable, wholeFunction}, time.Now().Add(Retention))
}

func (f *function) close() {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.tap != nil {
		if err := f.tap.Close(); err != nil {
			f.logger.Warn("close inbound tap", "error", err)
		}
		f.tap = nil
	}
}

func explain(reasons []reason) string {
	texts := make([]string, len(reasons))
	for i, why := range reasons {
		texts[i] = explanations[why]
	}
	return strings.Join(texts, "; ")
}
