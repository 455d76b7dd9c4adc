package decide

import (
	"slices"
	"sync"
	"sync/atomic"

	"egress-guard/policy"
	"egress-guard/userspace/decide/callgraph"
	"egress-guard/userspace/limiter"
	"egress-guard/userspace/wire/header"
	"egress-guard/userspace/wire/trace"
)

// A Caller stands for one cgroup that connections come from. Its methods are
// safe for concurrent use.
type Caller struct {
	guard   *Guard
	cgroup  string
	binding atomic.Pointer[binding]

	mu       sync.Mutex // orders Bind and the changes below
	reserved int64      // of the function's allowance
	held     int        // of the node's memory
}

type binding struct {
	policy.Selection
	// function is the caller's own, and is never reported, while no policy
	// selects it.
	function      *function
	limitsWaiting bool // some rule has a concurrent budget
	source        *callgraph.Source
	party         *party
}

func (b *binding) counter(rule *policy.Rule) limiter.Counter {
	return limiter.Counter{Name: rule.Counter, Scope: b.Scope, TTL: rule.TTL, Observe: b.Policy.Observe}
}

// NewCaller returns the Caller of a cgroup. Until bound, it charges nothing.
func (g *Guard) NewCaller(cgroup string) *Caller {
	c := &Caller{guard: g, cgroup: cgroup}
	c.binding.Store(&binding{function: newFunction("")})
	return c
}

// Bind puts the caller under a policy, from its next request on. The zero
// Selection unbinds it, which must be done when its cgroup has gone.
func (c *Caller) Bind(s policy.Selection) {
	c.mu.Lock()
	defer c.mu.Unlock()
	next := &binding{}
	if s.Policy == nil {
		next.function = newFunction("")
	} else {
		next.Selection, next.function = s, c.guard.acquire(s.Function)
		next.source = &callgraph.Source{Function: s.Function, Cgroup: c.cgroup}
		if s.Policy.Splits() {
			next.function.splits.Store(true)
		}
		next.limitsWaiting = slices.ContainsFunc(s.Policy.Rules, func(r policy.Rule) bool {
			return r.Budget.Concurrent != policy.Unlimited
		})
		c.guard.sightings.join(next)
	}
	old := c.binding.Swap(next)
	c.moveMemory(old.function, next.function)
	if old.Policy != nil {
		c.guard.release(old.function)
		c.guard.sightings.part(old.party)
	}
}

// Function returns the name of the caller's function, or "" if it is unbound.
func (c *Caller) Function() string { return c.binding.Load().Function }

// Inspects reports whether the caller's HTTPS requests to host are to be read.
func (c *Caller) Inspects(host string) bool {
	p := c.binding.Load().Policy
	return p != nil && p.Inspects(host)
}

// Enforces reports whether a request to the normalised URL could be refused: a
// rule matches it, and the policy does more than observe, or else the function is
// blocked. It counts nothing.
func (c *Caller) Enforces(url []byte) bool {
	b := c.binding.Load()
	if b.Policy == nil {
		return false
	}
	return c.guard.blockOf(b.Function) != nil || !b.Policy.Observe && c.Match(url).mayHaveRule()
}

// MayWait reports whether deciding a request with this trace may have to wait for
// something other than the CPU.
func (c *Caller) MayWait(id trace.ID) bool {
	p := c.binding.Load().Policy
	return p != nil && (c.guard.options.Remote || p.InheritedTraces || p.ReceivedTraces && !id.IsZero())
}

// TraceOf returns the trace of a request that the caller sends or receives: parent,
// which its traceparent names, or else what one of the policy's traceHeaders does.
func (c *Caller) TraceOf(parent trace.ID, fields header.Fields) trace.ID {
	p := c.binding.Load().Policy
	if p == nil || !parent.IsZero() {
		return parent
	}
	return trace.From(fields, p.TraceHeaders)
}

// ReadsFields reports whether deciding a request with this trace may look at its fields:
// to find the value of a rule's "per", or to tell why it has no trace.
func (c *Caller) ReadsFields(id trace.ID) bool {
	return id.IsZero() || c.binding.Load().function.splits.Load()
}

