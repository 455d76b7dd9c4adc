//go:build bench

// Package bench measures the real binary beside no proxy, HAProxy and nginx, and
// prints Markdown tables. Run it with make bench; docs/performance.md gives the
// method.
//
// A missed target shows in the tables and fails nothing. A run fails when a
// figure would be wrong: a request failed, or passed the guard uncharged.
package bench

import (
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"
)

var (
	placementFlag = flag.String("placement", oneCore, "one-core, apart, or the CPUs of proxy,load,origin, such as 0,1,1")
	rowsFlag      = flag.String("rows", "usual", "comma-separated rows to run, all, or those usual for the placement")
	roundsFlag    = flag.Int("rounds", 5, "how often to measure each contender of each row")
	secondsFlag   = flag.Int("seconds", 1, "length of one measurement")
	idleFlag      = flag.Int("idle", 100_000, "how many connections the memory row opens")
	baselineFlag  = flag.String("baseline", "", "absolute path of another egress-guard, which joins the rows https and http2")
	eachFlag      = flag.Bool("each", false, "print each measurement as it is made")
)

// A row is one kind of work.
type row struct {
	name string
	// prepare returns the trials of one round. A row that is measured only once
	// does so here, and returns none.
	prepare func(*bench) []trial
}

// A trial measures one contender once, and records what it finds.
type trial func()

var rows = []row{
	// This comes first, because the closed sockets of other rows would disturb it.
	{"memory", (*bench).memory},
	{"keepalive", (*bench).keepAlive},
	{"16k", (*bench).largeResponses},
	{"refusals", (*bench).refusals},
	{"latency", (*bench).latency},
	{"connections", (*bench).connections},
	{"tls", (*bench).unreadTLS},
	{"opaque", (*bench).opaque},
	{"body", (*bench).body},
	{"unselected", (*bench).unselected},
	{"https", (*bench).https},
	{"http2", (*bench).http2},
	{"traces", (*bench).newTraces},
	{"rules", (*bench).manyRules},
	{"sweep", (*bench).sweep},
	{"functions", (*bench).functionGrowth},
	{"table", (*bench).tableGrowth},
}

// One core shows what a request costs in all. A core of its own shows how the
// agent's share of that grows.
const (
	usualOnOneCore = "memory,keepalive,16k,refusals,latency,connections,tls,opaque,body,unselected,https,http2"
	usualApart     = "keepalive,traces,rules,sweep,functions,table"
)

func TestBench(t *testing.T) {
	if *roundsFlag < 1 || *secondsFlag < 1 {
		t.Fatal("-rounds and -seconds must be at least 1")
	}
	placed := chooseCPUs(t, *placementFlag)
	chosen := chooseRows(t, placed)
	b := newBench(t, placed)
	// What was measured before a failure is still worth seeing.
	defer func() { b.results.print(os.Stdout, b.setting(), placed.shared()) }()

	var trials [][]trial
	for _, row := range chosen {
		b.progress("preparing %s", row.name)
		trials = append(trials, row.prepare(b))
	}
	// Rounds are outermost, and each starts with another contender, so that a
	// slow spell of the machine favours nobody.
	for round := range *roundsFlag {
		b.round = round + 1
		b.progress("begins")
		for _, row := range trials {
			for i := range row {
				row[(round+i)%len(row)]()
			}
		}
	}
}

func chooseRows(t *testing.T, placed cpus) []row {
	names := *rowsFlag
	switch {
	case names == "all":
		return rows
	case names == "usual" && placed.shared():
		names = usualOnOneCore
	case names == "usual":
		names = usualApart
	}
	var known []string
	for _, row := range rows {
		known = append(known, row.name)
	}
	wanted := strings.Split(names, ",")
	for _, name := range wanted {
		if !slices.Contains(known, name) {
			t.Fatalf("no row %q: choose from %s", name, strings.Join(known, ", "))
		}
	}
	if slices.Contains(wanted, "traces") || slices.Contains(wanted, "rules") {
		wanted = append(wanted, "keepalive") // their yardstick
	}
	return slices.DeleteFunc(slices.Clone(rows), func(r row) bool { return !slices.Contains(wanted, r.name) })
}

func (b *bench) progress(format string, args ...any) {
	stage := ""
	if b.round > 0 {
		stage = fmt.Sprintf("round %d/%d  ", b.round, *roundsFlag)
	}
	elapsed := int(time.Since(b.began).Seconds())
	fmt.Fprintf(os.Stderr, "[%d:%02d] %s%s\n", elapsed/60, elapsed%60, stage, fmt.Sprintf(format, args...))
}

func (b *bench) record(work, who string, value float64) {
	b.results.add(work, who, value)
	if *eachFlag {
		b.progress("%-16s %-12s %s", work, who, number(value))
	}
}
