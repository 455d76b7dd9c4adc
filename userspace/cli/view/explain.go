package view

import (
	"cmp"
	"fmt"
	"io"
	"net/netip"
	"net/url"
	"strconv"
	"strings"

	"egress-guard/policy"
)

// Explain shows what each of a function's policies would make of a request.
func Explain(w io.Writer, function string, policies []*policy.Policy, target *url.URL) error {
	var p page
	for i, each := range policies {
		if i > 0 {
			p.row()
		}
		p.row("Function:", function)
		p.row("Policy:", each.File)
		explainRequest(&p, each, target)
	}
	return p.writeTo(w)
}

func explainRequest(p *page, pol *policy.Policy, target *url.URL) {
	hidden := target.Scheme == "https" && !pol.Inspects(target.Hostname())
	path := target.RequestURI()
	if hidden {
		path = "/"
	}
	matched := policy.AppendURL(nil, target.Scheme, []byte(target.Host), []byte(path))
	p.row("Matched as:", string(matched))

	guarded, certain := guards(pol, target)
	if !guarded {
		p.row("Result:", "not charged: skip or only keeps this destination from the agent")
		return
	}
	if !certain {
		p.row("Guarded:", "only if the host's address passes skip.cidrs and only.cidrs")
	}
	if hidden {
		p.row("HTTPS:", "the host is not in tls.inspect, so each connection counts once, as untraced")
	}
	// Whether a call can be charged to its trace, as it leaves or as it arrives.
	traced := !hidden || !pol.IgnoreArrivals
	rule := pol.Match(matched)
	if rule == nil {
		p.row("Result:", "no rule matches: forwarded and not charged")
		return
	}

	p.row("Rule:", fmt.Sprintf("%s (line %d)", rule.Matches, rule.Line))
	p.row("Window:", rule.TTL)
	p.row("Counter:", cmp.Or(rule.Counter, "the default"))
	for _, b := range []struct {
		name, scope string
		limit       int64
		shown       bool
	}{
		{"local", "per trace and window", rule.Budget.Local, traced},
		{"global", "untraced, per function and window", rule.Budget.Global, true},
		{"total", "per function and window", rule.Budget.Total, rule.Budget.Total != policy.Unlimited},
		{"lifetime", "per trace, with no reset", rule.Budget.Lifetime, traced && rule.Budget.Lifetime != policy.Unlimited},
		{"concurrent", "waiting for a response, per function and node", rule.Budget.Concurrent, rule.Budget.Concurrent != policy.Unlimited},
	} {
		if b.shown {
			p.row("Budget:", b.name+" "+limitText(b.limit)+" ("+b.scope+")")
		}
	}
	if rule.Per != (policy.Per{}) {
		p.row("Per:", explainPer(rule, matched, hidden))
	}
	switch {
	case hidden && traced:
		p.row("Arrivals:", "a traced call counts against local and lifetime when it reaches a guarded function")
	case hidden:
		p.row("Arrivals:", "not charged (arrivals: ignore)")
	}
	if pol.ReceivedTraces && !hidden {
		p.row("Traces:", "a trace id that the function did not receive counts as untraced")
	}
	if pol.InheritedTraces {
		p.row("Inherited:", "a call that shows no trace counts against a trace that the function is serving")
	}
	if len(pol.TraceHeaders) > 0 && traced {
		p.row("Trace from:", "traceparent, then "+strings.Join(pol.TraceHeaders, ", then "))
	}
	switch {
	case pol.Observe:
		p.row("Over budget:", "reported and forwarded (mode: observe)")
	case hidden && traced:
		p.row("Over budget:", "a connection is refused with the TLS alert access_denied, and an arrival with 429")
	case hidden:
		p.row("Over budget:", "refused with the TLS alert access_denied")
	default:
		p.row("Over budget:", "refused with 429")
	}
}

// explainPer says whose global, total and concurrent budgets a request spends.
func explainPer(rule *policy.Rule, matched []byte, hidden bool) string {
	const split, shared = "global, total and concurrent are counted apart for each value of the ", "it shares one count with all requests that have no value"
	switch per := rule.Per; {
	case per.Group != "":
		value := rule.Group(matched)
		if len(value) == 0 {
			return fmt.Sprintf("the group %s is empty here, so %s", per.Group, shared)
		}
		return fmt.Sprintf("%s, here %q", split+"group "+per.Group, value)
	case hidden:
		return "no header of this connection can be read, so " + shared
	case per.Header != "":
		return split + "header " + per.Header
	default:
		return split + "baggage key " + per.Baggage
	}
}

// guards judges a host that is a name by its port alone: nothing is looked up.
func guards(pol *policy.Policy, target *url.URL) (guarded, certain bool) {
	port, _ := strconv.ParseUint(cmp.Or(target.Port(), map[string]string{"http": "80", "https": "443"}[target.Scheme]), 10, 16)
	if addr, err := netip.ParseAddr(target.Hostname()); err == nil {
		return pol.Guards(netip.AddrPortFrom(addr, uint16(port))), true
	}
	return pol.GuardsPort(uint16(port)), len(pol.Skip.CIDRs)+len(pol.Only.CIDRs) == 0
}
