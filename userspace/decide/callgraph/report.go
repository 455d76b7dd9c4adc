package callgraph

import (
	"fmt"
	"strings"
	"time"

	"egress-guard/userspace/wire/trace"
)

// A Report describes one trace. Its URLs are plain ASCII, without queries.
type Report struct {
	Trace trace.ID
	// Summary names functions and hosts but no paths, so it is fit for a log.
	Summary string
	Shape   Shape
	// Paths are those that a cycle goes round, unless all are the root.
	Paths []string
	// Inferred says that names or the order of calls were used to tell who
	// answered a call, rather than its arrival or a listening socket.
	Inferred bool

	// Requests counts those over budget too. Unlisted of them are in no step:
	// they were made on another node, or too long ago, or to too many hosts.
	Requests int64
	Unlisted int64
	// Limit is the budget that the last call was held against; -1 if none.
	Limit int64
	Steps []Step

	Stop     *Stop
	LastCall time.Time
	ResetsAt time.Time
}

// A Step is the calls of one function to one URL.
type Step struct {
	Function string
	// URL ends in "*" if it stands for several.
	URL string
	// Callee is the function of this trace that answers at URL, if any does.
	Callee     string
	Requests   int64
	OverBudget int64
}

// A Stop is the call at which a trace went over budget.
type Stop struct {
	Function string
	URL      string
	Budget   string
	Limit    int64
	// Observed says that the call was forwarded all the same.
	Observed bool
	Time     time.Time
	// RetryAt is zero for a lifetime budget.
	RetryAt time.Time
}

// Shape is the pattern that most of a trace's calls make.
type Shape string

// The shapes.
const (
	Cycle  Shape = "cycle"   // calls come back to a function that led to them
	FanOut Shape = "fan-out" // a function makes many calls, which do not come back
	Line   Shape = "line"    // no function makes more than one call
)

func (r *record) report(listens Listens) Report {
	report := Report{
		Trace: r.id, Requests: r.requests, Unlisted: r.requests - r.listed, Limit: r.limit,
		Stop: r.stop, LastCall: r.last, ResetsAt: r.resets,
	}
	var callees []string
	callees, report.Inferred = findCallees(r.steps, listens)
	for i, s := range r.steps {
		url := escape(s.target)
		if s.merged {
			url += "*"
		}
		report.Steps = append(report.Steps, Step{s.source.Function, url, callees[i], s.requests, s.over})
	}
	report.summarise(r.steps)
	// Callees are whole functions, so the shape had to be found among those.
	for i, s := range r.steps {
		report.Steps[i].Function = s.name
	}
	return report
}

// Host returns the host and port of a normalised URL, in printable ASCII.
func Host(url []byte) string {
	_, host, _ := splitURL(escape(string(targetOf(url))))
	return host
}

func splitURL(url string) (scheme, authority, path string) {
	scheme, rest, _ := strings.Cut(url, "://")
	authority, path, _ = strings.Cut(rest, "/")
	return scheme, authority, path
}

// escape percent-encodes all but printable ASCII.
func escape(url string) string {
	var out strings.Builder
	for _, c := range []byte(url) {
		if ' ' < c && c <= '~' {
			out.WriteByte(c)
		} else {
			fmt.Fprintf(&out, "%%%02X", c)
		}
	}
	return out.String()
}
