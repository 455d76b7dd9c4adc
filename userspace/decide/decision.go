package decide

import (
	"encoding/json"
	"strconv"
	"time"

	"egress-guard/userspace/limiter"
	"egress-guard/userspace/wire/trace"
)

// Outcome is what becomes of a request. The zero Outcome does not forward it.
type Outcome uint8

// The outcomes.
const (
	Refused     Outcome = iota // over budget
	Allowed                    // within budget
	WouldRefuse                // over budget, but the policy only observes
	Unmatched                  // no rule matched, so it was not charged

	outcomes = int(Unmatched) + 1
)

// String returns the outcome's label in metrics.
func (o Outcome) String() string {
	return [outcomes]string{"refused", "allowed", "would_refuse", "unmatched"}[o]
}

// Budget names one of a rule's limits.
type Budget = limiter.Budget

// The budgets.
const (
	Local      = limiter.Local
	Global     = limiter.Global
	Total      = limiter.Total
	Lifetime   = limiter.Lifetime
	Concurrent = limiter.Concurrent
	Blocked    = limiter.Blocked
	Matching   = limiter.Matching
)

// A Decision is the fate of one request, with its reason.
type Decision struct {
	Outcome Outcome
	// Budget and Limit say what was spent, if the request was over budget.
	Budget Budget
	Limit  int64
	// RetryAfter is the time until Budget resets; a lifetime budget has none.
	RetryAfter time.Duration
	// Function is the function's key, or key/value under a rule with "per".
	Function string
	// Trace is the id that the request carried, however it was charged. If Inherited,
	// it carried none, and was charged to this one, which its function was serving.
	Trace     trace.ID
	Inherited bool
	// MadeUp says that the request was charged as untraced because its trace
	// never reached the function; Overflow, because the table had no room for it.
	MadeUp, Overflow bool
	// TraceRequests is the number of requests in the trace's window so far, this
	// one and refused ones included, and TraceReset the time left in it. Both are
	// 0 unless the request was charged to its trace.
	TraceRequests int64
	TraceReset    time.Duration
	// Place must be returned once the request has its response's head, or never will.
	// A request that is not forwarded has none.
	Place Place
}

// Forward reports whether the request goes upstream.
func (d Decision) Forward() bool { return d.Outcome != Refused }

// RetryAfterSeconds returns the value of Retry-After, or 0 for no such field.
func (d Decision) RetryAfterSeconds() int { return int(roundUp(d.RetryAfter, time.Second)) }

// RetryAfterMillis returns the wait in milliseconds, or 0 if waiting is no use.
func (d Decision) RetryAfterMillis() int64 { return roundUp(d.RetryAfter, time.Millisecond) }

func roundUp(d, unit time.Duration) int64 { return int64((d + unit - 1) / unit) }

// Detail explains a refusal to the function's developer.
func (d Decision) Detail() string {
	return string(d.appendDetail(nil, func(dst []byte, s string) []byte { return append(dst, s...) }))
}

// appendDetail leaves the function's name, the only text that is not ours, to
// appendName.
func (d *Decision) appendDetail(dst []byte, appendName func([]byte, string) []byte) []byte {
	if d.Budget == Blocked {
		return append(appendName(append(dst, "An operator has blocked function "...), d.Function), '.')
	}
	if d.Budget == Matching {
		dst = appendName(append(dst, "The URL could not be matched in time against the rules of function "...), d.Function)
		return append(dst, ". Send shorter URLs or fewer at once, or make the patterns simpler."...)
	}
	dst = append(dst, "Rate limit exceeded for "...)
	switch d.Budget {
	case Local, Lifetime:
		dst = d.Trace.AppendHex(append(dst, "trace "...))
	case Global:
		dst = appendName(append(dst, "untraced requests of function "...), d.Function)
	default:
		dst = appendName(append(dst, "function "...), d.Function)
	}
	switch {
	case d.Budget == Lifetime:
		return append(dst, ". Its lifetime budget is spent: do not retry."...)
	case d.Budget == Concurrent:
		dst = append(dst, ". Too many of its calls are waiting for a response"...)
	case d.Budget == Global && d.MadeUp:
		dst = d.Trace.AppendHex(append(dst, ". Trace "...))
		dst = append(dst, " counts as untraced because the function made up its id: it was not received"+
			" in any inbound request. Pass on the traceparent of the request being served"...)
	case d.Budget == Global && d.Overflow:
		dst = d.Trace.AppendHex(append(dst, ". Trace "...))
		dst = append(dst, " counts as untraced because the function has filled its share of --max-traces"...)
	}
	dst = strconv.AppendInt(append(dst, ". Retry after "...), d.RetryAfterMillis(), 10)
	return append(dst, "ms."...)
}

// AppendProblem appends the body of a refusal, of type application/problem+json.
// A loop is refused at full speed, so this does not allocate for ordinary names.
func (d Decision) AppendProblem(dst []byte) []byte {
	dst = append(dst, `{"title":"Too Many Requests","status":429,"name":"RateLimitError","detail":"`...)
	dst = append(d.appendDetail(dst, appendEscaped), '"')
	if d.RetryAfter > 0 {
		dst = strconv.AppendInt(append(dst, `,"retryAfterMs":`...), d.RetryAfterMillis(), 10)
	}
	dst = append(append(dst, `,"budget":"`...), d.Budget.String()...)
	dst = strconv.AppendInt(append(dst, `","limit":`...), d.Limit, 10)
	dst = appendEscaped(append(dst, `,"function":"`...), d.Function)
	if !d.Trace.IsZero() {
		dst = d.Trace.AppendHex(append(dst, `","traceId":"`...))
	}
	return append(dst, `"}`...)
}

// appendEscaped appends s as the inside of a JSON string.
func appendEscaped(dst []byte, s string) []byte {
	for _, c := range []byte(s) {
		if c < ' ' || c > '~' || c == '"' || c == '\\' {
			quoted, _ := json.Marshal(s) // a string always marshals
			return append(dst, quoted[1:len(quoted)-1]...)
		}
	}
	return append(dst, s...)
}
