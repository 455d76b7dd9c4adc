// Package kube tells which policy governs a cgroup of a Kubernetes pod.
//
// It watches the pods of one node, and finds them by the UID that the kubelet
// puts in the name of each pod's cgroup. That name is known before any
// container starts, so a pod's first request is covered. Only where policies
// treat a pod's containers differently must a container be named as well; its
// id reaches the API server too late for that, so the name is read from the
// container's mounts.
//
// Whatever cannot be told at once is answered with Waiting, for a bounded time.
// After that the traffic goes unguarded and is reported: a control plane that
// is away must not stop a node's pods. Pods that are already known stay
// guarded, also across a restart of the agent.
package kube

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/fields"
)

// tidyInterval is how often what belongs to vanished cgroups is forgotten.
const tidyInterval = 30 * time.Second

// Options configure [Start].
type Options struct {
	NodeName string
	// Kubeconfig is a file. If it is empty, the pod's service account is used.
	Kubeconfig string
	// CgroupRoot is the directory that cgroup paths are relative to.
	CgroupRoot string
	// StateDir keeps the known pods for the next agent. It may be empty.
	StateDir string
	// ReadState reads a file of StateDir.
	ReadState func(path string) ([]byte, error)
	// DaemonSet is the "namespace/name" of the DaemonSet that runs the agent,
	// if one does. Its pods are never selected.
	DaemonSet string
	Logger    *slog.Logger
}

// Pods holds the pods of one node. It is safe for concurrent use.
type Pods struct {
	opts      Options
	api       *api
	procDir   string
	watch     *watcher
	daemonSet *daemonSet // nil without Options.DaemonSet
	notices   chan notice
	wake      chan struct{} // a wait has begun
	dirty     chan struct{} // pods must be saved
	changed   chan struct{} // see Changed
	running   sync.WaitGroup

	// mu is held across reads of /proc and of the cgroups, which may be slow.
	mu       sync.Mutex
	live     map[string]bool   // the UIDs that the API server has now
	dirs     map[string]string // by a pod's cgroup, once it has been asked about: the UID
	stale    map[string]bool   // the cgroups for TakeChanged
	handlers map[string]string // by RuntimeClass name
	roots    []string          // the kubepods cgroups
	waits    map[string]*wait  // by cgroup

	// quick is the only lock that a refused request takes, so nothing slow is done
	// under it. To change pods, take mu and then quick. Either is enough to read it.
	quick    sync.Mutex
	pods     map[string]*pod      // by the UID in the cgroup's name; the values never change
	reported map[string]time.Time // by UID: the last Event
	// blocks has, by UID and function, when the last block with an Event was given.
	blocks map[string]map[string]time.Time
}

// Start watches the node's pods until ctx ends. It does not wait for the API server.
func Start(ctx context.Context, opts Options) (*Pods, error) {
	if opts.NodeName == "" {
		return nil, errors.New("selecting pods needs this node's name: set --node-name")
	}
	config, err := loadConfig(opts.Kubeconfig)
	if err != nil {
		return nil, fmt.Errorf("reach Kubernetes (outside a pod, set --kubeconfig): %w", err)
	}
	client, err := newAPI(config)
	if err != nil {
		return nil, fmt.Errorf("reach Kubernetes: %w", err)
	}
	return start(ctx, opts, client, "/proc")
}

