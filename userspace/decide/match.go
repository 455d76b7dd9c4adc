package decide

import (
	"sync/atomic"
	"time"

	"egress-guard/policy"
	"egress-guard/userspace/linux/turns"
)

const (
	// freeWork is the most matching that is done without timing it, in the units of
	// [policy.Policy.MatchBriefly].
	freeWork = 8 << 10
	// A URL is matched on the goroutine that read it, for up to quickTime. If that takes
	// longer than trifleTime, the function may not do so again for quickShare times as long.
	quickTime  = 200 * time.Microsecond
	trifleTime = 20 * time.Microsecond
	quickShare = 20

	// The other URLs are matched in turns of turnTime, and only one of each function at a
	// time. Such a URL waits up to matchWait to begin, and may then take matchTime.
	turnTime  = 500 * time.Microsecond
	matchWait = 500 * time.Millisecond
	matchTime = time.Second
	// It also has leastTurns, however long they are in coming. Otherwise an ordinary URL
	// could be refused because the agent was frozen, or busy with handshakes.
	leastTurns = 20
	// waitingCost stands for the head and the goroutine of a request that waits.
	waitingCost = 64 << 10

	limitMatching = "matching"
)

var epoch = time.Now()

// matching is what a function has spent on costly URLs.
type matching struct {
	quickFrom atomic.Int64  // until this time since the epoch, its costly URLs are matched in turns
	inTurns   chan struct{} // holds a value while a request is matched in turns
}

// A Match is the rule that a URL meets under the policy of the moment.
type Match struct {
	caller *Caller
	from   *binding
	rule   *policy.Rule // nil if there is none
	group  policy.Span  // what the group of the rule's "per" has matched
	gaveUp bool         // one of those is not known
}

func (m Match) mayHaveRule() bool { return m.rule != nil || m.gaveUp }

// Line returns where the function's costly work waits for the CPU.
func (c *Caller) Line() *turns.Line { return &c.binding.Load().function.line }

// MatchAtOnce matches a normalised URL, or reports false if that would keep others waiting.
func (c *Caller) MatchAtOnce(url []byte) (_ Match, done bool) {
	m := Match{caller: c, from: c.binding.Load()}
	if m.from.Policy == nil {
		return m, true
	}
	quickFrom := &m.from.function.matching.quickFrom
	var work int
	var began time.Duration
	goOn := func(more int) bool {
		work += more
		if work <= freeWork {
			return true
		}
		now := time.Since(epoch)
		if began == 0 && int64(now) >= quickFrom.Load() {
			began = now
		}
		return began != 0 && now-began < quickTime
	}
	if m.rule, done = m.from.Policy.MatchBriefly(url, goOn); m.rule != nil {
		m.group, done = m.rule.GroupBriefly(url, goOn)
	}
	if began != 0 {
		if took := time.Since(epoch) - began; took > trifleTime {
			quickFrom.Store(int64(began + took*quickShare))
		}
	}
	return m, done
}

// Match matches a normalised URL. It may wait for the function's turns, and give up.
func (c *Caller) Match(url []byte) Match {
	m, done := c.MatchAtOnce(url)
	if cost := waitingCost + len(url); !done && c.Reserve(cost) {
		m.from.function.inTurns(func(goOn func() bool) {
			if m.rule, done = m.from.Policy.MatchInPieces(url, goOn); m.rule != nil {
				m.group, done = m.rule.GroupInPieces(url, goOn)
			}
		})
		c.Release(cost)
	}
	m.gaveUp = !done
	return m
}

// inTurns runs a search, which must call goOn between its pieces and end if that says no.
func (f *function) inTurns(search func(goOn func() bool)) {
	patience, owed := matchTime, leastTurns
	select {
	case f.matching.inTurns <- struct{}{}:
		defer func() { <-f.matching.inTurns }()
	case <-time.After(matchWait):
		patience, owed = quickTime, 0 // enough for an ordinary URL among costly ones
	}
	turn := f.line.Take()
	defer func() { turn.End() }()
	began := time.Now()
	search(func() bool {
		if turn.Age() > turnTime {
			turn.End()
			turns.Pause()
			turn, owed = f.line.Take(), owed-1
		}
		return owed > 0 || time.Since(began) < patience
	})
}

// refuseUnmatched decides a request whose rule is not known. Any guess could let a long
// URL past its budget.
func (m Match) refuseUnmatched(d *Decision) {
	d.Outcome, d.Budget = Refused, Matching
	if m.from.Policy.Observe {
		d.Outcome = WouldRefuse
	}
	m.from.function.requests[d.Outcome].Add(1)
	m.caller.CountLimit(limitMatching)
}
