// Package arrivals tells a trace id that reached a function in a request from
// one that the function made up. It serves policies with `traces: received`.
//
// An eBPF program copies the segments of the function's accepted connections
// to a ring buffer, before the function can read them. This package puts them
// in order, reads the HTTP/1 heads and keeps the ids, for [Retention]. When
// asked about an id that it does not know, it first empties the ring, so the
// answer is right however fast the function calls out.
//
// It never calls an id made up on a guess. Whatever could have carried an id
// past it (TLS, HTTP/2, a lost event, a request from before it looked) raises
// a doubt that lasts as long as that id would have been remembered. While one
// holds, every id counts as received, as under `traces: any`. The price is
// that whoever can send a function junk can switch the check off for a while;
// the budgets themselves still apply.
package arrivals

import (
	"errors"
	"io"
	"log/slog"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"egress-guard/userspace/linux/cgroups"
	"egress-guard/userspace/wire/trace"
)

// Observer watches the functions that ask for it, and loads nothing before
// one does. It is safe for concurrent use.
type Observer struct {
	root   string
	logger *slog.Logger

	// changing is held throughout a change, which may take milliseconds, and
	// mu only to write the maps. Either is enough to read them.
	changing  sync.Mutex
	mu        sync.RWMutex
	selected  map[string]*selection // by cgroup path
	functions map[string]*function  // those with the option
}

// A selection is a cgroup that a policy selects.
type selection struct {
	name     string
	id       uint64
	function *function // nil without the option
	link     io.Closer // nil if the tap is not attached
	since    time.Time // when the tap was attached
}

// New returns an Observer for the cgroups under the directory cgroupRoot.
// Its methods take cgroup paths relative to that, such as "/functions/a".
func New(cgroupRoot string, logger *slog.Logger) *Observer {
	return &Observer{
		root:      cgroupRoot,
		logger:    logger,
		selected:  map[string]*selection{},
		functions: map[string]*function{},
	}
}

// Watch says that a cgroup is part of a function, and whether that has the
// option. Call it for every selected cgroup, since one without the option may
// lie inside one with it, and before the cgroup's calls are judged. Repeating
// it changes nothing.
func (o *Observer) Watch(function, cgroup string, received bool) {
	id, err := cgroups.ID(o.dir(cgroup))
	if err != nil {
		o.Forget(cgroup) // it is gone
		return
	}
	o.changing.Lock()
	defer o.changing.Unlock()
	if old := o.selected[cgroup]; old != nil {
		if old.id == id && old.name == function && (old.function != nil) == received {
			return
		}
		o.remove(cgroup)
	}

	s := &selection{name: function, id: id}
	if received {
		if s.function = o.functions[function]; s.function == nil {
			s.function = newFunction(function, o.logger)
		}
		o.attach(cgroup, s)
	}
	for _, outer := range o.enclosing(cgroup) {
		// On failure the outer function only takes more ids for received.
		_ = outer.tap.SetOwned(id, outer == s.function)
	}

	o.mu.Lock()
	o.selected[cgroup] = s
	if s.function != nil {
		o.functions[function] = s.function
	}
	o.mu.Unlock()

	if f := s.function; f != nil { // the last survey did not cover this cgroup
		f.surveyMu.Lock()
		f.surveyDue = time.Time{}
		f.surveyMu.Unlock()
	}
}

func (o *Observer) attach(cgroup string, s *selection) {
	f := s.function
	if f.tap == nil {
		return
	}
	err := f.tap.SetOwned(s.id, true)
	for path, inner := range o.selected {
		if isBelow(path, cgroup) {
			err = errors.Join(err, f.tap.SetOwned(inner.id, inner.function == f))
		}
	}
	if err == nil {
		s.link, err = f.tap.Attach(o.dir(cgroup))
	}
	if err != nil {
		if !isGone(err) {
			f.logger.Error("cannot observe inbound requests", "cgroup", cgroup, "error", err)
			f.addUntapped(1)
			s.link = closerFunc(func() { f.addUntapped(-1) })
		}
		return
	}
	s.since = time.Now()
	o.surveyPast(f, cgroup)
}

// surveyPast raises a doubt if a cgroup that the tap has only now begun to
// show may have been serving. The order matters: what comes after the survey
// must already be seen by the tap.
func (o *Observer) surveyPast(f *function, cgroup string) {
	if o.survey(f, cgroup).served {
		f.raise(doubt{reasonEarlier, wholeFunction})
	}
}

