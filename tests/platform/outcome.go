package platform

import (
	"encoding/json"
	"fmt"
	"net/http"

	"egress-guard/tests/rig"
)

// Outcome is what the functions of a loop saw. The user's request is not a call.
type Outcome struct {
	Calls []Call
	// RanOut says that some chain of calls went on to the loop's last hop.
	RanOut bool
}

// Call is one call, as its caller saw it.
type Call struct {
	Caller string
	// Status and Body are the response. If there was none, Error says why.
	Status      int
	Body, Error string
	// Arrived says that the callee got the whole request, and acted on it.
	Arrived bool
}

// Refusal is the body of the guard's 429.
type Refusal struct {
	Budget   string
	Limit    int
	Function string
	TraceID  rig.Trace
}

// Refusal returns the guard's refusal of the call, or the zero value if it got none.
func (c Call) Refusal() (refusal Refusal) {
	if c.Status != http.StatusTooManyRequests || json.Unmarshal([]byte(c.Body), &refusal) != nil {
		return Refusal{}
	}
	return refusal
}

// Passed returns how many calls ended in 200.
func (o Outcome) Passed() int { return len(o.Calls) - len(o.Failed()) }

// PassedFrom is Passed for the calls of one function.
func (o Outcome) PassedFrom(caller string) (passed int) {
	for _, call := range o.Calls {
		if call.Caller == caller && call.Status == http.StatusOK {
			passed++
		}
	}
	return passed
}

// Failed returns the calls that did not end in 200.
func (o Outcome) Failed() (failed []Call) {
	for _, call := range o.Calls {
		if call.Status != http.StatusOK {
			failed = append(failed, call)
		}
	}
	return failed
}

// String sums the outcome up for a test's log.
func (o Outcome) String() string {
	failed := o.Failed()
	text := fmt.Sprintf("%d calls passed and %d failed", o.Passed(), len(failed))
	if len(failed) > 0 {
		text += fmt.Sprintf(", the first as %+v", failed[0])
	}
	return text
}
