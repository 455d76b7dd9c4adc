// Package agent wires the parts together, and owns the order in which they
// start, pass to a successor, and stop.
//
// One agent at a time owns a state directory, by a lock that it passes on. A
// new one first builds all that it needs beside the old, which changes no
// traffic, so that it can fail without harm. Then it takes the counts, and
// replaces the kernel's programs. Only then does the old one drain.
package agent

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"runtime/debug"
	"slices"
	"sync/atomic"
	"time"

	"egress-guard/loader"
	"egress-guard/policy"
	"egress-guard/userspace/admin"
	"egress-guard/userspace/decide"
	"egress-guard/userspace/functions"
	"egress-guard/userspace/functions/kube"
	"egress-guard/userspace/gate"
	"egress-guard/userspace/gate/arrivals"
	"egress-guard/userspace/limiter"
	"egress-guard/userspace/limiter/store"
	"egress-guard/userspace/linux/cgroups"
	"egress-guard/userspace/proxy"
	"egress-guard/userspace/proxy/ca"
)

type agent struct {
	Config
	started time.Time
	state   loader.State
	lock    *os.File

	// work outlives the signal to stop: a drain needs all parts running.
	work   context.Context
	failed chan error
	undo   []func() // in the order of building

	authority *ca.Authority // nil without --ca-dir
	policies  *policy.Dir
	datapath  *loader.Datapath
	table     *limiter.Table
	store     *store.Store // nil without --store
	inbound   *arrivals.Observer
	pods      *kube.Pods // nil without --node-name
	guard     *decide.Guard
	roster    *functions.Roster
	proxy     *proxy.Proxy
	steerer   *gate.Steerer

	metrics    endpoint
	commands   *admin.Server
	succession *succession
	alone      chan struct{} // closed once no earlier agent drains

	announced, stopping atomic.Bool
	scanned             atomic.Pointer[[]gate.Function]
}

var (
	errTakeover = errors.New("take over from the running agent")
	errStopped  = errors.New("stopped while starting")
)

// Run guards until ctx ends or a successor takes over, and then drains.
func Run(ctx context.Context, config Config) error {
	if err := config.validate(); err != nil {
		return err
	}
	if err := CheckPrivileges(); err != nil {
		return err
	}
	var err error
	if config.CgroupRoot, err = cgroups.Root(config.CgroupRoot); err != nil {
		return err
	}
	err = run(ctx, config)
	if errors.Is(err, errTakeover) && ctx.Err() == nil { // most likely it has died, and nobody guards
		config.Logger.Warn("starting afresh", "error", err)
		err = run(ctx, config)
	}
	return err
}

func run(ctx context.Context, config Config) (err error) {
	a := &agent{Config: config, started: time.Now(), state: loader.State(config.StateDir), failed: make(chan error, 1)}

	var previous *predecessor
	if a.lock, previous, err = claim(ctx, a.StateDir); err != nil {
		return err
	}
	defer a.lock.Close()
	defer a.metrics.close()
	inherited := a.state.Attached()
	if err := a.start(ctx, previous); err != nil {
		a.close()
		if previous != nil {
			previous.close() // it puts its own programs back, and clears up after us
			return err
		}
		// What an earlier agent left to deny with stays.
		return errors.Join(err, a.state.Clear(inherited))
	}

	select {
	case <-ctx.Done():
		a.Logger.Info("stopping", "drainTimeout", a.DrainTimeout.String())
	case <-a.succession.succeeded:
		a.Logger.Info("a successor has taken over; draining", "drainTimeout", a.DrainTimeout.String())
	case err = <-a.failed:
	}
	superseded, stopErr := a.stop()
	if superseded && a.Linger {
		debug.FreeOSMemory()
		<-ctx.Done()
	}
	return errors.Join(err, stopErr)
}

func (a *agent) start(ctx context.Context, previous *predecessor) error {
	var cancel context.CancelFunc
	a.work, cancel = context.WithCancel(context.Background())
	defer func() { a.onClose(cancel) }()

	if previous != nil {
		if previous.Mark != a.Mark {
			return fmt.Errorf("the running agent has --mark %#x; use that, or stop it first", previous.Mark)
		}
		if err := a.state.AdoptPins(previous.bpffs); err != nil {
			return err
		}
	}
	set, err := a.loadPolicies(previous != nil)
	if err != nil {
		return err
	}
	if err := a.listenForMetrics(previous); err != nil {
		return err
	}
	if err := a.build(ctx, set); err != nil {
		return err
	}

	if previous != nil {
		if err := previous.takeCounts(ctx, a); err != nil {
			return fmt.Errorf("%w: %w", errTakeover, err)
		}
	}
	if err := ctx.Err(); err != nil {
		return errStopped
	}
	a.spawn(func() error { return a.datapath.ReadEvents(a.work, a.steerer) })
	if err := a.datapath.Attach(a.CgroupRoot); err != nil {
		return err
	}
	if previous != nil {
		previous.dismiss(a.metrics.inherited)
	}
	a.announce(previous)
	return nil
}

