// Package functions knows which cgroup belongs to which function, and keeps the
// kernel and the guard told of it as cgroups, pods and policies change.
//
// The deepest selected cgroup wins, and its descendants inherit from it. Where
// a cgroup that does not exist yet could be selected, its parent is "open": the
// kernel holds the SYNs of an unknown child until the roster has classified it.
package functions

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path"
	"sync"
	"time"

	"github.com/fsnotify/fsnotify"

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

// Options configure a Roster.
type Options struct {
	Root   string // the directory of cgroup "/"
	Kernel Kernel
	Guard  *decide.Guard
	Logger *slog.Logger
	// SelectPod is nil outside Kubernetes.
	SelectPod func(set *policy.Set, cgroupPath string) kube.Match
	// OnSelect is told when a policy comes to select this very cgroup, and given
	// the zero Selection when none does any more. It must be quick.
	OnSelect func(cgroupPath string, s policy.Selection)
}

// Roster is safe for concurrent use.
type Roster struct {
	Options

	mu      sync.Mutex
	tree    *cgroups.Tree
	set     *policy.Set
	members map[uint64]*member // by cgroup id
	// keyed keeps the metrics of a named function while it has no cgroup.
	keyed map[string]*decide.Caller
	// classified is closed, and replaced, by each Reclassify.
	classified chan struct{}
}

// member is one cgroup, selected or not.
type member struct {
	*cgroups.Cgroup
	kernel      loader.Cgroup
	top         bool // it is selected itself, not through an ancestor
	pod         string
	unguardable string // why its traffic cannot be steered
	err         error  // from telling the kernel

	caller *decide.Caller // nil until first selected
	leases int
	gone   bool
}

// New classifies all cgroups, and follows them until Close.
func New(options Options, set *policy.Set) (*Roster, error) {
	r := &Roster{Options: options, set: set, members: map[uint64]*member{}, classified: make(chan struct{})}
	var err error
	if r.tree, err = cgroups.NewTree(r.Root, (*observer)(r)); err != nil {
		return nil, err
	}
	r.bindKeyed()
	if err := r.tree.Rescan(); err != nil {
		return nil, errors.Join(err, r.tree.Close())
	}
	go r.tree.Watch(r.changed)
	return r, nil
}

// Close stops following the cgroups.
func (r *Roster) Close() error { return r.tree.Close() }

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
	return fmt.Errorf("the cgroup root %s has been removed; start the agent again once it exists", r.Root)
}

func (r *Roster) changed(path string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	var err error
	if path == "" {
		err = r.tree.Rescan()
	} else {
		err = r.tree.Refresh(path)
	}
	if err != nil && !errors.Is(err, fsnotify.ErrClosed) {
		r.Logger.Warn("cannot follow the cgroups; new ones are found by their first call", "error", err)
	}
}

// Policies returns the policies in force.
func (r *Roster) Policies() *policy.Set {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.set
}

// Apply puts other policies in force, on open connections too.
func (r *Roster) Apply(set *policy.Set) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.set = set
	r.reclassify()
	r.bindKeyed()
}

// Reclassify takes note of a change to the pods.
func (r *Roster) Reclassify() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.reclassify()
}

func (r *Roster) reclassify() {
	r.tree.Walk(func(c *cgroups.Cgroup) { r.classify(r.members[c.ID]) })
	close(r.classified)
	r.classified = make(chan struct{})
}

func (r *Roster) bindKeyed() {
	old := r.keyed
	r.keyed = map[string]*decide.Caller{}
	for _, p := range r.set.Policies {
		if p.Key != "" && r.keyed[p.Key] == nil {
			r.keyed[p.Key] = r.Guard.NewCaller("")
			r.keyed[p.Key].Bind(policy.Selection{Policy: p, Function: p.Key})
		}
	}
	for _, caller := range old {
		caller.Bind(policy.Selection{})
	}
}

