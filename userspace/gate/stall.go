package gate

import (
	"context"
	"time"

	"egress-guard/userspace/gate/pulse"
)

// startPulse beats until Yield.
func (g *Gate) startPulse() error {
	heartbeat, err := g.Datapath.Heartbeat()
	if err != nil {
		return err
	}
	g.pulse = pulse.New(pulse.Options{
		Timeout: g.StallTimeout, Beat: heartbeat.Beat, Prod: g.prod,
		// During a stall the kernel lets go of connections, and with the next beat it
		// adopts them anew. By then no record from before may be left to act on.
		Recover: g.catchUp,
		Recovered: func(silence time.Duration) {
			g.Logger.Warn("the agent was stalled, so onAgentDown applied; guarding again", "stalled", silence.Round(time.Millisecond).String())
		},
	})
	ctx, cancel := context.WithCancel(context.Background())
	g.stopPulse = cancel
	g.reading.Go(func() { g.pulse.Run(ctx) })
	return nil
}

// prod makes the ring's reader take a step. Until Start there is no reader, because a
// predecessor may still read the ring. The agent limits that wait itself, so prod counts it
// as progress.
func (g *Gate) prod() {
	if g.started.Load() {
		g.records.Rouse()
	} else {
		g.pulse.Step()
	}
}

// Stalled reports whether the kernel has stopped waiting for this gate.
func (g *Gate) Stalled() bool { return g.pulse.Stalled() }

// Stalls returns how often it has done so, before guarding resumed.
func (g *Gate) Stalls() uint64 { return g.pulse.Stalls() }
