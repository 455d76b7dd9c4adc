package policy

import (
	"slices"
	"strings"
)

// traceHeaderNames are the headers that traceHeaders may list.
var traceHeaderNames = []string{
	"b3", "x-b3-traceid", "uber-trace-id", "x-amzn-trace-id", "x-cloud-trace-context", "x-datadog-trace-id", "sentry-trace",
}

// readTracing reads the keys that say which trace a request belongs to.
func (p *Policy) readTracing(traces, headers value) {
	switch text := traces.text(); {
	case !traces.present(), text == "any":
	case text == "received":
		p.ReceivedTraces = true
	case text == "inherited":
		p.ReceivedTraces, p.InheritedTraces = true, true
	default:
		traces.fail("traces is %s; write any, received or inherited", quote(text))
	}

	for _, item := range headers.list(MaxListLen) {
		switch name := strings.ToLower(item.text()); {
		case name == "traceparent":
			item.fail("traceparent is always read, and first; remove it from traceHeaders")
		case strings.Contains(name, ","):
			item.fail("traceHeaders is %s; to name several, write a list: [b3, sentry-trace]", quote(item.text()))
		case !slices.Contains(traceHeaderNames, name):
			item.fail("%s is not a trace header that can be read; write one of %s", quote(item.text()), strings.Join(traceHeaderNames, ", "))
		case !slices.Contains(p.TraceHeaders, name):
			p.TraceHeaders = append(p.TraceHeaders, name)
		}
	}
}
