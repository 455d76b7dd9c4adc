package callgraph

import (
	"cmp"
	"net"
	"path"
	"slices"
	"strings"
)

// functionPrefixes begin the paths by which gateways route to functions.
var functionPrefixes = []string{"function", "functions", "async-function", "fn"}

// findCallees returns, for each step, the function of the trace that answers its
// calls, or "".
//
// The order of calls alone cannot tell A → B → A from an A that keeps calling a
// B that calls a database: both go A, B, A, B. So the best evidence is a
// function listening at the URL's address, or the call's arrival at one, and
// the next best its name in the URL. Order is used only where none of these says
// anything about any step.
func findCallees(steps []step, listens Listens) (callees []string, inferred bool) {
	var sources []*Source
	for _, s := range steps {
		if !slices.ContainsFunc(sources, func(known *Source) bool { return *known == *s.source }) {
			sources = append(sources, s.source)
		}
	}

	callees = make([]string, len(steps))
	for i, s := range steps {
		callees[i] = cmp.Or(listener(s, sources, listens), s.callee)
		if callees[i] == "" {
			callees[i] = named(s, sources)
			inferred = inferred || callees[i] != ""
		}
	}
	if slices.Max(callees) != "" {
		return callees, inferred
	}
	for i, s := range steps {
		callees[i] = s.follower
	}
	return callees, true
}

func listener(s step, sources []*Source, listens Listens) string {
	if listens == nil {
		return ""
	}
	scheme, authority, _ := splitURL(s.target)
	if _, _, err := net.SplitHostPort(authority); err != nil {
		authority += map[string]string{"http": ":80", "https": ":443"}[scheme]
	}
	for _, source := range sources {
		if listens(s.source.Cgroup, source.Cgroup, authority) {
			return source.Function
		}
	}
	return ""
}

// named finds a function's name where gateways and service discovery put it: in
// /functions/v1/name or /function/name, in name.example, or else in /name.
func named(s step, sources []*Source) string {
	_, authority, urlPath := splitURL(s.target)
	host, _, _ := strings.Cut(authority, ":")
	label, _, _ := strings.Cut(host, ".")
	segments := strings.Split(urlPath, "/")

	// Half the world's URLs begin with api.vendor.example or /api, whatever a
	// function here is called.
	if label == "api" && label != host && !strings.Contains(host+".", ".svc.") {
		label = ""
	}
	places := []string{label}
	if segments[0] != "api" {
		places = append(places, segments[0])
	}
	if slices.Contains(functionPrefixes, segments[0]) {
		places = append(slices.Clone(segments[1:min(3, len(segments))]), label)
	}
	for _, place := range places {
		for _, source := range sources {
			if strings.EqualFold(place, path.Base(source.Function)) {
				return source.Function
			}
		}
	}
	return ""
}
