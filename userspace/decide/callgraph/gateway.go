package callgraph

import (
	"slices"
	"strings"
)

// withoutGateways returns the steps as the functions behind a guarded gateway
// made them. Otherwise every call would lead to the gateway, and a loop would
// read as a fan-out from it, or as many small cycles through it.
func withoutGateways(recorded []step, steps []Step) []Step {
	direct := slices.Clone(steps)
	passedOn := make([]bool, len(steps))
	for i, s := range recorded {
		if s.origin != "" {
			direct[i].Function = s.origin
			continue
		}
		sidecar := steps[i].Callee == steps[i].Function
		if !s.passesOn() || !sidecar && !isGateway(steps[i].Function, recorded) {
			continue
		}
		for j, earlier := range steps {
			leadsHere := earlier.Callee == steps[i].Function && earlier.Function != earlier.Callee
			if leadsHere && recorded[j].leaf == s.leaf && s.requests <= 2*earlier.Requests {
				direct[j].Callee, direct[j].URL, passedOn[i] = steps[i].Callee, steps[i].URL, true
			}
		}
	}
	var kept []Step
	for i, s := range direct {
		if !passedOn[i] {
			kept = append(kept, s)
		}
	}
	if len(kept) == 0 {
		return steps
	}
	return kept
}

// passesOn reports whether most of a step's calls had the path of the request
// that their function had just received.
func (s step) passesOn() bool { return 2*s.echoes > s.requests }

// isGateway reports whether a function passes on several paths. One is not
// enough, for two functions may well serve the same path.
func isGateway(function string, steps []step) bool {
	var leaves []uint32
	for _, s := range steps {
		if s.source.Function == function && s.passesOn() && !slices.Contains(leaves, s.leaf) {
			leaves = append(leaves, s.leaf)
		}
	}
	return len(leaves) > 1
}

// loopBehindGateway returns the steps of a loop of which only the gateway is
// guarded, or nil. All that shows of it is a few paths, called in turn.
func loopBehindGateway(recorded []step, steps []Step) (loop []Step) {
	var most, inLoop, all int64
	for _, s := range recorded {
		if s.source.Function != recorded[0].source.Function {
			return nil
		}
		most, all = max(most, s.requests), all+s.requests
	}
	for i, s := range recorded {
		_, _, path := splitURL(s.target)
		segment, _, _ := strings.Cut(path, "/")
		// Nothing is seen to arrive at a gateway that ends TLS.
		fromGateway := s.passesOn() || s.unprompted == s.requests && slices.Contains(functionPrefixes, segment)
		if fromGateway && !s.merged && s.requests > 1 && 2*s.requests >= most {
			loop, inLoop = append(loop, steps[i]), inLoop+s.requests
		}
	}
	// One path is a loop only if the trace came in by it.
	if len(loop) == 1 && (loop[0] != steps[0] || !recorded[0].passesOn()) || 2*inLoop <= all {
		return nil
	}
	return loop
}

// stepsOn returns the steps that make up a cycle's edges, without those that
// were taken only on the way in.
func stepsOn(cycle graph, times int64, steps []Step) (on []Step) {
	for _, e := range cycle {
		for _, s := range steps {
			if s.Function == e.from && s.Callee == e.to && (s.Requests > 1 || times == 1) {
				on = append(on, s)
			}
		}
	}
	return on
}

// distinctPaths returns the paths of steps, or nil if they are all the root.
func distinctPaths(steps []Step) (paths []string) {
	for _, s := range steps {
		if _, _, path := splitURL(s.URL); !slices.Contains(paths, "/"+path) {
			paths = append(paths, "/"+path)
		}
	}
	if slices.Equal(paths, []string{"/"}) {
		return nil
	}
	return paths
}
