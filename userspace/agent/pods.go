package agent

import (
	"context"
	"time"

	"egress-guard/policy"
	"egress-guard/userspace/functions/kube"
)

// syncPatience is how long a start waits for the API server before it goes on
// with the pods that the last agent knew.
const syncPatience = 10 * time.Second

// watchPods starts a.pods if there is a node to watch. The channel tells of changes.
func (a *agent) watchPods(ctx context.Context, set *policy.Set) (<-chan struct{}, error) {
	if a.NodeName == "" {
		return nil, nil
	}
	changed := make(chan struct{}, 1)
	var err error
	a.pods, err = kube.Start(a.work, kube.Options{
		NodeName: a.NodeName, Kubeconfig: a.Kubeconfig, DaemonSet: a.DaemonSet,
		CgroupRoot: a.CgroupRoot, StateDir: a.StateDir, Logger: a.Logger,
		Changed: func() {
			select {
			case changed <- struct{}{}:
			default:
			}
		},
	})
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, syncPatience)
	defer cancel()
	for set.HasPods() && !a.pods.Synced() && ctx.Err() == nil {
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
	return changed, nil
}

func (a *agent) followPods(changed <-chan struct{}) {
	for {
		select {
		case <-changed:
			a.roster.Reclassify()
		case <-a.work.Done():
			return
		}
	}
}
