package decide

import (
	"cmp"
	"slices"
	"time"

	"egress-guard/userspace/wire/header"
	"egress-guard/userspace/wire/trace"
)

const (
	// sampleEvery is how many untraced calls there are to each that is searched for a cause.
	sampleEvery = 32
	// servingTime is how long after an arrival a call may well be made for it.
	servingTime = time.Minute
	// arrivalLag is how long after a call the arrival that caused it may be read.
	arrivalLag = 2 * time.Second
	// causeLife is how long a cause is reported after it was last seen.
	causeLife = 10 * time.Minute
)

// UntracedStats says why a function's calls have lately counted as untraced.
type UntracedStats struct {
	// Header is a tracing header that they carry, and that traceHeaders does not list.
	Header string
	// DropsTraces says that the function receives traces, and passes none on.
	DropsTraces bool
}

// untracedCalls is the evidence for a party's UntracedStats.
type untracedCalls struct {
	header      string
	headerUntil time.Duration
	// bareAt is the time of a call with no tracing header at all, if hasBare is set.
	hasBare bool
	bareAt  time.Duration
	// Until tracingUntil, a call with no tracing header proves nothing, because the function
	// has lately made calls with a trace.
	tracingUntil time.Duration
}

// isSampled reports whether the nth untraced call of a window is searched for a cause.
// The early ones are searched more often, so that a quiet function gets an answer too.
func isSampled(n int64) bool { return n > 0 && (n&(n-1) == 0 || n%sampleEvery == 0) }

// noteTracedCall notes that the function does pass traces on. Its untraced calls are then
// most likely made for untraced requests.
func (u *untracedCalls) noteTracedCall(now time.Duration) {
	u.hasBare, u.tracingUntil = false, now+servingTime
}

// dropsTraces is judged only when asked, since a call may be read before the arrival
// that caused it.
func (p *party) dropsTraces(now time.Duration) bool {
	u := &p.untraced
	return u.hasBare && now-u.bareAt < causeLife && p.hasReceived &&
		u.bareAt-p.receivedAt < servingTime && p.receivedAt-u.bareAt < arrivalLag
}

// explainUntraced looks for the reason why a call has no trace.
func (s *sightings) explainUntraced(p *party, fields header.Fields) {
	if fields.IsZero() {
		return // it was not read, so it may well have one
	}
	other := trace.OtherHeader(fields)
	s.mu.Lock()
	defer s.mu.Unlock()
	switch now, u := s.now(), &p.untraced; {
	case other != "":
		u.header, u.headerUntil = other, now+causeLife
	case now >= u.tracingUntil:
		u.hasBare, u.bareAt = true, now
	}
}

// untracedStats returns the causes by function.
func (s *sightings) untracedStats() map[string]UntracedStats {
	s.mu.Lock()
	defer s.mu.Unlock()
	all, now := map[string]UntracedStats{}, s.now()
	for _, p := range s.parties {
		stats, u := all[p.function], &p.untraced
		if now < u.headerUntil && !slices.Contains(p.latest.Policy.TraceHeaders, u.header) {
			stats.Header = cmp.Or(stats.Header, u.header)
		}
		stats.DropsTraces = stats.DropsTraces || p.dropsTraces(now)
		all[p.function] = stats
	}
	return all
}
