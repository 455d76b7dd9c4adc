// Package arrivals reads the requests that reach functions. It has unread calls
// charged as they arrive, and serves policies with `traces: received` or `inherited`.
//
// An eBPF program copies the segments of accepted connections to one ring, before
// the function can read them. This package puts them in order, and reads the heads
// in HTTP/1 and cleartext HTTP/2. The same ring says when a function sends on a TLS
// connection. From such a send on, and for as long as an arrival could be a charge,
// the kernel also holds the segments, and they are sent on from here or refused.
// The ring's reader never waits: a decision by the shared store has a goroutine of
// its own, and only its connection waits for it.
//
// For `traces: received` the ids are kept, for [Retention]. When asked about an id
// that it does not know, the package first empties the ring, so the answer is right
// however fast the function calls out. It never calls an id made up on a guess.
// Whatever could have carried an id past it (TLS, a lost event, a request from before
// it looked) raises a doubt that lasts as long as that id would have been remembered.
// While one holds, every id counts as received, as under `traces: any`. The price is
// that whoever can send a function junk can switch that check off for a while; the
// budgets themselves still apply.
package arrivals

import (
	"context"
	"io"
	"iter"
	"log/slog"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"egress-guard/loader"
	"egress-guard/policy"
	"egress-guard/userspace/linux/cgroups"
	"egress-guard/userspace/linux/inject"
	"egress-guard/userspace/linux/memory"
)

// Observer reads what arrives at all functions. It is safe for concurrent use.
type Observer struct {
	root   string
	logger *slog.Logger
	kernel *loader.Arrivals

	stop    context.CancelFunc
	reading sync.WaitGroup
	errands sync.WaitGroup

	// changing is held while a cgroup is added or removed, which may take milliseconds.
	// Writing to the maps below also takes mu. Either lock is enough to read them.
	changing   sync.Mutex
	selected   map[string]*selection // by cgroup path
	functions  map[string]*function
	numbered   map[uint32]*function
	lastNumber uint32

	// mu is also held to read the ring, and to use a function or anything below.
	mu       sync.Mutex
	closed   bool
	now      time.Time // when the ring was last read
	visitor  loader.ArrivalsVisitor
	charging Charging
	charges  bool          // this agent is the one that charges
	waits    int           // decisions that the store has yet to give
	outbox   inject.Outbox // by function number
	links    links
	pool     *memory.Pool // see KeepBeside
	headroom int          // how much the ledgers may grow before they are weighed again
}

// A selection is a cgroup that a policy selects.
type selection struct {
	id        uint64
	function  *function
	received  bool
	inherited bool
	link      io.Closer // nil if the programs are attached above it
	since     time.Time // when its arrivals began to be read, or zero if they cannot be
}

// New returns an Observer for the cgroups under the directory cgroupRoot. Its
// methods take cgroup paths relative to that, such as "/functions/a". Until
// [Observer.Start] it only reads, and for that it needs no datapath.
func New(cgroupRoot string, datapath *loader.Datapath, logger *slog.Logger) (*Observer, error) {
	kernel, err := loader.LoadArrivals(datapath)
	if err != nil {
		return nil, err
	}
	o := &Observer{
		root: cgroupRoot, logger: logger, kernel: kernel,
		selected: map[string]*selection{}, functions: map[string]*function{}, numbered: map[uint32]*function{},
	}
	o.visitor = loader.ArrivalsVisitor{Request: o.onRequest, Response: o.onResponse, Send: o.onSend}
	var ctx context.Context
	ctx, o.stop = context.WithCancel(context.Background())
	o.reading.Go(func() { o.follow(ctx) })
	o.reading.Go(func() { o.keepUp(ctx) })
	return o, nil
}

// Watch says that a cgroup is part of a function, under a policy. Call it before the
// cgroup's calls are judged, and again when the policy changes.
func (o *Observer) Watch(name, cgroup string, p *policy.Policy) {
	id, err := cgroups.ID(o.dir(cgroup))
	if err != nil {
		o.Forget(cgroup) // it is gone
		return
	}
	o.changing.Lock()
	defer o.changing.Unlock()
	s := o.selected[cgroup]
	if s != nil && (s.id != id || s.function.name != name) {
		o.remove(cgroup)
		s = nil
	}
	fresh := s == nil
	if fresh {
		s = o.add(name, cgroup, id)
	}
	err = o.kernel.SetOwner(id, s.function.number, p.IgnoreArrivals, p.InheritedTraces)
	if fresh {
		o.cover(cgroup, s, err)
	}
	if s.inherited != p.InheritedTraces {
		o.setInherited(s, p.InheritedTraces)
	}
	if s.received != p.ReceivedTraces {
		o.setReceived(s, p.ReceivedTraces)
		if s.received {
			o.surveyPast(s.function, cgroup)
		}
	}
}

