package functions

import (
	"cmp"
	"maps"
	"slices"
	"sync/atomic"

	"egress-guard/policy"
	"egress-guard/userspace/decide"
	"egress-guard/userspace/functions/kube"
	"egress-guard/userspace/linux/cgroups"
	"egress-guard/userspace/linux/turns"
)

// The reconciler makes the snapshots. It belongs to one goroutine.
type reconciler struct {
	Options

	tree    *cgroups.Tree
	current *atomic.Pointer[snapshot]
	// keyed keeps the metrics of a named function while it has no cgroup.
	keyed map[string]*decide.Caller
	// rejected are the paths of the cgroups that the kernel could not be told of.
	rejected []string
}

func newReconciler(options Options, tree *cgroups.Tree, current *atomic.Pointer[snapshot]) *reconciler {
	current.Store(newSnapshot(&policy.Set{}, map[uint64]*entry{}))
	return &reconciler{Options: options, tree: tree, current: current}
}

// run reconciles until stop is closed. What happens during one reconcile is
// taken up together in the next.
func (r *reconciler) run(requests <-chan request, stop <-chan struct{}) {
	var podsChanged <-chan struct{}
	if r.Pods != nil {
		podsChanged = r.Pods.Changed()
	}
	for {
		var req request
		select {
		case <-stop:
			return
		case <-r.tree.Changed():
		case <-podsChanged:
		case req = <-requests:
		}

		if err := r.tree.Update(); err != nil {
			r.Logger.Warn("cannot follow the cgroups; new ones are found by their first call", "error", err)
		}
		var err error
		if req.discover != 0 {
			err = r.tree.Discover(req.discover)
		}
		r.reconcile(cmp.Or(req.policies, r.current.Load().policies))
		if req.done != nil {
			req.done <- err
		}
	}
}

func (r *reconciler) reconcile(policies *policy.Set) {
	previous := r.current.Load()
	reloaded := policies != previous.policies
	change := r.gather(policies, reloaded)
	if len(change.stale) == 0 && len(change.removed) == 0 {
		return
	}
	next, diff := previous.next(change)

	// The order matters. A call may be judged as soon as its caller is bound, and
	// the kernel may send a cgroup's traffic as soon as it is told.
	r.tellArrivals(diff)
	if reloaded {
		r.bindKeyed(policies)
	}
	r.bindCallers(diff)
	r.tellKernel(diff)

	r.current.Store(next)
	close(previous.superseded)
}

// gather collects what has changed. Only a reload makes the whole tree stale.
func (r *reconciler) gather(policies *policy.Set, reloaded bool) change {
	added, removed := r.tree.TakeChanges()
	var subtrees []string
	if r.Pods != nil {
		subtrees = r.Pods.TakeChanged()
	}
	if reloaded {
		subtrees = []string{"/"}
	} else if len(added)+len(removed)+len(subtrees) > 0 {
		subtrees = append(subtrees, r.rejected...) // each change is a chance to try again
	}

	stale := added
	for _, top := range subtrees {
		stale = slices.AppendSeq(stale, r.tree.Subtree(top))
	}
	// A parent's path begins those of its children, so it sorts before them.
	slices.SortFunc(stale, func(a, b *cgroups.Cgroup) int { return cmp.Compare(a.Path, b.Path) })
	c := change{policies: policies, removed: removed, stale: slices.Compact(stale)}

	if r.Pods != nil {
		c.pods = make(map[uint64]kube.Match, len(c.stale))
		for _, cgroup := range c.stale {
			c.pods[cgroup.ID] = r.Pods.Select(policies, cgroup.Path)
		}
	}
	return c
}

// tellArrivals is the slow step: it may attach programs for each cgroup.
func (r *reconciler) tellArrivals(diff difference) {
	unwatched := map[string]bool{} // by path
	for _, e := range diff.removed {
		if e.top {
			unwatched[e.Path] = true
		}
	}
	for _, u := range diff.updated {
		turns.Breathe()
		selection := u.after.kernel.Selection
		switch {
		case u.after.top && (!u.before.top || u.rebinds()):
			r.Arrivals.Watch(selection.Function, u.after.Path, selection.Policy)
			delete(unwatched, u.after.Path) // it may have the path of one that has gone
		case u.before.top && !u.after.top:
			unwatched[u.after.Path] = true
		}
	}
	// These come last, because a function's received traces go with its last cgroup.
	for _, cgroup := range slices.Sorted(maps.Keys(unwatched)) {
		r.Arrivals.Forget(cgroup)
	}
}

// bindKeyed binds the new callers before it unbinds the old, so that a function
// which stays keeps its metrics.
func (r *reconciler) bindKeyed(policies *policy.Set) {
	old := r.keyed
	r.keyed = map[string]*decide.Caller{}
	for _, p := range policies.Policies {
		turns.Breathe()
		if p.Key != "" && r.keyed[p.Key] == nil {
			r.keyed[p.Key] = r.Guard.NewCaller("")
			r.keyed[p.Key].Bind(policy.Selection{Policy: p, Function: p.Key})
		}
	}
	for _, caller := range old {
		caller.Bind(policy.Selection{})
	}
}

func (r *reconciler) bindCallers(diff difference) {
	for _, u := range diff.updated {
		turns.Breathe()
		e := u.after
		e.caller = u.before.caller
		if !u.rebinds() {
			continue
		}
		if e.caller == nil {
			e.caller = share(r.Guard.NewCaller(e.Path))
		}
		e.caller.Bind(e.kernel.Selection)
		if e.top && len(e.kernel.Ties) > 0 {
			r.Logger.Warn("policies tie; give one a higher priority",
				"cgroup", e.Path, "applied", e.kernel.Policy.File, "ignored", e.kernel.Ties[0].File)
		}
	}
	for _, e := range diff.removed {
		if e.caller != nil {
			e.caller.drop()
		}
	}
}

func (r *reconciler) tellKernel(diff difference) {
	for _, e := range diff.removed {
		if err := r.Kernel.DeleteCgroup(e.ID); err != nil {
			r.Logger.Error("cannot tell the kernel that a cgroup has gone", "cgroup", e.Path, "error", err)
		}
	}
	r.rejected = nil
	for _, u := range diff.updated {
		turns.Breathe()
		e := u.after
		e.kernel.Dir = e.Dir
		e.kernelErr = r.Kernel.SetCgroup(e.ID, e.kernel)
		if e.kernelErr == nil {
			continue
		}
		r.rejected = append(r.rejected, e.Path)
		if u.before.kernelErr == nil {
			r.Logger.Error("cannot tell the kernel of a cgroup", "cgroup", e.Path, "error", e.kernelErr)
		}
	}
}