// DecideRequest charges one request, given its normalised URL and its trace, which is
// zero if it has none. It may block on the shared store, up to its deadline.
func (c *Caller) DecideRequest(url []byte, id trace.ID, fields header.Fields) Decision {
	return c.Match(url).DecideRequest(url, id, fields)
}

// DecideUnread charges a new TLS connection that is not inspected. It takes no place.
// Instead isOpen may be asked, at any later time and from any goroutine, whether the
// connection is still open, and must answer at once.
func (c *Caller) DecideUnread(url []byte, isOpen func() bool) Decision {
	return c.Match(url).DecideUnread(url, isOpen)
}

// DecideRequest is [Caller.DecideRequest] for the URL that has been matched.
func (m Match) DecideRequest(url []byte, id trace.ID, fields header.Fields) Decision {
	return m.decide(url, id, fields, nil)
}

// DecideUnread is [Caller.DecideUnread] for the URL that has been matched.
func (m Match) DecideUnread(url []byte, isOpen func() bool) Decision {
	return m.decide(url, trace.ID{}, header.Fields{}, isOpen)
}

func (m Match) decide(url []byte, id trace.ID, fields header.Fields, isOpen func() bool) Decision {
	c, b, rule := m.caller, m.from, m.rule
	if tell := c.guard.options.OnRequest; tell != nil {
		tell()
	}
	d := Decision{Outcome: Unmatched, Function: b.Function, Trace: id}
	if m.gaveUp {
		if !c.guard.refuseBlocked(&d, request{from: b, url: url}) {
			m.refuseUnmatched(&d)
		}
		return d
	}
	g, traced := c.guard, b.Policy != nil && !id.IsZero()
	var at address
	var prompt callgraph.Prompt
	var paidFor bool
	if traced {
		at = addressOfURL(url)
		prompt, paidFor = g.sightings.leave(b, rule, id, at)
	}
	if rule == nil {
		if !g.refuseBlocked(&d, request{from: b, url: url}) {
			b.function.requests[Unmatched].Add(1)
		}
		return d
	}

	charge := limiter.Charge{Function: b.Function, Trace: id, Counter: b.counter(rule), Limits: rule.Budget}
	value := g.valueOf(b, rule, m.group.In(url), fields)
	value.apply(&d, &charge)
	switch {
	case paidFor: // its trace was charged on arrival, which leaves only the total
		charge.Trace, charge.Except = trace.ID{}, Global
	case b.Policy.ReceivedTraces && traced && g.options.Received != nil && !g.options.Received.Lookup(b.Function, c.cgroup, id):
		d.MadeUp, charge.Trace = true, trace.ID{}
	case b.Policy.InheritedTraces && !traced:
		charge.Trace = g.inherit(b, charge, url)
		if !charge.Trace.IsZero() {
			d.Trace, d.Inherited = charge.Trace, true
			defer b.function.heirs.charged(charge.Trace)
		}
	}
	g.charge(&d, &charge, request{from: b, rule: rule, url: url, fields: fields, value: value, prompt: prompt, isOpen: isOpen})
	if traced && d.Forward() {
		g.sightings.vouch(b, rule, id, at)
	} else if d.Inherited && isOpen != nil && d.Forward() { // its first call may arrive with that trace
		g.sightings.vouch(b, rule, d.Trace, addressOfURL(url))
	}
	return d
}

// CountConnection counts a connection, once its protocol is known.
func (c *Caller) CountConnection(p Protocol) {
	c.binding.Load().function.connections[p].Add(1)
}

// Protocol is what a connection turned out to speak.
type Protocol uint8

// The protocols.
const (
	HTTP1  Protocol = iota
	HTTP2           // in the clear
	TLS             // not inspected
	Opaque          // neither HTTP nor TLS
	HTTPS1          // inspected
	HTTPS2          // inspected

	protocols = int(HTTPS2) + 1
)

// String returns the protocol's label in metrics.
func (p Protocol) String() string {
	return [protocols]string{"http1", "http2", "tls", "opaque", "https1", "https2"}[p]
}
