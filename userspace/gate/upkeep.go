package gate

import (
	"context"
	"time"

	"egress-guard/userspace/gate/namespaces"
)

const scanInterval = time.Second

// Scan finds the namespaces that functions run in now, and changes nothing.
func (g *Gate) Scan() []namespaces.Function { return g.namespaces.Scan(g.Roster.Functions()) }

// Rescan has Follow scan now. A connection can be adopted without a delay only in
// a namespace that is prepared.
func (g *Gate) Rescan() {
	select {
	case g.rescan <- struct{}{}:
	default:
	}
}

// Follow scans until ctx ends, prepares the new namespaces that it finds, and
// reports each result. It also clears up after relays and functions that have ended.
func (g *Gate) Follow(ctx context.Context, report func([]namespaces.Function)) {
	for {
		start := time.Now()
		report(g.namespaces.ScanAndPrepare(g.Roster.Functions()))
		// A large node is scanned less often: no call depends on it.
		pause := min(max(scanInterval, 100*time.Since(start)), 5*scanInterval)
		if _, err := g.relays.reap(); err != nil {
			g.warn("", "cannot remove a relay that has ended", err)
		}
		g.relays.closeOrphans(g.namespaces.Tidy(start))
		select {
		case <-ctx.Done():
			return
		case <-g.rescan:
		case <-time.After(pause):
		}
	}
}
