package functions

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"

	"egress-guard/loader"
	"egress-guard/policy"
	"egress-guard/userspace/functions/kube"
)

const podPolicy = "pods: {namespace: shop}"

func acquire(t *testing.T, r *Roster, cgroup uint64) *Lease {
	t.Helper()
	lease, err := r.Acquire(t.Context(), cgroup)
	if lease == nil || err != nil {
		t.Fatalf("got the lease %v and the error %v", lease, err)
	}
	return lease
}

// describe writes each function as its name and its members. A member that is
// selected itself has a "!".
func describe(r *Roster) (lines []string) {
	for _, f := range r.Functions() {
		words := []string{f.Name + ":"}
		for _, member := range f.Members {
			if member.Top {
				member.Path += "!"
			}
			words = append(words, member.Path)
		}
		lines = append(lines, strings.Join(append(words, f.Problems...), " "))
	}
	return lines
}

func TestTheDeepestSelectedCgroupWins(t *testing.T) {
	n := newNode(t, t.TempDir())
	worker, other := n.make("/fn/a/worker"), n.make("/other")
	n.make("/fn/b/child")
	r := n.start(policies(t, "cgroup: /fn/*", "key: inner; cgroup: /fn/b/child", "key: absent; cgroup: /absent"))

	wantList(t, "functions", describe(r), "/fn/a: /fn/a! /fn/a/worker", "/fn/b: /fn/b!", "absent:", "inner: /fn/b/child!")
	wantList(t, "names", r.Names(), "/fn/*", "/fn/a", "/fn/b", "absent", "inner")
	lease := acquire(t, r, worker)
	if lease.Function != "/fn/a" || lease.Caller.Function() != "/fn/a" || lease.Dir != n.root+"/fn/a/worker" || lease.Container {
		t.Errorf("the worker's lease is %+v", lease.Identity)
	}
	if lease, err := r.Acquire(t.Context(), other); lease != nil || err != nil {
		t.Errorf("a cgroup of no function got the lease %v and the error %v", lease, err)
	}
}

func TestTheKernelHoldsNewChildrenOnlyWhereTheyMayBeSelected(t *testing.T) {
	n := newNode(t, t.TempDir())
	root, fn, a := n.make("/"), n.make("/fn"), n.make("/fn/a")
	n.start(policies(t, "key: all; cgroup: /fn/*"))

	for id, want := range map[uint64]string{root: `"" true ""`, fn: `"" true "all"`, a: `"all" false ""`} {
		c := n.kernel[id]
		if got := fmt.Sprintf("%q %v %q", c.Function, c.Open, c.Newborn.Function); got != want {
			t.Errorf("function, open and newborn are %s, want %s", got, want)
		}
	}
}

func TestASlowReloadStallsNoOtherFunction(t *testing.T) {
	n := newNode(t, t.TempDir())
	bystander := n.make("/bystander")
	for i := range 60 {
		n.make(fmt.Sprint("/fn/", i))
	}
	all := parse(t, "key: bystander; cgroup: /bystander", "cgroup: /fn/*", "cgroup: /fn/*; traces: received")
	before, after := policy.NewSet(all[0], all[1]), policy.NewSet(all[0], all[2])
	r := n.start(before)

	gate, applied := make(chan struct{}), make(chan struct{})
	n.locked(func() { n.gate = gate })
	go func() {
		defer close(applied)
		r.Apply(after)
	}()
	<-gate // the reload is stuck on the first of its cgroups

	acquire(t, r, bystander).Release()
	if identity, _ := r.Lookup(bystander); identity.Function != "bystander" {
		t.Errorf("the bystander is %+v", identity)
	}
	if r.Policies() != before || len(r.Functions()) != 61 || len(r.Names()) != 62 || len(r.Warnings()) != 0 {
		t.Errorf("during the reload the functions are %q", describe(r))
	}

	gate <- struct{}{}
	<-applied
	for cgroup, w := range n.watched {
		if w.received != (cgroup != "/bystander") {
			t.Errorf("after the reload %s is watched as %+v", cgroup, w)
		}
	}
}

