// Package limiter counts requests against budgets. It knows nothing of HTTP.
//
// A [Charge] is one request. If it has a trace it is counted against that
// trace's Local and Lifetime budgets, otherwise against its function's Global
// budget, and in both cases against its function's Total. It is counted against
// all of them or none. A window opens at its first charge and lasts the
// counter's TTL; a refusal neither counts nor extends it.
//
// A trace's lifetime count is forgotten after a TTL with no request. The time
// that a refusal tells a caller to wait is not such silence, or a loop that
// obeys Retry-After would come back just after it had been forgotten: see
// [Counter.Hold].
//
// Observed charges are counted apart. They see what enforced charges have
// spent, as they would if they were enforced too, but never the other way round.
//
// [Table] holds the counts of one node. One mutex guards it: a charge holds it
// for well under a microsecond, and in return all-or-none and the bound on
// traces are exact. Package store shares the counts between nodes.
package limiter

import (
	"time"

	"egress-guard/policy"
	"egress-guard/userspace/wire/trace"
)

// Budget names one of a rule's limits. The zero value names none.
type Budget uint8

// The budgets. Their numbers pass between releases in a hand-over.
const (
	Local Budget = iota + 1
	Global
	Total
	Lifetime

	// Budgets is the length of an array indexed by Budget.
	Budgets = int(Lifetime) + 1

	// Concurrent has no window, so no Limiter counts it, and an array of length Budgets has
	// no element for it.
	Concurrent = Lifetime + 1
	// Blocked is no limit of a rule. It stands for an operator's block in a refusal.
	Blocked = Concurrent + 1
	// Matching is no limit of a rule either. It stands for a URL that took too long to
	// match.
	Matching = Blocked + 1
)

// String returns the budget's key in a policy file.
func (b Budget) String() string {
	return [...]string{"", "local", "global", "total", "lifetime", "concurrent", "blocked", "matching"}[b]
}

// A Counter says which rules share counts: those with equal Counters.
type Counter struct {
	// Name is the rule's counter, or empty for the default one.
	Name string
	// Scope keeps tenants' traces apart under the default counter. It does not
	// split a named counter, nor a function's own budgets.
	Scope string
	// Value splits a function's own budgets, under a rule with "per".
	Value   string
	TTL     time.Duration
	Observe bool
}

// ForTraces returns c without what does not bear on a trace's counts.
func (c Counter) ForTraces() Counter {
	c.Value = ""
	if c.Name != "" {
		c.Scope = ""
	}
	return c
}

// ForFunctions returns c without what does not bear on a function's counts.
func (c Counter) ForFunctions() Counter {
	c.Scope = ""
	return c
}

// Enforced returns the counter whose counts an observing c sees beside its own.
func (c Counter) Enforced() Counter {
	c.Observe = false
	return c
}

// Hold returns how long a trace is remembered after a request. If that request
// was told to wait, under a rule with a lifetime budget, the TTL of silence
// starts after the longest wait: a window, and the second by which Retry-After
// is rounded up.
func (c Counter) Hold(waiting bool) time.Duration {
	if waiting {
		return 2*c.TTL + time.Second
	}
	return c.TTL
}

// A Charge is one request, and the limits of the rule that it matched.
type Charge struct {
	Function string
	Trace    trace.ID // zero: untraced
	Counter  Counter
	Limits   policy.Budget
	// Except is a budget that the charge neither meets nor counts against: none,
	// Total, or for an untraced charge Global.
	Except Budget
}

// Limit returns the charge's limit for b, which may be [policy.Unlimited].
func (c *Charge) Limit(b Budget) int64 {
	if b == c.Except {
		return policy.Unlimited
	}
	return [...]int64{policy.Unlimited, c.Limits.Local, c.Limits.Global, c.Limits.Total, c.Limits.Lifetime, c.Limits.Concurrent}[b]
}

// Exceeds reports whether one more request is too many for b, after used.
func (c *Charge) Exceeds(b Budget, used int64) bool {
	limit := c.Limit(b)
	return limit != policy.Unlimited && used >= limit
}

// A Verdict is the answer to a Charge.
type Verdict struct {
	Allowed bool
	// Spent is the budget that refused. Of several, it is Lifetime, or else the
	// one that resets last, so that a retry after RetryAfter can succeed.
	Spent Budget
	// RetryAfter is positive in a refusal, unless Spent is Lifetime.
	RetryAfter time.Duration
	// First marks the first refusal by that budget in its window.
	First bool
	// Overflow says that the trace found no room, and was charged as untraced.
	Overflow bool
	// Demand is how many requests have come to each budget in its window, this
	// one and refused ones included. It is 0 for a budget that did not apply.
	Demand [Budgets]int64
	// Reset is the time left in the trace's window, or 0 if untraced.
	Reset time.Duration
}

// A Limiter decides charges. It is safe for concurrent use, and cannot fail.
type Limiter interface {
	Charge(Charge) Verdict
}

// Shared is what a store of cluster-wide counts made of a charge.
type Shared struct {
	// Spent and RetryAfter are as in Verdict, and zero if the store admitted it.
	Spent      Budget
	RetryAfter time.Duration
	// Used is each budget's count after the charge.
	Used [Budgets]int64
	// Ends is the earliest that each window may end, or zero if unknown.
	Ends [Budgets]time.Time
}

// A ClosedWindow tells how much of a limited budget one window wanted.
type ClosedWindow struct {
	Function      string // for a trace, the last function that used it
	Budget        Budget
	Demand, Limit int64
}
