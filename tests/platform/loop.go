package platform

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"time"

	"egress-guard/tests/rig"
)

// A Shape says what a function does with each request of a loop.
type Shape string

// The shapes.
const (
	Waiting    Shape = "waiting"    // It makes one call, and then answers.
	Background Shape = "background" // It answers, and then makes one call.
	Doubling   Shape = "doubling"   // It answers, and then makes two calls at once.
)

// Loop describes calls that go round some functions, set off by one request of a
// user. Whatever the guard does, a loop ends after Hops or after [rig.Patience].
type Loop struct {
	// Through names the functions. Each calls the next, and the last calls the first.
	Through []string
	Shape   Shape
	Over    Transport
	// Trace is that of the user's request.
	Trace rig.Trace
	// Hops is the longest chain of calls. The default allows about 120 calls in all.
	Hops int
	// Padding adds so many bytes to the body of each call.
	Padding int
	// Pause is how long a Deno function works before its calls.
	Pause time.Duration
}

// An order is the body of each request of a loop. A function that gets one with
// hops left sends width orders on, each with the route turned by one and a digit
// added to the id. Once they are answered it prints a report.
type order struct {
	ID       string    `json:"id"`
	Route    []string  `json:"route"`
	Gateway  Transport `json:"gateway"`
	Wait     bool      `json:"wait"`
	Width    int       `json:"width"`
	Pad      int       `json:"pad"`
	Pause    int64     `json:"pause"` // in milliseconds
	Hops     int       `json:"hops"`
	Deadline int64     `json:"deadline"` // in Unix milliseconds
}

// A report is a line of a function's output, about one order.
type report struct {
	ID    string
	Calls []Call
}

// reports has all that the functions have printed.
type reports struct {
	byID map[string]report
	read map[*instance]int // bytes of output
}

func newReports() *reports { return &reports{map[string]report{}, map[*instance]int{}} }

// Run sets a loop off, and waits until none of its calls is left.
func (p *Platform) Run(loop Loop) Outcome {
	p.t.Helper()
	return p.Begin(loop)()
}

// Begin sets a loop off, and returns once the user has been answered. wait does
// the rest of Run.
func (p *Platform) Begin(loop Loop) (wait func() Outcome) {
	p.t.Helper()
	first := order{
		ID: rand.Text() + "-", Route: loop.Through, Gateway: loop.Over, Wait: loop.Shape == Waiting,
		Width: 1, Hops: cmp.Or(loop.Hops, 120), Pad: loop.Padding, Pause: loop.Pause.Milliseconds(),
		Deadline: time.Now().Add(rig.Patience).UnixMilli(),
	}
	if loop.Shape == Doubling {
		first.Width, first.Hops = 2, cmp.Or(loop.Hops, 6)
	}
	body, err := json.Marshal(first)
	rig.Check(p.t, err)
	reply, err := p.User().post(loop.Through[0], loop.Trace, body)
	rig.Check(p.t, err)
	if reply.Status != http.StatusOK {
		p.t.Fatalf("the user's own request: %d %s", reply.Status, reply.Body)
	}
	return func() Outcome { return p.await(first) }
}

func (p *Platform) await(first order) (outcome Outcome) {
	p.t.Helper()
	rig.Await(p.t, "the order that the loop still waits for", func() string {
		p.collectReports()
		outcome = Outcome{}
		return p.follow(first, 0, first.ID, &outcome)
	}, "")
	return outcome
}

// follow adds to outcome the calls of the order with this id, which is so many
// hops from the first, and all that they led to. It returns the id of an order
// that has no report yet, if there is one.
func (p *Platform) follow(first order, hops int, id string, outcome *Outcome) (pending string) {
	done, found := p.reports.byID[id]
	if !found {
		return id
	}
	outcome.RanOut = outcome.RanOut || hops == first.Hops
	for branch, call := range done.Calls {
		next := fmt.Sprint(id, branch)
		call.Caller = first.Route[hops%len(first.Route)]
		_, call.Arrived = p.reports.byID[next]
		outcome.Calls = append(outcome.Calls, call)
		if call.Status == http.StatusOK {
			pending = cmp.Or(pending, p.follow(first, hops+1, next, outcome))
		}
	}
	return pending
}

func (p *Platform) collectReports() {
	p.t.Helper()
	for _, f := range p.instances {
		for line := range strings.Lines(f.process.Stdout()[p.reports.read[f]:]) {
			if !strings.HasSuffix(line, "\n") {
				break
			}
			p.reports.read[f] += len(line)
			var done report
			if err := json.Unmarshal([]byte(line), &done); err != nil {
				p.t.Fatalf("%s printed %q: %v", f.Name, line, err)
			}
			if _, again := p.reports.byID[done.ID]; again {
				p.t.Errorf("%s got the order %s twice", f.Name, done.ID)
			}
			p.reports.byID[done.ID] = done
		}
	}
}
