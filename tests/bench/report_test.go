//go:build bench

package bench

import (
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
)

// results holds a value a round, by work and contender.
type results map[[2]string][]float64

// Beside a work's rate, these name what it cost.
const (
	costSuffix      = " cost"
	proxyBusySuffix = " proxy busy"
	loadBusySuffix  = " load busy"
	memorySuffix    = " memory"
)

func (r results) add(work, who string, value float64) {
	r[[2]string{work, who}] = append(r[[2]string{work, who}], value)
}

func (r results) has(work, who string) bool { return len(r[[2]string{work, who}]) > 0 }

// median is NaN for what was not measured.
func (r results) median(work, who string) float64 { return median(r.rounds(work, who)) }

func (r results) rounds(work, who string) []float64 { return r[[2]string{work, who}] }

// byRound combines two series, round by round. It is empty if either is.
func byRound(a, b []float64, combine func(a, b float64) float64) (values []float64) {
	for i := range min(len(a), len(b)) {
		values = append(values, combine(a[i], b[i]))
	}
	return values
}

func median(values []float64) float64 {
	values = slices.Sorted(slices.Values(values))
	if len(values) == 0 {
		return math.NaN()
	}
	return (values[(len(values)-1)/2] + values[len(values)/2]) / 2
}

// cell is a median with its spread.
func (r results) cell(work, who string) string {
	return number(r.median(work, who)) + spread(r.rounds(work, who))
}

func spread(values []float64) string {
	if len(values) < 2 {
		return ""
	}
	return fmt.Sprintf(" ±%.0f%%", 50*(slices.Max(values)-slices.Min(values))/median(values))
}

// number has separators, and about three digits where the value is small.
func number(value float64) string {
	switch {
	case math.IsNaN(value):
		return ""
	case value < 0:
		return "-" + number(-value)
	case value >= 999.5:
		whole := int(math.Round(value))
		return fmt.Sprintf("%s,%03d", number(float64(whole/1000)), whole%1000)
	case value >= 100 || value == math.Trunc(value):
		return fmt.Sprintf("%.0f", value)
	case value >= 10:
		return fmt.Sprintf("%.1f", value)
	}
	return fmt.Sprintf("%.2f", value)
}

// A yardstick is what the guard's rate is divided by.
type yardstick struct {
	name string
	of   func(r results, work string) []float64
}

var (
	fasterPeer = yardstick{"faster peer", func(r results, work string) []float64 {
		if r.median(work, haproxy) > r.median(work, nginx) {
			return r.rounds(work, haproxy)
		}
		return r.rounds(work, nginx)
	}}
	byBaseline  = yardstick{baseline, func(r results, work string) []float64 { return r.rounds(work, baseline) }}
	byKeepAlive = yardstick{"keepalive", func(r results, _ string) []float64 { return r.rounds("keepalive", guard) }}
	byDirect    = yardstick{direct, func(r results, work string) []float64 { return r.rounds(work, direct) }}
)

// rates are the lines of the first table, each with the least ratio that the guard
// must reach. Zero stands for no target.
var rates = []struct {
	work, unit string
	against    yardstick
	least      float64
}{
	{"keepalive", "", fasterPeer, 1.6},
	{"16k", "", fasterPeer, 1.5},
	{"refusals", "", fasterPeer, 1},
	{"connections", "", byDirect, 0.8},
	{"tls", "", byDirect, 0.9},
	{"opaque", ", MiB/s", byDirect, 0.9},
	{"body", ", MiB/s", byDirect, 0.9},
	{"unselected", "", byDirect, 0.97},
	{"https", "", fasterPeer, 0},
	{"http2", "", fasterPeer, 0},
	{"https", "", byBaseline, 1},
	{"http2", "", byBaseline, 1},
	{"traces", "", byKeepAlive, 0.85},
	{"rules", "", byKeepAlive, 0.85},
}

func (r results) print(w io.Writer, setting string, sharedCore bool) {
	fmt.Fprintf(w, "\n%s\n", setting)
	r.rateTable(sharedCore).print(w)
	if !sharedCore {
		r.costTable().print(w)
	}
	r.latencyTable(sharedCore).print(w)
	r.ceilingTable().print(w)
	r.growthTable().print(w)
	fmt.Fprintln(w)
}

func (r results) rateTable(sharedCore bool) table {
	t := table{{"requests a second", direct, guard, haproxy, nginx, "ratio", "target"}}
	for _, line := range rates {
		ratios := byRound(r.rounds(line.work, guard), line.against.of(r, line.work), func(a, b float64) float64 { return a / b })
		ratio := median(ratios)
		if math.IsNaN(ratio) {
			continue
		}
		cells := []string{line.work + line.unit}
		for _, who := range everyone {
			cells = append(cells, r.cell(line.work, who))
		}
		against, target := line.against.name, ""
		if against == baseline {
			against += " (" + r.cell(line.work, baseline) + ")"
		}
		// Apart, a rate may be the load's limit, so only the guard's own rates compare.
		if line.least > 0 && (sharedCore || line.against.name == byKeepAlive.name) {
			target = fmt.Sprintf("%.2f %s", line.least, verdict(ratio >= line.least))
		}
		t = append(t, append(cells, fmt.Sprintf("%.2f%s × %s", ratio, spread(ratios), against), target))
	}
	return t
}