// announce starts what only the owner of the state directory may do. There is
// no way back from here, so a failure stops the agent as a signal would.
func (a *agent) announce(previous *predecessor) {
	a.steerer.Own(true)
	a.savePolicies()
	a.scanned.Store(new([]gate.Function))
	a.succession, a.alone = newSuccession(a), make(chan struct{})
	a.register()

	if commands, err := admin.Listen(a.StateDir, admin.Socket); err != nil {
		a.fail(err)
	} else {
		a.commands = admin.ServeCommands(commands, a, a.guard.Chains())
	}
	a.announced.Store(true) // whoever sees the agent ready may ask for its status
	if a.metrics.inherited {
		a.serveMetrics()
	}
	if err := a.succession.listen(); err != nil {
		a.fail(err)
	}

	go a.table.Sweep(a.work, a.CleanupInterval)
	go a.steerer.Follow(a.work, a.noteScan)
	a.spawn(func() error { return a.roster.AwaitRootLoss(a.work) })
	a.spawn(func() error { return a.policies.Watch(a.work, a.reload) })
	if a.authority != nil {
		a.spawn(func() error { return a.authority.Watch(a.work, a.Logger, a.policies.Reload) })
	}
	go func() {
		if previous != nil {
			previous.awaitExit()
		}
		close(a.alone)
		a.succession.whileAlone(a.clearLeftovers)
		debug.FreeOSMemory() // loading leaves megabytes of garbage
	}()

	a.Logger.Info("guarding", "version", a.Version, "policies", len(a.roster.Policies().Policies),
		"cgroupRoot", a.CgroupRoot, "metricsAddr", a.metrics.listener.Addr().String(), "takeover", previous != nil)
	if err := notifySystemd(); err != nil {
		a.Logger.Warn("cannot tell systemd that the agent is ready", "error", err)
	}
}

// clearLeftovers removes what only agents that have exited had use for.
func (a *agent) clearLeftovers() {
	if err := errors.Join(a.datapath.ForgetOtherAgents(), a.steerer.RestoreLeftovers()); err != nil {
		a.Logger.Warn("cannot clear up after another agent", "error", err)
	}
}

func notifySystemd() error {
	socket := os.Getenv("NOTIFY_SOCKET")
	if socket == "" {
		return nil
	}
	conn, err := net.Dial("unixgram", socket)
	if err != nil {
		return err
	}
	defer conn.Close()
	_, err = conn.Write([]byte("READY=1"))
	return err
}

// stop drains, and then removes what no successor needs.
func (a *agent) stop() (superseded bool, err error) {
	a.stopping.Store(true)
	deadline, cancel := context.WithTimeout(context.Background(), a.DrainTimeout)
	defer cancel()

	a.datapath.Retire()
	go a.proxy.Drain(deadline)
	a.steerer.Drain(deadline)
	a.proxy.Drain(deadline)
	select {
	case <-a.alone: // a predecessor's connections need the routing, and this table, too
	case <-deadline.Done():
	}

	// A successor is welcome until here.
	if a.succession.end(deadline) {
		a.close()
		a.succession.close()
		return true, nil
	}
	deny := a.denies()
	a.close()
	if deny {
		a.Logger.Warn("policies with onAgentDown: deny stay in force until an agent runs again; " +
			"'egress-guard uninstall' ends that")
	}
	return false, clearState(a.StateDir, deny)
}

// denies reports whether the kernel should go on refusing after this agent.
func (a *agent) denies() bool {
	deny := slices.ContainsFunc(a.roster.Policies().Policies, func(p *policy.Policy) bool { return p.DenyWhenDown })
	return deny && (a.pods == nil || !a.pods.Uninstalled(a.work))
}

func (a *agent) onClose(undo func()) { a.undo = append(a.undo, undo) }

func (a *agent) close() {
	a.commands.Close()
	for _, undo := range slices.Backward(a.undo) {
		undo()
	}
}

// spawn runs a part without which the agent must not go on.
func (a *agent) spawn(run func() error) {
	go func() {
		if err := run(); err != nil {
			a.fail(err)
		}
	}()
}

func (a *agent) fail(err error) {
	select {
	case a.failed <- err:
	default:
	}
}
