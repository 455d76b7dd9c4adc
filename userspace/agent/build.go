package agent

import (
	"context"
	"crypto/x509"

	"egress-guard/loader"
	"egress-guard/policy"
	"egress-guard/userspace/decide"
	"egress-guard/userspace/decide/listeners"
	"egress-guard/userspace/functions"
	"egress-guard/userspace/gate"
	"egress-guard/userspace/gate/arrivals"
	"egress-guard/userspace/limiter"
	"egress-guard/userspace/limiter/store"
	"egress-guard/userspace/linux/memory"
	"egress-guard/userspace/linux/rush"
	"egress-guard/userspace/proxy"
	"egress-guard/userspace/proxy/ca"
)

// build makes all parts, and changes no traffic.
func (a *agent) build(ctx context.Context, set *policy.Set) (err error) {
	var roots *x509.CertPool // parsing the system's is a quarter of the start, and only inspection needs them
	if a.CADir != "" || a.UpstreamCA != "" {
		if roots, err = ca.UpstreamRoots(a.UpstreamCA); err != nil {
			return err
		}
	}
	if a.MountBPFFS {
		if err := loader.EnsureBPFFS(a.BPFFS); err != nil {
			return err
		}
	}
	if err := a.state.Mount(a.BPFFS); err != nil {
		return err
	}
	// This comes before the agent's first connection, which it exempts.
	if a.datapath, err = loader.Load(a.state, a.Mark, a.MaxConnections); err != nil {
		return err
	}
	a.onClose(a.datapath.Close)

	a.table = limiter.NewTable(a.MaxTraces)
	a.table.SetPatience(stepStalls * a.StallTimeout)
	if a.arrivals, err = arrivals.New(a.CgroupRoot, a.datapath, a.Logger); err != nil {
		return err
	}
	a.onClose(a.arrivals.Close)
	deciding := decide.Options{Limiter: a.table, Logger: a.Logger, Received: a.arrivals, Served: a.arrivals, Listens: listeners.New(a.CgroupRoot).Listens}
	if a.Store.URL != "" {
		a.Store.Logger = a.Logger
		if a.store, err = store.Open(a.table, a.Store); err != nil {
			return err
		}
		a.onClose(a.store.Close)
		deciding.Limiter, deciding.Remote = a.store, true
	}
	selecting := functions.Options{Root: a.CgroupRoot, Kernel: a.datapath, Arrivals: a.arrivals, Logger: a.Logger}
	if err := a.watchPods(ctx, set); err != nil {
		return err
	}
	if a.pods != nil {
		deciding.OnRefusal, selecting.Pods = a.pods.Refused, a.pods
	}

	deciding.Memory = memory.NewPool()
	limit := memory.NewLimit(deciding.Memory, a.Logger)
	a.background(func() { limit.Follow(a.work) })
	a.arrivals.KeepBeside(deciding.Memory)

	gauge := rush.NewGauge()
	deciding.OnRequest = gauge.Count
	a.background(func() {
		if err := gauge.Follow(a.work, rush.Batch); err != nil {
			a.Logger.Warn("cannot change the agent's scheduling, so it is slower when no CPU is idle", "error", err)
		}
	})

	a.guard = decide.New(deciding)
	a.onClose(func() { a.attempt(1, "the last refusals to be diagnosed and logged", a.guard.Flush) })
	selecting.Guard = a.guard
	if a.roster, err = functions.New(selecting, set); err != nil {
		return err
	}
	a.onClose(func() { _ = a.roster.Close() })

	a.proxy = proxy.New(proxy.Options{Logger: a.Logger, CA: a.authority, UpstreamRoots: roots})
	a.background(func() { a.proxy.KeepWithin(a.work, deciding.Memory) })
	a.gate, err = gate.New(gate.Options{
		Datapath: a.datapath, State: a.state, Roster: a.roster, Guard: a.guard, Serve: a.proxy.Serve, Logger: a.Logger,
		KeepAlive: a.KeepAlive, StallTimeout: a.StallTimeout,
	})
	if err != nil {
		return err
	}
	a.onClose(a.gate.Close)
	a.arrivals.Connect(arrivals.Charging{Guard: a.guard, Roster: a.roster, Sockets: a.gate.Sockets})
	return nil
}