func TestACgroupIsGuardedOnlyOnceItsArrivalsAreWatched(t *testing.T) {
	n := newNode(t, t.TempDir())
	a := n.make("/a")
	r := n.start(policies(t))
	gate := make(chan struct{})
	n.locked(func() { n.gate = gate })
	go r.Apply(policies(t, "cgroup: /a; traces: received"))

	<-gate
	if identity, _ := r.Lookup(a); identity.Policy != nil || n.kernel[a].Policy != nil || n.bound() != nil {
		t.Error("the cgroup is guarded too early")
	}
	gate <- struct{}{}
	await(r, func() bool { return len(r.Functions()) == 1 })
	if n.kernel[a].Function != "/a" {
		t.Error("the snapshot was published before the kernel was told")
	}
}

func TestAReloadReachesOpenConnections(t *testing.T) {
	n := newNode(t, t.TempDir())
	a := n.make("/a")
	r := n.start(policies(t, "key: old; cgroup: /a"))
	lease := acquire(t, r, a)

	r.Apply(policies(t, "key: new; cgroup: /a"))
	wantList(t, "the caller", []string{lease.Caller.Function()}, "new")
	wantList(t, "bound", n.bound(), "new")
	r.Apply(policies(t))
	wantList(t, "bound with no policy", n.bound())
}

func TestALeaseOutlivesItsCgroup(t *testing.T) {
	n := newNode(t, t.TempDir())
	r := n.start(policies(t, "cgroup: /fn/*"))
	a := n.make("/fn/a")
	await(r, func() bool { return len(r.Functions()) == 1 })
	first, second := acquire(t, r, a), acquire(t, r, a)

	n.remove("/fn/a")
	await(r, func() bool { return len(r.Functions()) == 0 })
	// To look a cgroup up by its id needs root, so there may be an error too.
	if lease, _ := r.Acquire(t.Context(), a); lease != nil {
		t.Error("a cgroup that is gone got a lease")
	}
	first.Release()
	wantList(t, "bound with one lease left", n.bound(), "/fn/a")
	second.Release()
	wantList(t, "bound with none left", n.bound())
	if first.shared.hold() {
		t.Error("a caller could be held after it was unbound")
	}
}

func TestAConnectionWaitsForItsPod(t *testing.T) {
	n := newNode(t, t.TempDir())
	inner := n.make("/pod/container/inner")
	n.putPod("/pod/container", kube.Match{Container: true, Waiting: true})
	set := policies(t, podPolicy)
	r := n.start(set)

	if _, known := r.Lookup(inner); known {
		t.Error("a waiting cgroup is known")
	}
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	if lease, err := r.Acquire(ended, inner); lease != nil || err != nil {
		t.Errorf("got the lease %v and the error %v", lease, err)
	}

	// The pod is reported once Acquire has begun to wait.
	ctx := noticing{t.Context(), func() { n.putPod("/pod/container", container(set.Policies[0], "shop/web")) }}
	lease, err := r.Acquire(ctx, inner)
	if lease == nil || lease.Function != "shop/web" || !lease.Container {
		t.Errorf("got the lease %+v and the error %v", lease, err)
	}
}

// noticing is a context that tells when it is waited on.
type noticing struct {
	context.Context

	notice func()
}

func (c noticing) Done() <-chan struct{} {
	c.notice()
	return c.Context.Done()
}

func TestAPodsChangeLooksOnlyAtItsOwnCgroups(t *testing.T) {
	n := newNode(t, t.TempDir())
	n.make("/pods/a/container")
	n.make("/pods/b/container")
	set := policies(t, podPolicy)
	r := n.start(set)
	n.locked(func() { n.asked = nil })

	n.putPod("/pods/a", container(set.Policies[0], "shop/a"))
	await(r, func() bool { return len(r.Functions()) == 1 })
	n.locked(func() { wantList(t, "classified", n.asked, "/pods/a", "/pods/a/container") })
}

func TestTiesAndUnguardablePodsAreReported(t *testing.T) {
	n := newNode(t, t.TempDir())
	n.make("/a/child")
	n.make("/b")
	n.putPod("/a", kube.Match{Pod: "shop/a", Unguardable: "it is odd"})
	n.putPod("/b", kube.Match{Pod: "shop/b", Unguardable: "it is odd"})
	r := n.start(policies(t, "cgroup: /[a]", "cgroup: /a*"))

	wantList(t, "functions", describe(r), "/a: /a! /a/child pod shop/a: it is odd")
	wantList(t, "warnings", r.Warnings(),
		"0.yaml and 1.yaml tie for cgroup /a, and the first applies; give one a higher priority", "pod shop/b: it is odd")
}