func (o *Observer) add(name, cgroup string, id uint64) *selection {
	o.mu.Lock()
	defer o.mu.Unlock()
	f := o.functions[name]
	if f == nil {
		o.lastNumber++
		f = newFunction(o, name, o.lastNumber)
		o.functions[name], o.numbered[f.number] = f, f
	}
	s := &selection{id: id, function: f}
	o.selected[cgroup], f.cgroups[cgroup] = s, s
	return s
}

// cover attaches the programs for a cgroup, unless err says that an earlier step has failed.
// They are attached only to the outermost selected cgroups, or they would see each segment
// twice.
func (o *Observer) cover(cgroup string, s *selection, err error) {
	if err == nil && !o.isCoveredFromAbove(cgroup) {
		s.link, err = o.kernel.Attach(o.dir(cgroup))
	}
	if err != nil && !isGone(err) {
		o.logger.Error("cannot observe inbound requests", "function", s.function.name, "cgroup", cgroup, "error", err)
	}
	for path, inner := range o.selected {
		if s.link != nil && inner.link != nil && isBelow(path, cgroup) {
			inner.detach()
		}
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if err != nil {
		s.since = time.Time{}
	} else if s.since.IsZero() {
		s.since = time.Now()
	}
	s.function.setUnread(s, err != nil && !isGone(err))
}

func (o *Observer) isCoveredFromAbove(cgroup string) bool {
	for outer := range o.enclosing(cgroup) {
		if outer.link != nil {
			return true
		}
	}
	return false
}

func (s *selection) detach() {
	if s.link != nil {
		_ = s.link.Close() // the descriptors are released whatever this returns
		s.link = nil
	}
}

// Forget undoes Watch. A function's ids go with its last cgroup.
func (o *Observer) Forget(cgroup string) {
	o.changing.Lock()
	defer o.changing.Unlock()
	if o.selected[cgroup] != nil {
		o.remove(cgroup)
	}
}

func (o *Observer) remove(cgroup string) {
	s := o.selected[cgroup]
	f := s.function
	o.kernel.UnsetOwner(s.id)

	o.mu.Lock()
	o.drain() // what is held must be sent on while its function is known
	o.outbox.SendAll()
	delete(o.selected, cgroup)
	delete(f.cgroups, cgroup)
	f.setUnread(s, false)
	if len(f.cgroups) == 0 {
		f.ledger.close()
		delete(o.functions, f.name)
		delete(o.numbered, f.number)
		o.kernel.DeleteFunction(f.number)
	}
	o.mu.Unlock()
	o.setReceived(s, false)
	o.setInherited(s, false)

	if s.link != nil {
		for path, inner := range o.selected {
			if inner.link == nil && isBelow(path, cgroup) {
				o.cover(path, inner, nil)
			}
		}
		s.detach()
	}
	for outer := range o.enclosing(cgroup) {
		if outer.received && outer.function != f {
			o.surveyPast(outer.function, cgroup)
		}
	}
}

// Close detaches everything. Afterwards every id counts as received.
func (o *Observer) Close() {
	o.Yield()
	o.stop()
	o.reading.Wait()

	o.changing.Lock()
	defer o.changing.Unlock()
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, s := range o.selected {
		s.detach()
	}
	clear(o.selected)
	clear(o.functions)
	o.closed = true
	if err := o.kernel.Close(); err != nil {
		o.logger.Warn("cannot unload the programs for arrivals", "error", err)
	}
}

// enclosing yields the selected cgroups above this one.
func (o *Observer) enclosing(cgroup string) iter.Seq[*selection] {
	return func(yield func(*selection) bool) {
		for parent := filepath.Dir(cgroup); parent != cgroup; cgroup, parent = parent, filepath.Dir(parent) {
			if s := o.selected[parent]; s != nil && !yield(s) {
				return
			}
		}
	}
}

func (o *Observer) dir(cgroup string) string { return filepath.Join(o.root, cgroup) }

func isBelow(path, ancestor string) bool {
	rest, ok := strings.CutPrefix(path, strings.TrimSuffix(ancestor, "/"))
	return ok && len(rest) > 1 && rest[0] == '/'
}