// costTable tells a proxy that is at its limit from one that waits for the load.
func (r results) costTable() table {
	t := table{{"µs of the proxy's CPU a request (busy: its CPU, the load's)", guard, haproxy, nginx}}
	for _, line := range rates {
		if !r.has(line.work+costSuffix, haproxy) || line.against.name == baseline {
			continue
		}
		cells := []string{line.work}
		for _, who := range everyone[1:] {
			cells = append(cells, fmt.Sprintf("%s (%.0f%%, %.0f%%)", number(r.median(line.work+costSuffix, who)),
				100*r.median(line.work+proxyBusySuffix, who), 100*r.median(line.work+loadBusySuffix, who)))
		}
		t = append(t, cells)
	}
	return t
}

func (r results) latencyTable(sharedCore bool) table {
	title := fmt.Sprintf("µs at %s requests a second", number(r.median("latency rate", direct)))
	t := table{{title, direct, guard, haproxy, nginx, "guard adds", "quicker peer", "target"}}
	for _, work := range []string{"p50", "p99"} {
		if !r.has(work, guard) {
			continue
		}
		added := func(who string) float64 { return r.median(work, who) - r.median(work, direct) }
		peer := min(added(haproxy), added(nginx))
		target := ""
		if sharedCore && work == "p50" {
			target = "less " + verdict(added(guard) < peer)
		}
		t = append(t, []string{
			work, r.cell(work, direct), r.cell(work, guard), r.cell(work, haproxy), r.cell(work, nginx),
			number(added(guard)), number(peer), target,
		})
	}
	return t
}

func (r results) ceilingTable() table {
	t := table{{"the agent", "measured", "under", "result"}}
	for _, line := range []struct {
		work, title, unit string
		most              float64
	}{
		{"idle memory", "memory when idle", "MiB", 50},
		{"trace memory", "memory a live trace, at 1 million", "B", 100},
		{"map memory", "eBPF maps when idle", "MiB", 0},
		{"conn memory", "memory an idle connection, at " + number(r.median("idle connections", guard)), "B", 1024},
		{"conn resident", "  of that, resident in the agent", "B", 0},
		{"conn slot", "  its slot", "B", 0},
		{"conn slab", "  socket storage and other kernel objects", "B", 0},
		{"stall", "slowest request during a sweep of 1 million entries", "ms", 2},
	} {
		if !r.has(line.work, guard) {
			continue
		}
		value := r.median(line.work, guard)
		cells := []string{line.title, number(value) + " " + line.unit, "", ""}
		if line.most > 0 {
			cells[2], cells[3] = number(line.most)+" "+line.unit, verdict(value < line.most)
		}
		t = append(t, cells)
	}
	if r.has("stall", "no sweep") {
		t = append(t, []string{"slowest request in as long a time without a sweep", r.cell("stall", "no sweep") + " ms", "", ""})
	}
	return t
}

func (r results) growthTable() table {
	t := table{{"growth", "requests a second", "against the smallest", "µs of CPU a request", "memory, MiB"}}
	for _, line := range []struct {
		work  string
		sizes []string
	}{
		{"functions", []string{"1", "10", "1,000"}},
		{"live traces", []string{"100,000", "1,000,000"}},
	} {
		for _, size := range line.sizes {
			if r.has(line.work, size) {
				t = append(t, []string{
					line.work + ": " + size, r.cell(line.work, size),
					fmt.Sprintf("%.2f ×", r.median(line.work, size)/r.median(line.work, line.sizes[0])),
					number(r.median(line.work+costSuffix, size)), number(r.median(line.work+memorySuffix, size)),
				})
			}
		}
	}
	return t
}

func verdict(met bool) string {
	if met {
		return "met"
	}
	return "**short**"
}

// A table is a heading and lines. It prints as Markdown, unless it has no line.
type table [][]string

func (t table) print(w io.Writer) {
	if len(t) < 2 {
		return
	}
	widths := make([]int, len(t[0]))
	for _, line := range t {
		for i, cell := range line {
			widths[i] = max(widths[i], len([]rune(cell)))
		}
	}
	var rule []string
	for _, width := range widths {
		rule = append(rule, strings.Repeat("-", width))
	}
	fmt.Fprintln(w)
	for _, line := range slices.Insert(t, 1, rule) {
		for i, cell := range line {
			fmt.Fprintf(w, "| %-*s ", widths[i], cell)
		}
		fmt.Fprintln(w, "|")
	}
}
