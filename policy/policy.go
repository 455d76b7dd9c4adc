// Package policy reads, validates, matches and watches policy files. It knows
// nothing of the kernel or of sockets.
//
// [Parse] turns one file into a [Policy], which says what is guarded
// ([Policy.Guards]), what is decrypted ([Policy.Inspects]) and which [Rule] a
// request meets ([Policy.Match], on a URL from [AppendURL]). A [Set] holds the
// policies in force, and says which one selects a cgroup or a pod. A [Dir]
// produces a Set from a directory, and another whenever the directory changes.
//
// Policies and Sets are immutable and safe for concurrent use. They carry
// indexes, so they must come from this package and not from a struct literal.
//
// The reader is strict, because a mistake that it let through would be a limit
// silently off. The price is that a file written for a later release, with a
// key that this one does not know, is refused rather than partly applied.
package policy

import (
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Limits of the file format. A file past any of them is an error.
const (
	MaxFileSize = 256 << 10
	MaxRules    = 1000
	MaxListLen  = 1024 // cgroups, ports, CIDRs, hosts, labels and containers
	MaxBudget   = 1_000_000_000
	MinTTL      = time.Millisecond
	MaxTTL      = 30 * 24 * time.Hour

	maxNameLen    = 253
	maxPatternLen = 4096
	// maxPatternSteps bounds a compiled pattern, which repeats can make huge.
	maxPatternSteps = 10_000
)

// Unlimited is the value of a budget that never refuses.
const Unlimited = -1

// A Policy is one valid file, with its defaults applied.
type Policy struct {
	File string
	// Key names the function. When it is empty, each selected cgroup or
	// workload is a function of its own: see [Selection].
	Key string

	// Exactly one of Cgroups and Pods is set. Cgroups holds clean paths or
	// globs that begin with a slash.
	Cgroups  []string
	Pods     *PodSelector
	Priority int

	Observe bool // mode: observe
	Rules   []Rule

	Skip, Only      Destinations
	Inspect         []string // lower-case names, "*.name" and addresses
	ReceivedTraces  bool     // traces: received, or inherited
	InheritedTraces bool     // traces: inherited
	TraceHeaders    []string // in lower case, in the file's order, without repeats
	IgnoreArrivals  bool     // arrivals: ignore
	DenyWhenDown    bool     // onAgentDown: deny

	matcher       matcher
	selectorLines []int // one for each of Cgroups, or one for Pods
	inspectLine   int
}

// A PodSelector selects the containers that meet all of its conditions.
type PodSelector struct {
	Namespace  string // a name or a glob; "*" when the file gives none
	Labels     map[string]string
	Containers []string // empty: all but the proxies of meshes and of Knative
	KeyLabel   string
}

// Destinations is a skip or an only list. Both slices are sorted and free of
// repeats, and the prefixes are masked and unmapped.
type Destinations struct {
	Ports []uint16
	CIDRs []netip.Prefix
}

// A Rule gives the budgets of the requests whose URL it matches.
type Rule struct {
	Matches string
	TTL     time.Duration
	Counter string // empty: the default, [Selection.Scope]
	Budget  Budget
	Per     Per
	Line    int

	pattern *groupPattern // Matches, kept only for Per.Group
}

// Per says what splits a rule's global, total and concurrent budgets. At most
// one field is set, and the zero Per splits nothing.
type Per struct {
	Header  string // a request header's name, in lower case
	Baggage string // a key of the W3C baggage header
	Group   string // a named group that [Rule.Matches] is known to have
}

// A Budget holds a rule's limits. Each is 0 or more, or [Unlimited].
type Budget struct {
	Local    int64 // per trace and window
	Global   int64 // untraced, per function and window
	Total    int64 // traced or not, per function and window
	Lifetime int64 // per trace, with no reset
	// Concurrent is the most calls of a function, on one node, that may wait
	// for their response's head. It has no window.
	Concurrent int64
}

// An Error is a fault in a policy file. Its message says how to fix it.
type Error struct {
	File    string `json:"file"`
	Line    int    `json:"line,omitempty"` // 0: the file as a whole
	Message string `json:"message"`
}

func (e *Error) Error() string {
	if e.Line == 0 {
		return e.File + ": " + e.Message
	}
	return e.File + ":" + strconv.Itoa(e.Line) + ": " + e.Message
}

// SelectorLine returns the line of the file on which cgroup or pods begins.
func (p *Policy) SelectorLine() int { return p.selectorLines[0] }

// Match returns the first rule whose pattern is found in url, or nil. It does
// not allocate.
func (p *Policy) Match(url []byte) *Rule {
	rule, _ := p.ruleAt(p.matcher.first(url, func(pattern *regexp.Regexp, _ int) (found, done bool) {
		return pattern.Match(url), true
	}))
	return rule
}

// Splits reports whether some rule has a "per".
func (p *Policy) Splits() bool {
	return slices.ContainsFunc(p.Rules, func(r Rule) bool { return r.Per != Per{} })
}

// Guards reports whether a connection to dst is guarded.
func (p *Policy) Guards(dst netip.AddrPort) bool {
	addr := dst.Addr().Unmap().WithZone("")
	holdsAddr := func(prefix netip.Prefix) bool { return prefix.Contains(addr) }
	return p.GuardsPort(dst.Port()) && !slices.ContainsFunc(p.Skip.CIDRs, holdsAddr) &&
		(len(p.Only.CIDRs) == 0 || slices.ContainsFunc(p.Only.CIDRs, holdsAddr))
}

// GuardsPort is the half of [Policy.Guards] that looks at the port.
func (p *Policy) GuardsPort(port uint16) bool {
	return !slices.Contains(p.Skip.Ports, port) && (len(p.Only.Ports) == 0 || slices.Contains(p.Only.Ports, port))
}

// Inspects reports whether tls.inspect covers host, a name or an address with
// no port. "*.example.com" covers every name below example.com, at any depth,
// but not example.com itself.
func (p *Policy) Inspects(host string) bool {
	if len(p.Inspect) == 0 {
		return false
	}
	host = canonicalHost(host)
	return slices.ContainsFunc(p.Inspect, func(pattern string) bool {
		if suffix, ok := strings.CutPrefix(pattern, "*"); ok {
			return len(host) > len(suffix) && strings.HasSuffix(host, suffix)
		}
		return host == pattern
	})
}

func canonicalHost(host string) string {
	if addr, err := netip.ParseAddr(strings.Trim(host, "[]")); err == nil {
		return addr.Unmap().String()
	}
	return strings.TrimSuffix(strings.ToLower(host), ".")
}
