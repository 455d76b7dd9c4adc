package limiter

import (
	"fmt"
	"os"
	"testing"
	"time"
)

const million = 1_000_000

// age makes the table's clock jump ahead.
func (t *Table) age(d time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.epoch = t.epoch.Add(-d)
}

func residentBytes(b *testing.B) float64 {
	statm, err := os.ReadFile("/proc/self/statm")
	var size, resident int
	if err == nil {
		_, err = fmt.Sscan(string(statm), &size, &resident)
	}
	if err != nil {
		b.Fatal(err)
	}
	return float64(resident * os.Getpagesize())
}

// BenchmarkCharge charges traces that are already in a table of the given size.
func BenchmarkCharge(b *testing.B) {
	for _, traces := range []int{1, million / 10, million} {
		b.Run(fmt.Sprint("traces=", traces), func(b *testing.B) {
			table := NewTable(DefaultMaxTraces)
			fill(table, "a", 1, traces)
			b.ReportAllocs()
			for i := 0; b.Loop(); i++ {
				c := nth("a", 1+i*7919%traces)
				c.Limits.Local = 1 << 40
				table.Charge(c)
			}
		})
	}
}

// BenchmarkMillion grows a table to a million traces and sweeps it empty, while
// requests arrive. It reports the memory, and the longest that a charge took.
func BenchmarkMillion(b *testing.B) {
	var growing, sweeping, sweep time.Duration
	var full, swept float64
	timed := func(table *Table, c Charge) time.Duration {
		start := time.Now()
		table.Charge(c)
		return time.Since(start)
	}
	for b.Loop() {
		table, empty := NewTable(DefaultMaxTraces), residentBytes(b)
		for i := range million {
			growing = max(growing, timed(table, nth("a", 1+i)))
		}
		full = max(full, residentBytes(b)-empty)

		table.age(time.Minute)
		done := make(chan time.Duration, 1)
		go func() {
			start := time.Now()
			table.sweep(b.Context())
			done <- time.Since(start)
		}()
		for len(done) == 0 {
			sweeping = max(sweeping, timed(table, nth("b", 1)))
			time.Sleep(10 * time.Microsecond)
		}
		sweep, swept = <-done, max(swept, residentBytes(b)-empty)
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(full/million, "B/trace")
	b.ReportMetric(swept/(1<<20), "MiB-after-sweep")
	b.ReportMetric(growing.Seconds()*1e3, "ms-worst-growing")
	b.ReportMetric(sweeping.Seconds()*1e3, "ms-worst-sweeping")
	b.ReportMetric(sweep.Seconds()*1e3, "ms-sweep")
}

// BenchmarkHandOver hands over a million traces, and reports for how long the
// old table stops to copy them.
func BenchmarkHandOver(b *testing.B) {
	old := NewTable(DefaultMaxTraces)
	fill(old, "a", 1, million)
	for b.Loop() {
		handOver(b, old, NewTable(DefaultMaxTraces))()
	}
	buffer := old.snapshotBuffer()
	start := time.Now()
	old.snapshot(buffer)
	b.ReportMetric(time.Since(start).Seconds()*1e3, "ms-stopped")
}
