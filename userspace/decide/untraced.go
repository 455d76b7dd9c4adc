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

// untracedCalls is the evidence for a party's UntracedStats. Each time is the one
// until which the finding holds.
type untracedCalls struct {
	header                              string
	headerUntil, dropsUntil, keepsUntil time.Duration
}

// isSampled reports whether the nth untraced call of a window is searched for a cause.
// The early ones are searched more often, so that a quiet function gets an answer too.
func isSampled(n int64) bool { return n > 0 && (n&(n-1) == 0 || n%sampleEvery == 0) }

// notePassedOn is told of each call with a trace that the function received. Its
// untraced calls then most likely serve untraced requests.
func (u *untracedCalls) notePassedOn(receivedAt time.Duration) {
	u.dropsUntil, u.keepsUntil = 0, max(u.keepsUntil, receivedAt+servingTime)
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
	case p.hasReceived && now-p.receivedAt < servingTime && now >= u.keepsUntil:
		u.dropsUntil = now + causeLife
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
		stats.DropsTraces = stats.DropsTraces || now < u.dropsUntil
		all[p.function] = stats
	}
	return all
}
