package agent

import (
	"context"
	"time"

	"egress-guard/policy"
	"egress-guard/userspace/functions/kube"
)

// listWait is how long a start waits for the node's pods. It does not follow
// --stall-timeout, because it is the API server that is slow.
const listWait = 10 * time.Second

// watchPods starts a.pods if there is a node to watch.
func (a *agent) watchPods(ctx context.Context, set *policy.Set) error {
	if a.NodeName == "" {
		return nil
	}
	var err error
	a.pods, err = kube.Start(a.work, kube.Options{
		NodeName: a.NodeName, Kubeconfig: a.Kubeconfig, DaemonSet: a.DaemonSet,
		CgroupRoot: a.CgroupRoot, StateDir: a.StateDir, ReadState: a.readState, Logger: a.Logger,
	})
	if err != nil {
		return err
	}
	a.background(a.pods.Wait)
	if a.StartupTaint != "" {
		a.background(func() { a.pods.RemoveTaint(a.work, a.StartupTaint, a.ready) })
	}

	// After this wait, it goes on with the pods that the last agent knew.
	ctx, cancel := a.awaitAtMost(ctx, listWait, "the API server to list the node's pods")
	defer cancel()
	for set.HasPods() && !a.pods.Synced() && ctx.Err() == nil {
		select {
		case <-a.pods.Changed():
		case <-ctx.Done():
		}
	}
	return nil
}