// classify needs m's parent to have been classified.
func (r *Roster) classify(m *member) {
	before := *m
	match := r.match(m.Path)
	m.kernel = loader.Cgroup{Selection: match.Selection, Container: match.Container, Waiting: match.Waiting}
	m.top, m.pod, m.unguardable = match.Policy != nil, match.Pod, match.Unguardable
	if !m.top && m.Parent != nil {
		parent := r.members[m.Parent.ID]
		m.kernel.Selection, m.pod = parent.kernel.Selection, cmp.Or(m.pod, parent.pod)
		m.kernel.Waiting = m.kernel.Waiting || (parent.kernel.Waiting && !parent.kernel.Open)
	}
	if m.kernel.Open = match.Open; m.kernel.Open {
		// The kernel knows no names, so with no agent it can tell whose a new
		// child is only if all children are the same policy's.
		if m.kernel.Newborn = r.set.SelectCgroup(path.Join(m.Path, "*")); m.kernel.Newborn.Policy == nil {
			m.kernel.Newborn = m.kernel.Selection
		}
		if match.Newborn.Policy != nil {
			m.kernel.Newborn = match.Newborn
		}
	}

	// The kernel is told last, as it may send the cgroup's traffic at once.
	changed := m.kernel.Policy != before.kernel.Policy || m.kernel.Function != before.kernel.Function
	if m.top != before.top || (m.top && changed) {
		r.OnSelect(m.Path, match.Selection)
	}
	if changed {
		if m.caller == nil {
			m.caller = r.Guard.NewCaller(m.Path)
		}
		m.caller.Bind(m.kernel.Selection)
	}
	if m.top && changed && len(match.Ties) > 0 {
		r.Logger.Warn("policies tie; give one a higher priority",
			"cgroup", m.Path, "applied", match.Policy.File, "ignored", match.Ties[0].File)
	}
	if m.err = r.Kernel.SetCgroup(m.ID, m.kernel); m.err != nil {
		r.Logger.Error("cannot tell the kernel of a cgroup", "cgroup", m.Path, "error", m.err)
	}
}

// match returns what the policies say of this very cgroup.
func (r *Roster) match(path string) kube.Match {
	var match kube.Match
	if r.SelectPod != nil {
		match = r.SelectPod(r.set, path)
	}
	match.Open = match.Open || r.set.MaySelectBelow(path)
	if s := r.set.SelectCgroup(path); s.Policy != nil && (match.Policy == nil || s.Policy.Priority > match.Policy.Priority) {
		match.Selection, match.Container = s, false
	}
	return match
}

// observer is the Roster as its tree sees it. Its methods run under mu.
type observer Roster

func (o *observer) Added(c *cgroups.Cgroup) {
	m := &member{Cgroup: c}
	o.members[c.ID] = m
	(*Roster)(o).classify(m)
}

func (o *observer) Removed(c *cgroups.Cgroup) {
	m := o.members[c.ID]
	delete(o.members, c.ID)
	m.gone = true
	m.unbindIfUnused()
	if m.top {
		o.OnSelect(m.Path, policy.Selection{})
	}
	if err := o.Kernel.DeleteCgroup(c.ID); err != nil {
		o.Logger.Error("cannot tell the kernel that a cgroup has gone", "cgroup", c.Path, "error", err)
	}
}

// unbindIfUnused waits for the last connection: a process may write a request
// and vanish with its cgroup before the request has been read.
func (m *member) unbindIfUnused() {
	if m.gone && m.leases == 0 && m.caller != nil {
		m.caller.Bind(policy.Selection{})
	}
}

// Lease is one connection's hold on its cgroup's place in the roster.
type Lease struct {
	Caller    *decide.Caller
	Policy    *policy.Policy // when the lease was taken; Caller follows reloads
	Function  string
	Dir       string
	Container bool

	roster *Roster
	member *member
}

// Acquire returns nil if the cgroup is no function's, or if ctx ends before
// that can be told.
func (r *Roster) Acquire(ctx context.Context, cgroup uint64) (*Lease, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	var err error
	if r.members[cgroup] == nil {
		err = r.tree.Discover(cgroup)
	}
	m := r.members[cgroup]
	for m != nil && m.kernel.Waiting && ctx.Err() == nil {
		classified := r.classified
		r.mu.Unlock()
		select {
		case <-classified:
		case <-ctx.Done():
		}
		r.mu.Lock()
		m = r.members[cgroup]
	}
	if m == nil || m.kernel.Waiting || m.kernel.Policy == nil {
		return nil, err
	}
	m.leases++
	lease := &Lease{Caller: m.caller, Policy: m.kernel.Policy, Function: m.kernel.Function, Dir: m.Dir, roster: r, member: m}
	for !m.top {
		m = r.members[m.Parent.ID]
	}
	lease.Container = m.kernel.Container
	return lease, nil
}

// Release ends the lease.
func (l *Lease) Release() {
	l.roster.mu.Lock()
	defer l.roster.mu.Unlock()
	l.member.leases--
	l.member.unbindIfUnused()
}
