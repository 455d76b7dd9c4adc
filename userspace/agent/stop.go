package agent

import (
	"context"
	"slices"
	"sync"

	"egress-guard/policy"
)

// stop drains, and then removes what no successor needs. Each step needs all
// that the later ones take away.
func (a *agent) stop() (superseded bool, err error) {
	a.stopping.Store(true)
	deadline, cancel := context.WithTimeout(context.Background(), a.DrainTimeout)
	defer cancel()

	// 1. The kernel sends no new connection here, and the open ones finish. All
	// parts still run, for requests are still charged.
	a.datapath.Retire()
	a.drain(deadline)

	// 2. A predecessor that still drains needs this agent's routing and counts.
	select {
	case <-a.alone:
	case <-deadline.Done():
	}

	// 3. A successor is welcome until here. After this it is settled who owns the
	// state directory, and no takeover touches the parts.
	superseded = a.succession.End(deadline)

	// 4. Whether to go on denying is asked of parts that must still be running.
	deny := !superseded && a.denies()

	// 5. The goroutines end, and then the parts are closed.
	a.close()

	// 6. What is left in the kernel is cleared by the successor, which waits for
	// this word, or else by this agent, which still holds the lock.
	a.succession.Close()
	if superseded {
		return true, nil
	}
	if deny {
		a.Logger.Warn("policies with onAgentDown: deny stay in force until an agent runs again; " +
			"'egress-guard uninstall' ends that")
	}
	return false, clearState(a.StateDir, deny)
}

// drain returns when no connection is left. It cuts those that outlast ctx.
func (a *agent) drain(ctx context.Context) {
	// The gate waits for connections that only the proxy can end, so the two
	// drain side by side.
	var early sync.WaitGroup
	early.Go(func() { a.proxy.Drain(ctx) })
	a.steerer.Drain(ctx)
	early.Wait()
	// The gate may have handed over more since the proxy first ran empty.
	a.proxy.Drain(ctx)
}

// denies reports whether the kernel should go on refusing after this agent.
func (a *agent) denies() bool {
	deny := slices.ContainsFunc(a.roster.Policies().Policies, func(p *policy.Policy) bool { return p.DenyWhenDown })
	return deny && (a.pods == nil || !a.pods.Uninstalled(a.work))
}

// close closes as much as has been built. All that calls the parts ends first:
// the commands, the scrapes, and the agent's own goroutines.
func (a *agent) close() {
	a.commands.Close()
	a.commands.Wait()
	a.metrics.withdraw()
	a.crew.close()
}
