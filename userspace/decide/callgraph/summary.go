package callgraph

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

const arrow = " → "

// An edge is all the calls from one function to another, or to one other host.
type edge struct {
	from, to string
	function bool // whether to is a function
	requests int64
}

// A graph holds edges in the order of their first calls.
type graph []edge

func newGraph(steps []Step) graph {
	var g graph
	for _, s := range steps {
		_, host, _ := splitURL(s.URL)
		e := edge{from: s.Function, to: cmp.Or(s.Callee, host), function: s.Callee != ""}
		i := slices.IndexFunc(g, func(known edge) bool { return known.from == e.from && known.to == e.to && known.function == e.function })
		if i < 0 {
			i, g = len(g), append(g, e)
		}
		g[i].requests += s.Requests
	}
	return g
}

func (g graph) requests() (sum int64) {
	for _, e := range g {
		sum += e.requests
	}
	return sum
}

// from returns a function's edges, the busiest first.
func (g graph) from(function string) graph {
	out := slices.DeleteFunc(slices.Clone(g), func(e edge) bool { return e.from != function })
	slices.SortStableFunc(out, busiestFirst)
	return out
}

func busiestFirst(a, b edge) int { return cmp.Compare(b.requests, a.requests) }

// summarise finds the shape of the report's steps, which were made from recorded.
func (r *Report) summarise(recorded []step) {
	steps := withValues(withoutGateways(recorded, r.Steps), recorded)
	g := newGraph(steps)
	// A cycle is to blame if it went round again, or made most of the calls.
	if cycle, times := g.busiestCycle(); times > 1 || times == 1 && 2*len(cycle) > int(g.requests()) {
		r.Shape, r.Summary = Cycle, cycle.String()+", "+timesText(times)
		r.Paths = distinctPaths(stepsOn(cycle, times, steps))
		return
	}
	if loop := loopBehindGateway(recorded, r.Steps); loop != nil {
		r.Shape, r.Paths, r.Inferred = Cycle, distinctPaths(loop), true
		calls := newGraph(withValues(loop, recorded))
		r.Summary = calls[:1].String() + arrow + calls[0].from + ", " + timesText(calls.requests())
		return
	}
	r.Shape, r.Summary = g.withoutCycle()
}

// withValues calls a function key/value if it has made all its calls under one value of "per".
func withValues(steps []Step, recorded []step) []Step {
	names := map[string]string{}
	for _, s := range recorded {
		function := s.source.Function
		if name, known := names[function]; known && name != s.name {
			names[function] = function
		} else {
			names[function] = s.name
		}
	}
	steps = slices.Clone(steps)
	for i := range steps {
		s := &steps[i]
		s.Function, s.Callee = cmp.Or(names[s.Function], s.Function), cmp.Or(names[s.Callee], s.Callee)
	}
	return steps
}

func (g graph) withoutCycle() (Shape, string) {
	var busiest graph
	for _, e := range g {
		if out := g.from(e.from); out.requests() > busiest.requests() {
			busiest = out
		}
	}
	switch {
	case busiest.requests() == 1:
		return Line, g.onwards(g[0]).String()
	case len(busiest) == 1:
		return FanOut, g.onwards(busiest[0]).String() + ", " + timesText(busiest.requests())
	}
	const shown = 3
	var names []string
	for _, e := range busiest[:min(shown, len(busiest))] {
		names = append(names, e.to)
	}
	if more := len(busiest) - shown; more > 0 {
		names = append(names, fmt.Sprintf("%d more", more))
	}
	return FanOut, fmt.Sprintf("%s%s{%s}, %d calls", busiest[0].from, arrow, strings.Join(names, ", "), busiest.requests())
}

// busiestCycle returns the cycle that went round most often, as judged by its
// least used edge. It begins with the function that called first.
func (g graph) busiestCycle() (cycle graph, times int64) {
	for _, weakest := range slices.SortedStableFunc(slices.Values(g), busiestFirst) {
		strong := slices.DeleteFunc(slices.Clone(g), func(e edge) bool { return !e.function || e.requests < weakest.requests })
		for _, e := range strong {
			if cycle := strong.path(e.from, e.from, map[string]bool{}); cycle != nil {
				return cycle, weakest.requests
			}
		}
	}
	return nil, 0
}

// path returns edges that lead from one function to another, or nil.
func (g graph) path(from, to string, visited map[string]bool) graph {
	visited[from] = true
	for _, e := range g.from(from) {
		if e.to == to {
			return graph{e}
		}
		if !visited[e.to] {
			if rest := g.path(e.to, to, visited); rest != nil {
				return append(graph{e}, rest...)
			}
		}
	}
	return nil
}

// onwards extends an edge for as long as each callee passes most calls on.
func (g graph) onwards(first edge) graph {
	line := graph{first}
	for last := first; last.function && !slices.ContainsFunc(line, func(e edge) bool { return e.from == last.to }); {
		out := g.from(last.to)
		if len(out) == 0 || 2*out[0].requests < first.requests {
			break
		}
		last = out[0]
		line = append(line, last)
	}
	return line
}

// String shows edges that follow on from each other.
func (g graph) String() string {
	names := []string{g[0].from}
	for _, e := range g {
		names = append(names, e.to)
	}
	return strings.Join(names, arrow)
}

func timesText(n int64) string {
	if n == 1 {
		return "once"
	}
	return fmt.Sprintf("%d times", n)
}
