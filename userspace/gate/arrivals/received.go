package arrivals

import (
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"egress-guard/userspace/linux/cgroups"
	"egress-guard/userspace/wire/trace"
)

// setReceived says whether a cgroup's policy has `traces: received`. A function
// keeps ids while one of its cgroups has.
func (o *Observer) setReceived(s *selection, received bool) {
	f := s.function
	f.surveyMu.Lock()
	defer f.surveyMu.Unlock()
	f.surveyDue = time.Time{} // the last survey did not cover this cgroup

	o.mu.Lock()
	defer o.mu.Unlock()
	s.received = received
	for _, other := range f.cgroups {
		received = received || other.received
	}
	f.ledger.keepsIDs = received
	if !received {
		f.ledger.ids = idSet{}
	}
}

// Lookup reports whether a call from a cgroup of the function carries an id
// that the function received. It also says yes when it cannot tell.
func (o *Observer) Lookup(function, cgroup string, id trace.ID) bool {
	f := o.lacking(function, id)
	if f == nil || o.excuses(f, cgroup) {
		return true
	}
	o.resurvey(f)
	return o.excuses(f, cgroup)
}

// lacking returns the function if it keeps ids, and id is not among them. A request
// that it has read is in the ring by now, so after a drain that is final.
func (o *Observer) lacking(function string, id trace.ID) *function {
	o.mu.Lock()
	defer o.mu.Unlock()
	f := o.functions[function]
	if f == nil || !f.ledger.keepsIDs || f.ledger.ids.isRecent(id, time.Now()) || f.ledger.ids.renew(id, o.drain()) {
		return nil
	}
	return f
}

// excuses reports whether an unknown id must be let through.
func (o *Observer) excuses(f *function, cgroup string) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	now := time.Now()
	if len(f.reasons(wholeFunction, now)) == 0 {
		return false
	}
	if f.ledger.doubts.sidecarOnly(now) {
		id, _ := cgroups.ID(o.dir(cgroup)) // 0, the whole function, on failure
		if len(f.reasons(id, now)) == 0 {
			return false
		}
	}
	f.excused = now
	return true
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
	o.mu.Lock()
	paths := slices.Collect(maps.Keys(f.cgroups))
	o.mu.Unlock()
	listening := true
	for _, cgroup := range paths {
		listening = o.survey(f, cgroup).tcp && listening
	}
	f.surveyDue = began.Add(surveyLife(listening, time.Since(began)))
}

// surveyPast raises a doubt if a cgroup whose ids have only now begun to be kept may
// have been serving. The order matters: what comes after the survey must be seen.
func (o *Observer) surveyPast(f *function, cgroup string) {
	if o.survey(f, cgroup).served {
		o.mu.Lock()
		defer o.mu.Unlock()
		f.raise(doubt{reasonEarlier, wholeFunction})
	}
}

// survey raises a doubt if requests can reach a cgroup unseen.
func (o *Observer) survey(f *function, cgroup string) survey {
	dir := o.dir(cgroup)
	result, err := o.surveyOwn(f, dir)
	if err != nil {
		o.logger.Error("cannot tell how requests reach the function", "function", f.name, "cgroup", cgroup, "error", err)
	}
	id, _ := cgroups.ID(dir) // 0, the whole function, on failure

	o.mu.Lock()
	defer o.mu.Unlock()
	switch {
	case err != nil:
		f.raise(doubt{reasonUnavailable, wholeFunction})
	case result.inherited:
		f.raise(doubt{reasonInherited, wholeFunction})
	case result.unix && !result.tcp:
		f.raise(doubt{reasonUnix, id})
	case result.unix:
		f.ledger.noteUnixAndTCP(id, o.drain())
	}
	return result
}

// surveyOwn leaves out the cgroups below dir that are other functions'.
func (o *Observer) surveyOwn(f *function, dir string) (survey, error) {
	return takeSurvey(dir, func(dir string) bool {
		o.mu.Lock()
		defer o.mu.Unlock()
		inner := o.selected[filepath.Join("/", strings.TrimPrefix(dir, o.dir("/")))]
		return inner != nil && inner.function != f
	})
}

// Fallback says in words why a function is treated as under `traces: any`.
// It is empty while ids are really judged, and for a function without the option.
func (o *Observer) Fallback(function string) string {
	o.mu.Lock()
	defer o.mu.Unlock()
	f := o.functions[function]
	if f == nil || !f.ledger.keepsIDs {
		return ""
	}
	return explain(f.fallback(o.drain()))
}

// changedFallbacks returns the fallbacks that have not been logged, by function.
func (o *Observer) changedFallbacks(now time.Time) map[string]string {
	changes := map[string]string{}
	for name, f := range o.functions {
		if !f.ledger.keepsIDs {
			continue
		}
		if fallback := explain(f.fallback(now)); fallback != f.logged {
			f.logged, changes[name] = fallback, fallback
		}
	}
	return changes
}

func (o *Observer) logFallbacks(changes map[string]string) {
	for function, fallback := range changes {
		if fallback != "" {
			o.logger.Warn("traces: received falls back to any", "function", function, "reason", fallback)
		} else {
			o.logger.Info("traces: received is in force again", "function", function)
		}
	}
}

func explain(reasons []reason) string {
	texts := make([]string, len(reasons))
	for i, why := range reasons {
		texts[i] = explanations[why]
	}
	return strings.Join(texts, "; ")
}
