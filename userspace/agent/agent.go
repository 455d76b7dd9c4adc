// Package agent wires the parts together, and owns the order in which they
// start, pass to a successor, and stop.
//
// A new agent first builds all that it needs beside the running one, which
// changes no traffic, so that it can fail without harm. Then it takes the counts,
// and replaces the kernel's programs. Only then does the old one drain. Package
// upgrade has what the two say to each other.
package agent

import (
	"context"
	"errors"
	"os"
	"runtime/debug"
	"sync/atomic"
	"time"

	"egress-guard/loader"
	"egress-guard/policy"
	"egress-guard/userspace/admin"
	"egress-guard/userspace/agent/upgrade"
	"egress-guard/userspace/decide"
	"egress-guard/userspace/functions"
	"egress-guard/userspace/functions/kube"
	"egress-guard/userspace/gate"
	"egress-guard/userspace/gate/arrivals"
	"egress-guard/userspace/gate/namespaces"
	"egress-guard/userspace/limiter"
	"egress-guard/userspace/limiter/store"
	"egress-guard/userspace/linux/cgroups"
	"egress-guard/userspace/logs"
	"egress-guard/userspace/proxy"
	"egress-guard/userspace/proxy/ca"
)

type agent struct {
	Config
	*crew
	started    time.Time
	state      loader.State
	lock       *os.File
	complaints *logs.Throttle

	authority *ca.Authority // nil without --ca-dir
	policies  *policy.Dir
	watcher   *policy.Watcher
	datapath  *loader.Datapath
	table     *limiter.Table
	store     *store.Store // nil without --store
	arrivals  *arrivals.Observer
	pods      *kube.Pods // nil without --node-name
	guard     *decide.Guard
	roster    *functions.Roster
	proxy     *proxy.Proxy
	gate      *gate.Gate

	commandSocket, takeoverSocket *admin.Listener

	desk       desk
	metrics    endpoint
	commands   *admin.Server
	succession *upgrade.Succession
	alone      chan struct{} // closed once no earlier agent drains

	announced, stopping atomic.Bool
	successorsDrain     atomic.Int64 // the successor's --drain-timeout, once it has taken over
	scanned             atomic.Pointer[[]namespaces.Function]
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
	a := &agent{Config: config, crew: newCrew(), started: time.Now(), state: loader.State(config.StateDir)}
	a.complaints = logs.NewThrottle(1.0/60, 1)
	a.scanned.Store(new([]namespaces.Function))

	previous, err := a.claim(ctx)
	if err != nil {
		return err
	}
	defer a.lock.Close()
	defer a.metrics.close()
	inherited := a.state.Attached()
	if err := a.start(ctx, previous); err != nil {
		err = errors.Join(err, a.close())
		if previous != nil {
			previous.Close() // it puts its own programs back, and clears up after us
			return err
		}
		if inherited { // an earlier agent's programs stay, so onAgentDown: deny still holds
			return err
		}
		return errors.Join(err, a.state.Clear())
	}

	select {
	case <-ctx.Done():
		a.Logger.Info("stopping", "drainTimeout", a.DrainTimeout.String())
	case <-a.succession.Succeeded():
		a.Logger.Info("a successor has taken over; draining", "drainTimeout", a.DrainTimeout.String())
	case err = <-a.failed:
	}
	superseded, stopErr := a.stop()
	if superseded && a.Linger && stopErr == nil {
		debug.FreeOSMemory()
		<-ctx.Done()
	}
	return errors.Join(err, stopErr)
}

func (a *agent) start(ctx context.Context, previous *upgrade.Predecessor) error {
	if previous != nil {
		if err := a.matchPredecessor(previous); err != nil {
			return err
		}
	}
	set, err := a.loadPolicies(previous)
	if err != nil {
		return err
	}
	if err := a.listenForMetrics(previous); err != nil {
		return err
	}
	if err := a.listenInStateDir(); err != nil {
		return err
	}
	if err := a.build(ctx, set); err != nil {
		return err
	}
	a.noteProblems(a.gate.Scan())

	if previous != nil {
		if err := a.guardsAsMuch(previous); err != nil {
			return err
		}
		if err := a.takeCounts(ctx, previous); err != nil {
			return err
		}
	}
	if err := ctx.Err(); err != nil {
		return errStopped
	}
	if err := a.datapath.Attach(a.CgroupRoot); err != nil {
		return err
	}
	if previous != nil {
		if err := a.dismiss(previous); err != nil {
			return err
		}
	} else if err := a.state.ResetStranded(); err != nil {
		a.Logger.Warn("cannot reset the connections that an earlier agent has answered on", "error", err)
	}
	a.loadOrders()
	// The predecessor has stopped reading the ring. What was held since waits there.
	a.arrivals.Start()
	a.gate.Start(a.fail)
	a.announce(previous)
	return nil
}

// announce starts what only the owner of the state directory may do. There is
// no way back from here, so all that can fail has been done before.
func (a *agent) announce(previous *upgrade.Predecessor) {
	a.gate.Own(true)
	a.savePolicies()
	a.succession, a.alone = a.newSuccession(), make(chan struct{})
	a.register()
	a.resumeBlocks()

	if err := errors.Join(a.commandSocket.Publish(), a.takeoverSocket.Publish()); err != nil {
		a.Logger.Error("commands and successors cannot reach this agent; it guards all the same", "error", err)
	}
	a.commands = admin.ServeCommands(a.commandSocket, a, a, a)
	a.announced.Store(true) // whoever sees the agent ready may ask for its status
	if a.metrics.inherited {
		a.serveMetrics()
	}
	a.succession.Serve(a.takeoverSocket.UnixListener)

	a.background(func() { a.table.Sweep(a.work, a.CleanupInterval) })
	a.background(func() { a.gate.Follow(a.work, a.noteScan) })
	a.background(func() { a.followOrders(a.work) })
	a.background(func() { a.reviewUnread(nil) })
	a.spawn(func() error { return a.roster.AwaitRootLoss(a.work) })
	a.background(func() { a.watcher.Watch(a.work, a.reload) })
	if a.authority != nil {
		a.spawn(func() error { return a.authority.Watch(a.work, a.Logger, a.policies.Reload) })
	}
	a.background(func() {
		a.outlive(previous)
		debug.FreeOSMemory() // loading leaves megabytes of garbage
	})

	a.Logger.Info("guarding", "version", a.Version, "policies", len(a.roster.Policies().Policies),
		"cgroupRoot", a.CgroupRoot, "metricsAddr", a.metrics.listener.Addr().String(), "takeover", previous != nil)
	a.background(a.attendSystemd)
}
