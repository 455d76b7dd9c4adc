package agent

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"egress-guard/userspace/agent/upgrade"
	"egress-guard/userspace/gate/namespaces"
	"egress-guard/userspace/linux/cgroups"
)

// claim takes the state directory, or meets the agent that has it.
func (a *agent) claim(ctx context.Context) (previous *upgrade.Predecessor, err error) {
	ctx, cancel := a.await(ctx, meetingStalls, "the agent that holds "+a.StateDir+" to hand it over")
	defer cancel()
	a.lock, previous, err = upgrade.Claim(ctx, a.StateDir)
	if errors.Is(err, context.Canceled) {
		return nil, errStopped
	}
	return previous, err
}

// matchPredecessor refuses flags under which this agent could not go on with the
// other's connections and cgroups.
func (a *agent) matchPredecessor(previous *upgrade.Predecessor) error {
	if previous.Mark != a.Mark {
		return fmt.Errorf("the running agent has --mark %#x; use that, or stop it first", previous.Mark)
	}
	if err := a.state.AdoptPins(previous.BPFFS); err != nil {
		return err
	}
	theirs, err := a.state.AttachedCgroup()
	if err != nil {
		return err
	}
	ours, err := cgroups.ID(a.CgroupRoot)
	if err == nil && theirs != 0 && theirs != ours {
		err = fmt.Errorf("the running agent has another --cgroup-root than %s; use the same, or stop it first", a.CgroupRoot)
	}
	return err
}

// guardsAsMuch refuses to take over if this agent fails a function that the
// predecessor does not.
func (a *agent) guardsAsMuch(previous *upgrade.Predecessor) error {
	for _, f := range a.failing() {
		if !slices.Contains(previous.Failing, f.Name) {
			return fmt.Errorf("this agent could not guard function %s, so the running one goes on: %s", f.Name, f.Fault)
		}
	}
	return nil
}

// failing returns the functions that a fault of this agent's leaves unguarded.
func (a *agent) failing() []namespaces.Function {
	return slices.DeleteFunc(slices.Clone(*a.scanned.Load()), func(f namespaces.Function) bool { return f.Fault == "" })
}

func (a *agent) takeCounts(ctx context.Context, previous *upgrade.Predecessor) error {
	ctx, cancel := a.await(ctx, stepStalls, "the running agent's counts")
	defer cancel()
	if err := previous.TakeCounts(ctx, a.arrivals.Restore, a.table.TakeOver); err != nil {
		return fmt.Errorf("%w: %w", errTakeover, err)
	}
	return nil
}

// dismiss returns once the predecessor reads the ring no more. One that does not
// answer is killed: it would resign as soon as it went on, so it cannot be left in
// charge, and it may be in the middle of a record, so the ring cannot be shared.
func (a *agent) dismiss(previous *upgrade.Predecessor) error {
	ctx, cancel := a.await(context.Background(), stepStalls, "the running agent to stop serving")
	defer cancel()
	if previous.Dismiss(ctx, upgrade.Terms{TookMetrics: a.metrics.inherited, DrainTimeout: a.DrainTimeout}) {
		return nil
	}
	if previous.AwaitDeath(ctx) != nil {
		a.Logger.Warn("the running agent does not answer; killing it")
		ctx, cancel := a.await(context.Background(), stepStalls, "the running agent to die")
		defer cancel()
		if err := errors.Join(previous.Kill(), previous.AwaitDeath(ctx)); err != nil {
			return fmt.Errorf("%w: %w", errTakeover, err)
		}
	}
	if !a.state.Attached() {
		return fmt.Errorf("%w: it has exited meanwhile, and taken the programs with it", errTakeover)
	}
	// If it gave up on this agent first, it has put its own programs back.
	if err := a.datapath.Attach(a.CgroupRoot); err != nil {
		return fmt.Errorf("%w: %w", errTakeover, err)
	}
	return nil
}