func TestWhatTheKernelRejectsIsReportedAndTriedAgain(t *testing.T) {
	n := newNode(t, t.TempDir())
	a := n.make("/a")
	n.kernelErr = errors.New("the map is full")
	r := n.start(policies(t, "cgroup: /a"))
	wantList(t, "functions", describe(r), "/a: /a! cgroup /a: the map is full")

	n.locked(func() { n.kernelErr = nil })
	n.make("/b")
	await(r, func() bool { return len(r.Functions()[0].Problems) == 0 })
	if n.kernel[a].Function != "/a" {
		t.Errorf("the kernel has %+v", n.kernel[a])
	}
}

func TestReadingASnapshotAllocatesNothing(t *testing.T) {
	n := newNode(t, t.TempDir())
	a := n.make("/a")
	r := n.start(policies(t, "cgroup: /a"))
	allocations := testing.AllocsPerRun(100, func() {
		identity, known := r.Lookup(a)
		if !known || identity.Function != r.Functions()[0].Name || identity.Function != r.Names()[0] {
			t.Fatalf("the cgroup is %+v", identity)
		}
	})
	if allocations != 0 {
		t.Errorf("%v allocations", allocations)
	}
}

func TestAClosedRosterKeepsNobodyWaiting(t *testing.T) {
	n := newNode(t, t.TempDir())
	waiting := n.make("/container")
	n.putPod("/container", kube.Match{Waiting: true})
	set := policies(t, podPolicy)
	r, err := New(n.options(), set)
	check(t, err)
	check(t, r.Close())

	r.Apply(policies(t))
	if r.Policies() != set {
		t.Error("the policies changed")
	}
	for _, cgroup := range []uint64{waiting, n.make("/unknown")} {
		if lease, err := r.Acquire(t.Context(), cgroup); lease != nil || err != nil {
			t.Errorf("got the lease %v and the error %v", lease, err)
		}
	}
}

func TestTheLossOfTheRootIsReported(t *testing.T) {
	n := newNode(t, filepath.Join(t.TempDir(), "root"))
	if _, err := New(n.options(), policies(t)); err == nil {
		t.Fatal("a roster started with no root")
	}
	n.make("/")
	r := n.start(policies(t))
	synctest.Test(t, func(t *testing.T) {
		lost := make(chan error)
		go func() { lost <- r.AwaitRootLoss(t.Context()) }()
		synctest.Wait()
		n.remove("/")
		if err := <-lost; err == nil {
			t.Error("the loss was not reported")
		}
	})
}

// hastyKernel calls told as soon as a cgroup is set, as if its SYN came at once.
type hastyKernel struct {
	Kernel

	told func(id uint64, c loader.Cgroup)
}

func (k hastyKernel) SetCgroup(id uint64, c loader.Cgroup) error {
	defer k.told(id, c)
	return k.Kernel.SetCgroup(id, c)
}

func TestACallThatIsHeldBeforeItsSnapshotIsPublishedGetsALease(t *testing.T) {
	n := newNode(t, t.TempDir())
	a := n.make("/a")
	// The test is the roster's goroutine, so it sees whether Acquire waits for it.
	r := &Roster{requests: make(chan request)}
	s := newStepper(n)
	defer s.tree.Close()
	s.reconciler = newReconciler(n.options(), s.tree, &r.current)
	s.step(policies(t))

	leases := make(chan *Lease)
	var waiting request
	s.Kernel = hastyKernel{n, func(id uint64, _ loader.Cgroup) {
		if id != a {
			return
		}
		go func() {
			lease, _ := r.Acquire(t.Context(), a)
			leases <- lease
		}()
		select {
		case waiting = <-r.requests:
		case lease := <-leases:
			t.Fatalf("before the snapshot was published, the call got the lease %v", lease)
		}
	}}
	s.step(policies(t, "cgroup: /a"))

	waiting.done <- nil
	if lease := <-leases; lease == nil || lease.Function != "/a" {
		t.Errorf("got the lease %+v", lease)
	}
}
