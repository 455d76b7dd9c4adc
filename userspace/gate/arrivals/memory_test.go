package arrivals

import (
	"fmt"
	"strings"
	"testing"

	"egress-guard/userspace/linux/memory"
)

func TestTheHeaviestLedgersGiveWayAtTheNodesBound(t *testing.T) {
	const bound = 2 << 20
	pool := memory.NewPool()
	pool.Resize(4 * bound)
	o := &Observer{functions: map[string]*function{}, now: epoch}
	o.KeepBeside(pool)
	flood := func(name string, connections int, text string) *ledger {
		l := testLedger()
		o.functions[name] = &function{ledger: l}
		for port := range connections {
			before := l.weight
			newPeer(port, l).open().send(text)
			o.noteGrowth(l.weight - before)
		}
		return l
	}
	const start = "GET / HTTP/1.1\r\nX: "

	neighbour := flood("neighbour", 5, start)
	for i := range 5 {
		flood(fmt.Sprint("heads", i), 50, start+strings.Repeat("x", 60_000))
		flood(fmt.Sprint("connections", i), 2000, head(1))
	}

	total := 0
	for _, f := range o.functions {
		total += f.ledger.buffered + len(f.ledger.flows)*flowCost
	}
	if total > bound || total < bound/2 || len(neighbour.flows) != 5 {
		t.Errorf("the ledgers take %d of %d bytes, and the neighbour has %d of its 5 connections", total, bound, len(neighbour.flows))
	}
}
