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
func (r results) median(work, who string) float64 {
	values := slices.Sorted(slices.Values(r[[2]string{work, who}]))
	if len(values) == 0 {
		return math.NaN()
	}
	return (values[(len(values)-1)/2] + values[len(values)/2]) / 2
}

// cell is a median with its spread.
func (r results) cell(work, who string) string {
	values, median := r[[2]string{work, who}], r.median(work, who)
	if len(values) < 2 {
		return number(median)
	}
	return fmt.Sprintf("%s ±%.0f%%", number(median), 50*(slices.Max(values)-slices.Min(values))/median)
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
	of   func(r results, work string) float64
}

var (
	fasterPeer = yardstick{"faster peer", func(r results, work string) float64 {
		return max(r.median(work, haproxy), r.median(work, nginx))
	}}
	byHAProxy = yardstick{haproxy, func(r results, work string) float64 { return r.median(work, haproxy) }}
	firstRow  = yardstick{"first row", func(r results, _ string) float64 { return r.median("keepalive", guard) }}
	noAgent   = yardstick{"no agent", func(r results, work string) float64 { return r.median(work, direct) }}
)

// rates are the lines of the first table. Zero stands for no target.
var rates = []struct {
	work, title string
	against     yardstick
	must, aim   float64
}{
	{"keepalive", "HTTP/1.1 keep-alive", fasterPeer, 1.15, 1.5},
	{"traces", "a new trace id each request", firstRow, 0.85, 0.95},
	{"rules", "100 rules, the last matching", firstRow, 0.85, 0.95},
	{"refusals", "refusals", fasterPeer, 1, 1.5},
	{"connections", "one request a connection", byHAProxy, 0.8, 1},
	{"unpooled", "the same, peers without an upstream pool", byHAProxy, 0, 0},
	{"body", "a 1 GiB body (MiB/s)", byHAProxy, 1, 1.3},
	{"opaque", "opaque TCP (MiB/s)", byHAProxy, 1, 1.3},
	{"https", "inspected HTTPS/1.1", byHAProxy, 0.9, 1.2},
	{"http2", "inspected HTTP/2", byHAProxy, 0.6, 1},
	{"unselected", "a cgroup that is not selected", noAgent, 0.97, 0},
}

func (r results) print(w io.Writer, setting string) {
	fmt.Fprintf(w, "\n%s\n", setting)
	r.rateTable().print(w)
	r.costTable().print(w)
	r.latencyTable().print(w)
	r.ceilingTable().print(w)
	r.growthTable().print(w)
	fmt.Fprintln(w)
}

func (r results) rateTable() table {
	t := table{{"requests a second", direct, guard, haproxy, nginx, "guard's ratio", "must reach", "aim", "result"}}
	for _, line := range rates {
		guardWork := line.work
		if line.work == "unpooled" {
			guardWork = "connections" // the guard never pools
		}
		ratio := r.median(guardWork, guard) / line.against.of(r, line.work)
		if math.IsNaN(ratio) {
			continue
		}
		result := ""
		switch {
		case line.aim > 0 && ratio >= line.aim:
			result = "aim met"
		case line.must > 0:
			result = verdict(ratio >= line.must)
		}
		t = append(t, []string{
			line.title, r.cell(line.work, direct), r.cell(guardWork, guard), r.cell(line.work, haproxy), r.cell(line.work, nginx),
			fmt.Sprintf("%.2f × %s", ratio, line.against.name), target(line.must), target(line.aim), result,
		})
	}
	return t
}

// costTable tells a proxy that is at its limit from one that waits for the load.
func (r results) costTable() table {
	t := table{{"µs of the proxy's CPU a request (busy: its CPU, the load's)", guard, haproxy, nginx}}
	for _, line := range rates {
		if !r.has(line.work+costSuffix, guard) {
			continue
		}
		cells := []string{line.title}
		for _, who := range everyone[1:] {
			cells = append(cells, fmt.Sprintf("%s (%.0f%%, %.0f%%)", number(r.median(line.work+costSuffix, who)),
				100*r.median(line.work+proxyBusySuffix, who), 100*r.median(line.work+loadBusySuffix, who)))
		}
		t = append(t, cells)
	}
	return t
}

func (r results) latencyTable() table {
	title := fmt.Sprintf("µs at %s requests a second", number(r.median("latency rate", direct)))
	t := table{{title, direct, guard, haproxy, nginx, "added by the guard", "by the quicker peer", "result"}}
	for _, work := range []string{"p50", "p99"} {
		if !r.has(work, guard) {
			continue
		}
		added := func(who string) float64 { return r.median(work, who) - r.median(work, direct) }
		peer := min(added(haproxy), added(nginx))
		t = append(t, []string{
			work, r.cell(work, direct), r.cell(work, guard), r.cell(work, haproxy), r.cell(work, nginx),
			number(added(guard)), number(peer), verdict(added(guard) <= peer),
		})
	}
	return t
}

func (r results) ceilingTable() table {
	t := table{{"the agent", "measured", "at most", "result"}}
	for _, line := range []struct {
		work, title, unit string
		most              float64
	}{
		{"idle memory", "memory when idle", "MiB", 50},
		{"trace memory", "memory a live trace, at 1 million", "B", 100},
		{"conn memory", "memory an idle connection, at " + number(r.median("idle connections", guard)), "KiB", 16},
		{"stall", "slowest request during a sweep of 1 million entries", "ms", 2},
	} {
		if r.has(line.work, guard) {
			value := r.median(line.work, guard)
			t = append(t, []string{line.title, number(value) + " " + line.unit, number(line.most) + " " + line.unit, verdict(value <= line.most)})
		}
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

func target(ratio float64) string {
	if ratio == 0 {
		return ""
	}
	return fmt.Sprintf("%.2f ×", ratio)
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
