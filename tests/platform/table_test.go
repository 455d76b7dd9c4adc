//go:build platform

package platform

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"egress-guard/tests/rig"
)

// A cell is one kind of loop, in the words of the table in docs/loops.md.
type cell struct {
	runtime       Runtime
	tracing, over string
	shape         Shape
}

var transports = []struct {
	name string
	Transport
}{{"HTTP", HTTP}, {"unread HTTPS", HTTPS}, {"inspected HTTPS", InspectedHTTPS}}

func TestEachLoopEndsAsTheManualSays(t *testing.T) {
	t.Parallel()
	table := readTable(t)
	runtimes, tracings, shapes := []Runtime{Deno, Node, Python}, []string{"on", "off"}, []Shape{Waiting, Background, Doubling}
	rig.Equal(t, "cells in the table", len(table), len(runtimes)*len(tracings)*len(transports)*len(shapes))

	for _, runtime := range runtimes {
		for _, tracing := range tracings {
			t.Run(fmt.Sprintf("%s, tracing %s", runtime, tracing), func(t *testing.T) {
				t.Parallel()
				p := Start(t, Config{Functions: pair(runtime, tracing == "on"), Policy: edgeRuntime, CA: true})
				ttl := 3600
				for _, over := range transports {
					for _, shape := range shapes {
						// A rule with another ttl has counts of its own, so each cell starts afresh.
						ttl++
						p.SetPolicy(cellPolicy(ttl, over.Transport))
						t.Run(fmt.Sprintf("%s, %s", over.name, shape), func(t *testing.T) {
							stop := table[cell{runtime, tracing, over.name, shape}]
							check, known := checks[stop]
							if !known {
								t.Fatalf("the table says %q, which this test cannot check", stop)
							}
							check(t, p.For(t), Loop{Through: ab, Shape: shape, Over: over.Transport})
						})
					}
				}
			})
		}
	}
}

func cellPolicy(ttl int, over Transport) string {
	policy := fmt.Sprintf("cgroup: %s\nrules: [{matches: '.*', ttl: %d, budget: {%s}}]\n", Cgroup("*"), ttl, budgets)
	if over == InspectedHTTPS {
		policy += Inspect
	}
	return policy
}

// checks holds a loop to what its cell says.
var checks = map[string]func(*testing.T, *Platform, Loop){
	"`local`":                  endsAtLocal,
	"`local`, on arrival":      endsAtLocalOnArrival,
	"`global`":                 endsAtGlobal,
	"`global`, by connections": runsOutOfConnections,
	"nothing":                  goesOn,
}

func endsAtLocal(t *testing.T, p *Platform, loop Loop) {
	usersTraceEndsAtLocal(t, p, loop)
	wantEndAtLocal(t, p.Run(loop), local)
}

// endsAtLocalOnArrival allows for the calls of a first function that starts the
// trace. The second of two is free only if it arrives before the callee has sent.
func endsAtLocalOnArrival(t *testing.T, p *Platform, loop Loop) {
	usersTraceEndsAtLocal(t, p, loop)
	most := local + 1
	if loop.Shape == Doubling {
		most = local + 2
	}
	wantEndAtLocalWithin(t, p.Run(loop), local+1, most)
}

func usersTraceEndsAtLocal(t *testing.T, p *Platform, loop Loop) {
	loop.Trace = rig.NewTrace()
	outcome := p.Run(loop)
	wantEndAtLocal(t, outcome, local)
	for _, call := range outcome.Failed() {
		rig.Equal(t, "the trace in the refusal", call.Refusal().TraceID, loop.Trace)
	}
}

func endsAtGlobal(t *testing.T, p *Platform, loop Loop) {
	outcome := p.Run(loop)
	wantRefusals(t, outcome, "global")
	rig.Equal(t, "calls of the busier function", max(outcome.PassedFrom("a"), outcome.PassedFrom("b")), global)
}

var accessDenied = regexp.MustCompile(`(?i)access.?denied`)

func runsOutOfConnections(t *testing.T, p *Platform, loop Loop) {
	outcome := p.Run(loop)
	rig.Equal(t, "calls that passed", outcome.Passed(), 2*global)
	if failed := outcome.Failed(); len(failed) != 1 || !accessDenied.MatchString(failed[0].Error) {
		t.Errorf("want one call to get the alert access_denied: %v", outcome)
	}
}

// goesOn allows calls to fail, as a loop that doubles may use up its function's new
// connections, and goes on over those that it has.
func goesOn(t *testing.T, p *Platform, loop Loop) {
	outcome := p.Run(loop)
	if !outcome.RanOut || outcome.Passed() <= global {
		t.Errorf("something stopped the loop: %v", outcome)
	}
	for _, call := range outcome.Failed() {
		if loop.Shape != Doubling || !accessDenied.MatchString(call.Error) {
			t.Fatalf("a call failed: %+v", call)
		}
	}
}

// readTable returns what the manual says will stop each loop.
func readTable(t *testing.T) map[cell]string {
	page, err := os.ReadFile("../../docs/loops.md")
	rig.Check(t, err)
	_, section, _ := strings.Cut(string(page), "\n## Behind a gateway\n")
	section, _, _ = strings.Cut(section, "\n#")
	var rows [][]string
	for line := range strings.Lines(section) {
		if row, isRow := strings.CutPrefix(line, "| "); isRow {
			rows = append(rows, strings.Split(strings.TrimSuffix(row, " |\n"), " | "))
		}
	}
	if len(rows) == 0 {
		t.Fatal(`docs/loops.md has no table under "Behind a gateway"`)
	}

	const firstRuntime = 3 // Tracing, transport and shapes come before it.
	table := make(map[cell]string)
	for _, row := range rows[1:] {
		for shape := range strings.SplitSeq(row[2], ", ") {
			for column := firstRuntime; column < len(row); column++ {
				c := cell{Runtime(rows[0][column]), row[0], row[1], Shape(shape)}
				if _, twice := table[c]; twice {
					t.Fatalf("the table has %v twice", c)
				}
				table[c] = row[column]
			}
		}
	}
	return table
}
