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
	rowsFlag    = flag.String("rows", "all", "comma-separated rows to run")
	roundsFlag  = flag.Int("rounds", 5, "how often to measure each contender of each row")
	secondsFlag = flag.Int("seconds", 1, "length of one measurement")
	cpusFlag    = flag.String("cpus", "", "CPUs of proxy,load,origin (default: the first three; with two, load and origin share)")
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
	{"keepalive", (*bench).keepAlive},
	{"traces", (*bench).newTraces},
	{"rules", (*bench).manyRules},
	{"latency", (*bench).latency},
	{"refusals", (*bench).refusals},
	{"connections", (*bench).connections},
	{"body", (*bench).body},
	{"opaque", (*bench).opaque},
	{"https", (*bench).https},
	{"http2", (*bench).http2},
	{"unselected", (*bench).unselected},
	{"memory", (*bench).memory},
	{"sweep", (*bench).sweep},
	{"functions", (*bench).functionGrowth},
	{"table", (*bench).tableGrowth},
}

func TestBench(t *testing.T) {
	if *roundsFlag < 1 || *secondsFlag < 1 {
		t.Fatal("-rounds and -seconds must be at least 1")
	}
	chosen := chooseRows(t)
	b := newBench(t)
	// What was measured before a failure is still worth seeing.
	defer func() { b.results.print(os.Stdout, b.setting()) }()

	var trials [][]trial
	for _, row := range chosen {
		b.progress("preparing %s", row.name)
		trials = append(trials, row.prepare(b))
	}
	// Rounds are outermost, and each starts with another contender, so that a
	// slow spell of the machine favours nobody.
	for round := range *roundsFlag {
		b.round = round + 1
		for _, row := range trials {
			for i := range row {
				row[(round+i)%len(row)]()
			}
		}
	}
}

func chooseRows(t *testing.T) []row {
	if *rowsFlag == "all" {
		return rows
	}
	var known []string
	for _, row := range rows {
		known = append(known, row.name)
	}
	wanted := strings.Split(*rowsFlag, ",")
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
	b.progress("%-16s %-12s %s", work, who, number(value))
}
