package arrivals

import (
	"maps"
	"slices"
	"sync"
	"time"
)

// A function is the ledger of one function, and that ledger's [host]. It shares no
// limit with another, so a flood slows and blinds only its own target. All but the
// survey belongs to the observer's lock.
type function struct {
	observer *Observer
	name     string
	number   uint32 // its name in the kernel
	cgroups  map[string]*selection
	unread   []*selection // those that the programs could not be attached to
	ledger   *ledger

	excused time.Time // when an unknown id last passed because of a doubt
	logged  string    // the fallback that the log last named

	surveyMu  sync.Mutex // taken before the observer's
	surveyDue time.Time

	// InheritsListener keeps its answer until inheritsDue.
	inherits    bool
	inheritsDue time.Time
}

func newFunction(o *Observer, name string, number uint32) *function {
	f := &function{observer: o, name: name, number: number, cgroups: map[string]*selection{}}
	f.ledger = newLedger(f)
	return f
}

func (f *function) raise(why doubt) { f.ledger.doubts.raise(why, time.Now().Add(Retention)) }

func (f *function) setUnread(s *selection, unread bool) {
	if at := slices.Index(f.unread, s); at >= 0 {
		f.unread = slices.Delete(f.unread, at, at+1)
		f.raise(doubt{reasonUnavailable, wholeFunction}) // whatever arrived until now was missed
	}
	if unread {
		f.unread = append(f.unread, s)
	}
}

// reasons returns why a request for the cgroup may have gone unread.
func (f *function) reasons(cgroup uint64, now time.Time) []reason {
	if len(f.unread) > 0 {
		return []reason{reasonUnavailable}
	}
	return f.ledger.doubts.about(cgroup, now)
}

// fallback returns the reasons to show to an operator. What a sidecar receives
// is none, until the sidecar itself makes a call that we cannot judge.
func (f *function) fallback(now time.Time) []reason {
	reasons := f.reasons(wholeFunction, now)
	if !slices.Contains(reasons, reasonUnavailable) && f.ledger.doubts.sidecarOnly(now) && now.Sub(f.excused) > Retention {
		return nil
	}
	return reasons
}

// EndsTLS reports whether requests have lately reached a function over TLS, and so
// could be neither read nor charged.
func (o *Observer) EndsTLS(function string) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	f := o.functions[function]
	return f != nil && slices.Contains(f.fallback(o.drain()), reasonTLS)
}

// InheritsListener reports whether a function has had no arrival, and listens on a socket
// that was opened in another cgroup, whose arrivals are not seen. It may look at the
// function's processes, but for all functions together only a hundredth of the time.
func (o *Observer) InheritsListener(function string) bool {
	began := time.Now()
	o.mu.Lock()
	f, functions := o.functions[function], len(o.functions)
	if f == nil || f.ledger.requests > 0 || began.Before(f.inheritsDue) {
		defer o.mu.Unlock()
		return f != nil && f.ledger.requests == 0 && f.inherits
	}
	paths := slices.Collect(maps.Keys(f.cgroups))
	o.mu.Unlock()

	inherits := slices.ContainsFunc(paths, func(cgroup string) bool {
		found, err := o.surveyOwn(f, o.dir(cgroup))
		return err == nil && found.inherited
	})
	o.mu.Lock()
	defer o.mu.Unlock()
	f.inherits, f.inheritsDue = inherits, began.Add(time.Since(began)*time.Duration(100*functions))
	return inherits
}