// survey raises a doubt if requests can reach a cgroup past the tap.
func (o *Observer) survey(f *function, cgroup string) survey {
	dir := o.dir(cgroup)
	result, err := takeSurvey(dir, func(dir string) bool {
		o.mu.RLock()
		defer o.mu.RUnlock()
		inner := o.selected[filepath.Join("/", strings.TrimPrefix(dir, o.dir("/")))]
		return inner != nil && inner.function != f
	})
	id, _ := cgroups.ID(dir) // 0, the whole function, on failure
	switch {
	case err != nil:
		f.logger.Error("cannot tell how requests reach the function", "cgroup", cgroup, "error", err)
		f.raise(doubt{reasonUnavailable, wholeFunction})
	case result.inherited:
		f.raise(doubt{reasonInherited, wholeFunction})
	case result.unix && !result.tcp:
		f.raise(doubt{reasonUnix, id})
	case result.unix:
		f.mu.Lock()
		f.ledger.noteUnixAndTCP(id, f.drain())
		f.mu.Unlock()
	}
	return result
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
	o.mu.Lock()
	delete(o.selected, cgroup)
	last := s.function != nil && len(o.cgroupsOf(s.function)) == 0
	if last {
		delete(o.functions, s.name)
	}
	o.mu.Unlock()

	if s.link != nil {
		_ = s.link.Close() // the descriptor is released whatever this returns
	}
	for _, outer := range o.enclosing(cgroup) {
		outer.tap.UnsetOwned(s.id)
		if outer != s.function {
			o.surveyPast(outer, cgroup)
		}
	}
	if last {
		s.function.close()
	} else if s.function != nil && s.function.tap != nil {
		s.function.tap.UnsetOwned(s.id)
	}
}

// Lookup reports whether a call from a cgroup of the function carries an id
// that the function received. It also says yes when it cannot tell.
func (o *Observer) Lookup(function, cgroup string, id trace.ID) bool {
	f := o.function(function)
	if f == nil || f.received(id) {
		return true
	}
	caller := func() uint64 {
		id, _ := cgroups.ID(o.dir(cgroup)) // 0, the whole function, on failure
		return id
	}
	if f.excuses(caller) {
		return true
	}
	o.resurvey(f)
	return f.excuses(caller)
}

// resurvey looks at the function's listeners again unless it did so lately.
// Processes come and go unannounced, but that matters only when an id is about
// to be rejected.
func (o *Observer) resurvey(f *function) {
	f.surveyMu.Lock()
	defer f.surveyMu.Unlock()
	began := time.Now()
	if began.Before(f.surveyDue) {
		return
	}
	o.mu.RLock()
	paths := o.cgroupsOf(f)
	o.mu.RUnlock()
	listening := true
	for _, cgroup := range paths {
		listening = o.survey(f, cgroup).tcp && listening
	}
	f.surveyDue = began.Add(surveyLife(listening, time.Since(began)))
}

// Fallback says in words why a function is treated as under `traces: any`.
// It is empty while ids are really judged, and for a function without the option.
func (o *Observer) Fallback(function string) string {
	f := o.function(function)
	if f == nil {
		return ""
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	return explain(f.fallback(f.drain()))
}

// Close detaches everything. Afterwards every id counts as received.
func (o *Observer) Close() {
	o.changing.Lock()
	defer o.changing.Unlock()
	o.mu.Lock()
	selected, functions := o.selected, o.functions
	o.selected, o.functions = map[string]*selection{}, map[string]*function{}
	o.mu.Unlock()

	// Functions first: a lookup under way must not trust a detached tap.
	for _, f := range functions {
		f.close()
	}
	for _, s := range selected {
		if s.link != nil {
			_ = s.link.Close()
		}
	}
}

func (o *Observer) function(name string) *function {
	o.mu.RLock()
	defer o.mu.RUnlock()
	return o.functions[name]
}

func (o *Observer) cgroupsOf(f *function) (paths []string) {
	for cgroup, s := range o.selected {
		if s.function == f {
			paths = append(paths, cgroup)
		}
	}
	return paths
}

// enclosing returns the tapped functions that have a cgroup above this one.
func (o *Observer) enclosing(cgroup string) (functions []*function) {
	for parent := filepath.Dir(cgroup); parent != cgroup; cgroup, parent = parent, filepath.Dir(parent) {
		if s := o.selected[parent]; s != nil && s.function != nil && s.function.tap != nil {
			functions = append(functions, s.function)
		}
	}
	return functions
}

func (o *Observer) dir(cgroup string) string { return filepath.Join(o.root, cgroup) }

func isBelow(path, ancestor string) bool {
	return path != ancestor && strings.HasPrefix(path, strings.TrimSuffix(ancestor, "/")+"/")
}

type closerFunc func()

func (f closerFunc) Close() error {
	f()
	return nil
}
