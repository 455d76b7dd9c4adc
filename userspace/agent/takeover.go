package agent

import (
	"errors"

	"egress-guard/userspace/agent/upgrade"
)

// newSuccession prepares to pass this agent's place on to the next.
func (a *agent) newSuccession() *upgrade.Succession {
	return upgrade.NewSuccession(upgrade.Estate{
		Offer:          upgrade.Offer{Mark: a.Mark, Namespace: a.metrics.namespace, MetricsAddr: a.MetricsAddr},
		Lock:           a.lock,
		Metrics:        a.metrics.listener,
		Patience:       meetingStalls * a.StallTimeout,
		Describe:       a.standing,
		OpenBPFFS:      a.state.SharePins,
		SnapshotTraces: a.arrivals.Snapshot,
		HandOverCounts: a.table.HandOver,
	}, a, a.Logger)
}

func (a *agent) standing() upgrade.Standing {
	standing := upgrade.Standing{Policies: a.policies.LastGood()}
	for _, f := range a.failing() {
		standing.Failing = append(standing.Failing, f.Name)
	}
	return standing
}

// Pause implements [upgrade.Owner].
func (a *agent) Pause() {
	a.gate.Own(false)
	a.gate.StopAnswering() // a successor that dies would have the kernel reset those connections
}

// Resume implements [upgrade.Owner]. The successor may have replaced the
// kernel's programs, so this agent puts its own back.
func (a *agent) Resume() {
	if err := a.datapath.Attach(a.CgroupRoot); err != nil {
		a.fail(err)
	}
	a.gate.Own(true)
	a.gate.ResumeAnswering()
	select {
	case <-a.alone:
		a.clearLeftovers()
	default: // a predecessor still drains, and outlive will do it
	}
}

// Resign implements [upgrade.Owner].
func (a *agent) Resign(terms upgrade.Terms) {
	a.stopping.Store(true)
	a.gate.Yield()
	a.arrivals.Yield()
	a.successorsDrain.Store(int64(terms.DrainTimeout))
	a.commands.Close()
	if terms.TookMetrics {
		a.metrics.close()
	}
}

// outlive closes a.alone once the predecessor, if any, has exited, and then
// clears up after it.
func (a *agent) outlive(previous *upgrade.Predecessor) {
	if previous != nil {
		defer previous.Close()
		if !previous.AwaitExit(a.work) {
			return
		}
	}
	close(a.alone)
	a.succession.WhileOwner(a.clearLeftovers)
}

// clearLeftovers removes what only agents that have exited had use for.
func (a *agent) clearLeftovers() {
	err := errors.Join(a.datapath.ForgetOtherAgents(), a.datapath.ForgetLegacy(), a.gate.RestoreLeftovers())
	if left := a.gate.Reclaim(); left != nil {
		a.Logger.Info("new connections are a few percent slower until the agent is restarted", "cause", left)
	} else {
		err = errors.Join(err, a.datapath.AllowSeats())
	}
	if err != nil {
		a.Logger.Warn("cannot clear up after another agent", "error", err)
	}
}
