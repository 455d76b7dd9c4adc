//go:build outside

package outside

import (
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"egress-guard/tests/rig"
	lt "egress-guard/userspace/limiter/limitertest"
	"egress-guard/userspace/limiter/store"
)

// BenchmarkStore charges a new trace each time to one server on the same host,
// from one request at a time and from 64. The latency is all that the store adds
// to a request but the network's; the server's CPU and memory size a store.
func BenchmarkStore(b *testing.B) {
	for _, callers := range []int{1, 64} {
		b.Run(fmt.Sprint("callers=", callers), func(b *testing.B) {
			r := startRedis(b, rig.NewNetwork(b).Remote(), 6379)
			s := openStore(b, r.host, store.Options{URL: r.url()})
			cpu := func() float64 { return r.info("used_cpu_sys") + r.info("used_cpu_user") }
			cpuBefore, memoryBefore := cpu(), r.info("used_memory")
			c, took := lt.Charge(lt.Local(20)), make([]time.Duration, b.N)

			b.ResetTimer()
			var group sync.WaitGroup
			for first := range callers {
				group.Go(func() {
					for i := first; i < b.N; i += callers {
						next, start := lt.With(c, lt.NewTrace), time.Now()
						s.Charge(next)
						took[i] = time.Since(start)
					}
				})
			}
			group.Wait()
			b.StopTimer()

			reply := r.do("DBSIZE")
			if keys, _ := reply.AsInt64(); keys < int64(b.N) {
				b.Fatalf("only %d of %d charges reached the server", keys, b.N)
			}
			slices.Sort(took)
			n := float64(b.N)
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(n/b.Elapsed().Seconds(), "charges/s")
			b.ReportMetric(took[b.N/2].Seconds()*1e6, "µs-p50")
			b.ReportMetric(took[b.N*99/100].Seconds()*1e6, "µs-p99")
			b.ReportMetric((cpu()-cpuBefore)*1e6/n, "server-µs/charge")
			b.ReportMetric((r.info("used_memory")-memoryBefore)/n, "server-B/trace")
		})
	}
}
