package decide

import (
	"slices"
	"sync"
	"time"

	"egress-guard/policy"
	"egress-guard/userspace/decide/callgraph"
	"egress-guard/userspace/limiter"
	"egress-guard/userspace/wire/header"
	"egress-guard/userspace/wire/trace"
)

// An Arrival is a request that has reached a function. Its slices are not kept.
type Arrival struct {
	Trace        trace.ID // zero: none
	Host, Target []byte
	Fields       header.Fields
	// Local says that it came from an address of the function's own network
	// namespace, as it does from a sidecar.
	Local bool
	Port  uint16 // the one that it arrived at
	// Held says that it can be refused. If it is over budget and not held, it is
	// reported as a call that would be refused.
	Held bool
}

// An unreadCall is an arrival that is to be charged, with whom to charge.
type unreadCall struct {
	from   *binding
	rule   *policy.Rule
	origin string // https://host[:port]
}

// Arrive notes a request that has reached the caller's cgroup, and charges it
// to its caller if it is an unread call. Otherwise the outcome is Unmatched.
// It may block on the shared store: see [Caller.ArrivalMayWait].
func (c *Caller) Arrive(a Arrival) Decision {
	callee := c.binding.Load()
	d := Decision{Outcome: Unmatched, Function: callee.Function, Trace: a.Trace}
	if callee.Policy == nil || a.Trace.IsZero() {
		return d
	}
	g, at := c.guard, addressOf(a.Host, a.Target)
	call, answer := g.sightings.arrive(callee, &a, at)
	if answer.Caller != "" {
		g.chains.Answered(a.Trace, answer)
	}
	if call.rule == nil {
		return d
	}
	d = g.chargeArrival(call, callee, &a)
	g.sightings.settle(call.from, callee, &a, at, d.Forward())
	return d
}

// HasStore reports whether charges go to a shared store.
func (g *Guard) HasStore() bool { return g.options.Remote }

