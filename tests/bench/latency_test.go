//go:build bench

package bench

import (
	"fmt"
	"time"
)

// latency offers every contender the same load: half of what the faster peer has just done.
func (b *bench) latency() []trial {
	b.client(guard, plainService) // starts the agent
	return []trial{func() {
		_, peers := b.race(plainService, b.wrk("same-trace"), everyone[2:], b.client)
		rate := max(peers[0].rate, peers[1].rate) / 2
		b.record("latency rate", direct, rate)
		for i := range everyone {
			who := everyone[(b.round+i)%len(everyone)]
			b.trial(who, plainService, func() int { return b.timeRequests(who, rate) })()
		}
	}}
}

func (b *bench) timeRequests(who string, rate float64) (requests int) {
	d := newDriver(b.t, b.address(who, plainService), inFlight, b.client(who, plainService))
	defer d.close()
	d.floodCount(10 * inFlight) // warms up, and opens the peers' upstream connections
	took := d.pace(rate, time.Duration(*secondsFlag)*time.Second)
	b.record("p50", who, took.microseconds(0.5))
	b.record("p99", who, took.microseconds(0.99))
	return len(took)
}

// sweep lets a million traces expire between two runs of the sweeper, and sends
// steady requests across the second. An equal time without a sweep shows how much
// of the worst case is the machine's own.
func (b *bench) sweep() []trial {
	const (
		rate   = 2000
		window = 8 * time.Second
		early  = time.Second / 2
	)
	// No trace may expire before the last is made, and all must have by the sweep.
	ttl := (b.million().took*5/4 + time.Second).Round(time.Second)
	interval := ttl + max(ttl, window+2*time.Second)
	node := b.fill(1_000_000, ttl, "--rate-limit-table-cleanup-interval", fmt.Sprint(interval.Seconds()))
	defer node.agent.Kill()
	d := newDriver(b.t, b.address(guard, plainService), 8, node.function)
	defer d.close()
	d.floodCount(8)

	begin := node.ready.Add(interval - early)
	time.Sleep(time.Until(begin.Add(-window - early)))
	b.record("stall", "no sweep", d.pace(rate, window).microseconds(1)/1000)
	before := node.entries()
	time.Sleep(time.Until(begin))
	worst := d.pace(rate, window).microseconds(1) / 1000
	if after := node.entries(); before < 1_000_000 || after > 1000 {
		b.t.Fatalf("the sweep did not fall within the measured %v: the table went from %d entries to %d", window, before, after)
	}
	b.record("stall", guard, worst)
	return nil
}