func start(ctx context.Context, opts Options, client *api, procDir string) (*Pods, error) {
	p := &Pods{
		opts:     opts,
		api:      client,
		procDir:  procDir,
		notices:  make(chan notice, eventBurst),
		wake:     make(chan struct{}, 1),
		dirty:    make(chan struct{}, 1),
		changed:  make(chan struct{}, 1),
		stale:    map[string]bool{},
		pods:     map[string]*pod{},
		live:     map[string]bool{},
		dirs:     map[string]string{},
		handlers: map[string]string{},
		roots:    findRoots(opts.CgroupRoot),
		waits:    map[string]*wait{},
		reported: map[string]time.Time{},
		blocks:   map[string]map[string]time.Time{},
	}
	if opts.DaemonSet != "" {
		namespace, name, _ := strings.Cut(opts.DaemonSet, "/")
		if namespace == "" || name == "" {
			return nil, fmt.Errorf("--daemon-set is %q: write it as namespace/name", opts.DaemonSet)
		}
		p.daemonSet = watchDaemonSet(ctx, client, opts.Logger, namespace, name)
	}
	if err := p.load(); err != nil {
		opts.Logger.Warn("ignoring the pods that the last agent saved", "error", err)
	}
	p.watch = client.watch(ctx, opts.Logger, query{
		path:     "/api/v1/pods",
		selector: fields.OneTermEqualSelector("spec.nodeName", opts.NodeName),
		item:     &podObject{},
	}, func(object any, exists bool) { p.update(object.(*podObject), exists) })
	p.running.Go(func() { p.announceSync(ctx) })
	p.running.Go(func() { p.settleWaits(ctx) })
	p.running.Go(func() { p.maintain(ctx) })
	p.running.Go(func() { p.sendEvents(ctx) })
	return p, nil
}

// Wait returns once the context of Start has ended, and nothing more will be
// written to the state directory.
func (p *Pods) Wait() { p.running.Wait() }

func (p *Pods) announceSync(ctx context.Context) {
	select {
	case <-p.watch.informer.HasSyncedChecker().Done():
		signal(p.changed)
	case <-ctx.Done():
	}
}

// Synced reports whether the API server has listed the node's pods.
func (p *Pods) Synced() bool { return p.watch.informer.HasSynced() }

// Err tells why the node's pods cannot be watched just now, or is nil.
func (p *Pods) Err() error { return p.watch.err() }

func (p *Pods) update(object *podObject, exists bool) {
	uid, next := object.cgroupUID(), newPod(object)

	p.mu.Lock()
	defer p.mu.Unlock()
	if !exists {
		// Containers outlive a forced deletion, so the pod is kept until its cgroup goes.
		delete(p.live, uid)
		return
	}
	p.live[uid] = true
	if reflect.DeepEqual(p.pods[uid], next) {
		return
	}
	p.quick.Lock()
	p.pods[uid] = next
	p.quick.Unlock()
	if len(p.roots) == 0 { // the agent started before the kubelet
		p.roots = findRoots(p.opts.CgroupRoot)
		if len(p.roots) > 0 {
			p.cgroupChanged("/")
		}
	}
	p.podChanged(uid)
	signal(p.dirty)
}

// maintain does the work that no held connection waits for.
func (p *Pods) maintain(ctx context.Context) {
	tick := time.NewTicker(tidyInterval)
	defer tick.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
			p.tidy()
		case <-p.dirty:
			if err := p.save(); err != nil {
				p.opts.Logger.Warn("cannot save the known pods", "error", err)
			}
		}
		p.resolveRuntimeClasses(ctx)
	}
}

func (p *Pods) tidy() {
	synced := p.Synced()
	exists := func(cgroup string) bool {
		_, err := os.Stat(filepath.Join(p.opts.CgroupRoot, cgroup))
		return err == nil
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	for cgroup := range p.waits {
		if !exists(cgroup) {
			delete(p.waits, cgroup)
		}
	}
	hasCgroup := map[string]bool{}
	for cgroup, uid := range p.dirs {
		if exists(cgroup) {
			hasCgroup[uid] = true
		} else {
			delete(p.dirs, cgroup)
		}
	}

	p.quick.Lock()
	defer p.quick.Unlock()
	for uid := range p.pods {
		if synced && !p.live[uid] && !hasCgroup[uid] {
			delete(p.pods, uid)
			delete(p.reported, uid)
			delete(p.blocks, uid)
			signal(p.dirty)
		}
	}
}

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
