// Package functions knows which cgroup belongs to which function, and keeps the
// kernel and the guard told of it as cgroups, pods and policies change.
//
// The deepest selected cgroup wins, and its descendants inherit from it. Where
// a cgroup that does not exist yet could be selected, its parent is "open": the
// kernel holds the SYNs of an unknown child until the roster has classified it.
//
// One goroutine reconciles, and every change takes the same four steps:
//
//  1. Gather the policies, the cgroups that the change touches, and their pods.
//  2. Compute the next snapshot from those, with no side effect.
//  3. Apply the difference to the arrivals, the callers and the kernel.
//  4. Publish the snapshot, which never changes again.
//
// Everyone else reads the published snapshot and takes no lock, so a slow step
// delays only the cgroups that the snapshot has no function for. The price is
// that readers lag: a call that the kernel holds in the third step waits for the
// fourth.
package functions

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"egress-guard/loader"
	"egress-guard/policy"
	"egress-guard/userspace/decide"
	"egress-guard/userspace/functions/kube"
	"egress-guard/userspace/linux/cgroups"
)

// Kernel is the part of the datapath that the roster fills.
type Kernel interface {
	SetCgroup(id uint64, c loader.Cgroup) error
	DeleteCgroup(id uint64) error
}

// Arrivals observes the requests that reach functions. It is told of each cgroup
// that a policy selects directly, before that cgroup's calls are judged. A Watch
// replaces any earlier one of the same path.
type Arrivals interface {
	Watch(function, cgroup string, p *policy.Policy)
	Forget(cgroup string)
}

// Pods is what the roster needs of a [kube.Pods].
type Pods interface {
	Select(set *policy.Set, cgroup string) kube.Match
	Changed() <-chan struct{}
	TakeChanged() []string
}

// Options configure a Roster.
type Options struct {
	Root     string // the directory of cgroup "/"
	Kernel   Kernel
	Guard    *decide.Guard
	Arrivals Arrivals
	Pods     Pods // nil outside Kubernetes
	Logger   *slog.Logger
}

// Roster is safe for concurrent use.
type Roster struct {
	current atomic.Pointer[snapshot]
	root    string
	tree    *cgroups.Tree // only the reconciler changes it

	requests chan request
	stop     chan struct{}
	running  sync.WaitGroup
}

// A request asks for a reconcile, and is answered once that is published.
type request struct {
	policies *policy.Set // to put in force, unless nil
	discover uint64      // a cgroup to look for, unless 0
	done     chan error
}

// New classifies all cgroups, and follows them until Close.
func New(options Options, set *policy.Set) (*Roster, error) {
	tree, err := cgroups.NewTree(options.Root)
	if err != nil {
		return nil, err
	}
	if err := tree.Rescan(); err != nil {
		return nil, errors.Join(err, tree.Close())
	}
	r := &Roster{root: options.Root, tree: tree, requests: make(chan request), stop: make(chan struct{})}
	reconciler := newReconciler(options, tree, &r.current)
	reconciler.reconcile(set)
	r.running.Go(func() { reconciler.run(r.requests, r.stop) })
	return r, nil
}

// Close stops following changes, and waits for a reconcile that is under way.
// The last snapshot can still be read.
func (r *Roster) Close() error {
	close(r.stop)
	r.running.Wait()
	return r.tree.Close()
}

// Policies returns the policies in force.
func (r *Roster) Policies() *policy.Set { return r.current.Load().policies }

// Apply puts other policies in force, on open connections too, and returns
// once they are.
func (r *Roster) Apply(set *policy.Set) {
	_ = r.ask(request{policies: set}) // only a discovery can fail
}

// ask waits for the reconciler. After Close it does nothing.
func (r *Roster) ask(req request) error {
	req.done = make(chan error, 1)
	select {
	case r.requests <- req:
		return <-req.done
	case <-r.stop:
		return nil
	}
}

// AwaitRootLoss returns an error once the root has been removed, which detaches
// the kernel's programs for good, or nil when ctx ends.
func (r *Roster) AwaitRootLoss(ctx context.Context) error {
	ticker := time.NewTicker(time.Second) // inotify reports no cgroup's own removal
	defer ticker.Stop()
	for !r.tree.RootGone() {
		select {
		case <-ctx.Done():
			return nil
		case <-ticker.C:
		}
	}
	return fmt.Errorf("the cgroup root %s has been removed; start the agent again once it exists", r.root)
}
