package agent

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"egress-guard/policy"
	"egress-guard/userspace/linux/disk"
)

// stop drains, and then removes what no successor needs. Each step needs all
// that the later ones take away.
func (a *agent) stop() (superseded bool, err error) {
	a.stopping.Store(true)
	deadline, cancel := a.drainDeadline()
	defer cancel()

	// 1. The kernel holds no more requests for this agent, and the relayed
	// connections finish. All parts still run, for their requests are still charged.
	a.gate.StopAnswering() // or the kernel would reset those connections
	a.datapath.Retire()
	a.gate.Yield()
	a.arrivals.Yield()
	a.drain(deadline)

	// 2. A predecessor that still drains needs the namespaces, and this agent's counts.
	select {
	case <-a.alone:
	case <-deadline.Done():
	}

	// 3. A successor is welcome until here. After this it is settled who owns the
	// state directory, and no takeover touches the parts.
	superseded = a.succession.End(deadline)

	// 4. Whether to go on denying is asked of parts that must still be running.
	deny := !superseded && a.denies()
	if deny {
		a.gate.Own(false) // the TC programs stay, to reset the connections that go on asking
	}

	// 5. The goroutines end, and then the parts are closed.
	unclosed := a.close()
	a.gate.Own(false) // if it is still open, it must not repair what is cleared below

	// 6. What is left in the kernel is cleared by the successor, which waits for
	// this word, or else by this agent, which still holds the lock.
	if superseded {
		a.attempt(1, "the state directory", disk.State.Flush)
		a.succession.Close()
		return true, unclosed
	}
	if deny {
		a.Logger.Warn("policies with onAgentDown: deny stay in force until an agent runs again; " +
			"'egress-guard uninstall' ends that")
	}
	var uncleared error
	if !a.attempt(stepStalls, "the state directory to be cleared", func() {
		uncleared = errors.Join(clearState(a.StateDir, deny), a.dropEndedOrders())
		disk.State.Flush()
	}) {
		return false, errors.New("the state directory does not answer; 'egress-guard uninstall' clears up once it does")
	}
	return false, errors.Join(unclosed, uncleared)
}

// drainDeadline ends after --drain-timeout, or after a successor's if that is
// longer. So an operator can give long streams more time with the upgrade itself.
func (a *agent) drainDeadline() (context.Context, context.CancelFunc) {
	began := time.Now()
	ctx, cancel := context.WithCancel(context.Background())
	go func() {
		defer cancel()
		for {
			left := max(a.DrainTimeout, time.Duration(a.successorsDrain.Load())) - time.Since(began)
			if left <= 0 {
				return
			}
			select {
			case <-time.After(left):
			case <-ctx.Done():
				return
			}
		}
	}()
	return ctx, cancel
}

// drain returns when no relayed connection is left. It cuts those that outlast ctx.
func (a *agent) drain(ctx context.Context) {
	// The gate waits for connections that only the proxy can end, so the two
	// drain side by side.
	var early sync.WaitGroup
	early.Go(func() { a.proxy.Drain(ctx) })
	a.gate.Drain(ctx)
	early.Wait()
	// The gate may have handed over more since the proxy first ran empty.
	a.proxy.Drain(ctx)
}

// denies reports whether the kernel should go on refusing after this agent.
func (a *agent) denies() bool {
	deny := slices.ContainsFunc(a.roster.Policies().Policies, func(p *policy.Policy) bool { return p.DenyWhenDown })
	if !deny || a.pods == nil {
		return deny
	}
	ctx, cancel := a.await(a.work, 1, "the API server to say whether the agent has been uninstalled")
	defer cancel()
	return !a.pods.Uninstalled(ctx)
}

// close closes as much as has been built. All that calls the parts ends first:
// the commands, the scrapes, and the agent's own goroutines. If one of those is
// stuck, as on a disk, the parts are left to end with the process.
func (a *agent) close() error {
	if !a.attempt(stepStalls, "commands, scrapes and background work to end", func() {
		a.commands.Close()
		a.commands.Wait()
		a.metrics.withdraw()
		a.crew.stop()
	}) {
		return errors.New("some work was stuck, and has been left unfinished")
	}
	a.crew.close()
	return nil
}