// ArrivalMayWait reports whether an arrival of this trace, now, would have to
// wait for the shared store.
func (c *Caller) ArrivalMayWait(id trace.ID) bool {
	callee, s := c.binding.Load(), c.guard.sightings
	if !c.guard.options.Remote || callee.Policy == nil || id.IsZero() {
		return false
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return findCaller(s.byTrace.first(id), callee, nil, s.now()).rule != nil
}

// ExpectsUnreadCalls reports whether some arrival could be charged now.
func (g *Guard) ExpectsUnreadCalls() bool {
	return g.sightings.now() < time.Duration(g.sightings.expectUntil.Load())
}

var spareURLs = sync.Pool{New: func() any { return new([]byte) }}

func (g *Guard) chargeArrival(call unreadCall, callee *binding, a *Arrival) Decision {
	charge := limiter.Charge{
		Function: call.from.Function, Trace: a.Trace, Counter: call.from.counter(call.rule),
		Limits: call.rule.Budget, Except: Total,
	}
	buffer, path := spareURLs.Get().(*[]byte), pathOf(a.Target)
	defer spareURLs.Put(buffer)
	*buffer = append(append((*buffer)[:0], call.origin...), path[:min(len(path), callgraph.MaxURLLen)]...)
	url := *buffer
	d := Decision{Function: call.from.Function, Trace: a.Trace}
	value := g.valueOf(call.from, call.rule, call.rule.Group(url), a.Fields)
	value.apply(&d, &charge)
	g.charge(&d, &charge, request{
		from: call.from, rule: call.rule, url: url, value: value, callee: callee.Function, unstoppable: !a.Held,
	})
	return d
}

// arrive returns the unread call that an arrival is, which the caller must
// charge and then settle. Any other arrival is noted here, and if it is a call
// that was read as it left, the answer says whose.
func (s *sightings) arrive(callee *binding, a *Arrival, at address) (unreadCall, callgraph.Answer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now, first := s.now(), s.byTrace.first(a.Trace)
	call := findCaller(first, callee, a.Host, now)
	fromSidecar := a.Local && takeFromSidecar(first, callee, a.Port, at)

	var answer callgraph.Answer
	if sender, exact := claimReadCall(first, callee, call, at, now); sender != nil {
		if exact {
			answer = callgraph.Answer{Caller: sender.party.function, Callee: callee.Function, Leaf: at.leaf}
		}
		// A gateway that ends TLS sends traces on that it was not seen to receive.
		if exact && call.rule != nil && !sender.received() {
			answer.Origin = call.from.Function
		}
	} else if call.rule != nil && !fromSidecar {
		return call, answer
	}
	s.receive(callee, a, at, now)
	return unreadCall{}, answer
}

// settle notes what became of an unread call. One that was refused never
// reached its callee, which therefore cannot send its trace on.
func (s *sightings) settle(caller, callee *binding, a *Arrival, at address, delivered bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if seen := s.find(caller.party, a.Trace); seen != nil {
		s.promote(seen)
	}
	if !delivered {
		return
	}
	if seen := s.receive(callee, a, at, s.now()); seen != nil {
		seen.paidFor = min(seen.paidFor+1, maxPending)
		s.promote(seen)
	}
}

// receive notes that a function has received a trace. It returns nil if the
// function ignores arrivals, or has gone.
func (s *sightings) receive(callee *binding, a *Arrival, at address, now time.Duration) *sighting {
	if callee.Policy.IgnoreArrivals {
		return nil
	}
	seen := s.touch(callee.party, a.Trace, now)
	if seen == nil {
		return nil
	}
	s.byTrace.moveFirst(seen)
	s.turn++
	p := callee.party
	if !seen.received() || now-seen.receivedAt >= p.longestTTL {
		seen.firstTurn = s.turn
	}
	seen.lastTurn, seen.receivedAt = s.turn, now
	p.hasReceived, p.receivedAt = true, now
	if seen.address != at {
		seen.address, seen.paidFor = at, 0
	}
	if !a.Local {
		seen.entry, seen.entryPort, seen.entered = callee.source, a.Port, min(seen.entered+1, maxPending)
	}
	if p.sentTurn > seen.firstTurn {
		s.expect(now + p.longestTTL)
	}
	return seen
}

// findCaller returns the last function to receive a trace, of those that could
// have sent it on to callee unread. first heads the trace's sightings.
func findCaller(first *sighting, callee *binding, host []byte, now time.Duration) unreadCall {
	if callee.Policy.IgnoreArrivals {
		return unreadCall{}
	}
	for seen := first; seen != nil; seen = seen.sibling {
		if !seen.received() || seen.party.sentTurn < seen.firstTurn {
			continue
		}
		if call := seen.callTo(callee, host, now); call.rule != nil {
			return call
		}
	}
	return unreadCall{}
}

// callTo picks among the hosts that the function has sent to since it received
// the trace: the one that the arrival names, or else the latest.
func (seen *sighting) callTo(callee *binding, named []byte, now time.Duration) (call unreadCall) {
	var latest uint64
	for _, host := range seen.party.hosts {
		if host.turn < seen.firstTurn {
			continue
		}
		from, rule := host.match(seen.party)
		if rule == nil || now-seen.receivedAt >= rule.TTL || !sameTenant(from, rule, callee) {
			continue
		}
		if host.isNamedBy(named) {
			return unreadCall{from, rule, host.origin}
		}
		if host.turn > latest {
			call, latest = unreadCall{from, rule, host.origin}, host.turn
		}
	}
	return call
}

func sameTenant(caller *binding, rule *policy.Rule, callee *binding) bool {
	return caller.Scope == callee.Scope || rule.Counter != "" &&
		slices.ContainsFunc(callee.Policy.Rules, func(r policy.Rule) bool { return r.Counter == rule.Counter })
}
