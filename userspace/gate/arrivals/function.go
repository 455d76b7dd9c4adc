package arrivals

import (
	"maps"
	"slices"
	"sync"
	"time"
)

// A function has the ledger of one function, and is that ledger's [host]. Its limits are its
// own, so a flood affects only the function that it reaches. The observer's lock guards all
// fields but surveyDue.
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

// fallback returns the reasons to show to an operator. Doubts about what a sidecar receives
// are left out, until one of them lets a call with an unknown id pass.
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

// InheritsListener reports whether a function has had no arrival and listens on a socket
// that was opened in another cgroup. Arrivals at such a socket are not seen. Finding out
// means looking at the function's processes, so the answer is kept long enough that all
// functions together take at most a hundredth of the time.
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
