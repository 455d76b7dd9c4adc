package arrivals

import (
	"maps"
	"slices"
	"time"
)

// A reason says why a function may have received an id that we did not see.
// The values are metric labels, and are part of the snapshot format.
type reason string

const (
	reasonUnavailable reason = "unavailable"
	reasonEarlier     reason = "earlier_requests"
	reasonOlder       reason = "older_connection"
	reasonTLS         reason = "tls"
	reasonUpgraded    reason = "upgraded"
	reasonNotHTTP     reason = "not_http"
	reasonLost        reason = "lost_events"
	reasonInherited   reason = "inherited_listener"
	reasonUnix        reason = "unix_listener"
	reasonUnixAndTCP  reason = "unix_and_tcp"
)

var explanations = map[reason]string{
	reasonUnavailable: "its inbound traffic cannot be observed (the agent's log has the error)",
	reasonEarlier:     "it was serving requests before they were observed",
	reasonOlder:       "data arrived on a connection older than the observation",
	reasonTLS:         "requests arrive over TLS",
	reasonUpgraded:    "data arrives on a WebSocket or another upgraded connection",
	reasonNotHTTP:     "data arrived that cannot be read as HTTP",
	reasonLost:        "inbound events were lost",
	reasonInherited:   "it listens on a socket that was made outside its cgroup",
	reasonUnix:        "it listens only on a Unix socket",
	reasonUnixAndTCP:  "it listens on a Unix socket, and no trace id has come over TCP",
}

// wholeFunction is the cgroup of a doubt that is not about one cgroup.
const wholeFunction = 0

type doubt struct {
	Reason reason
	Cgroup uint64
}

// doubts decides whether an id that we never saw is really made up.
//
// A doubt about one cgroup holds for the whole function, since its parts may
// pass ids to each other in ways that we cannot see. The exception is a cgroup
// that gets readable requests from a local peer and has no doubt of its own:
// it stands behind a sidecar, and what the sidecar receives is beside the point.
type doubts struct {
	until   map[doubt]time.Time
	relayed map[uint64]time.Time // until when a cgroup counts as behind a sidecar
}

func newDoubts() doubts {
	return doubts{map[doubt]time.Time{}, map[uint64]time.Time{}}
}

func (d doubts) raise(why doubt, until time.Time) {
	if until.After(d.until[why]) {
		d.until[why] = until
	}
}

func (d doubts) dismiss(why reason) {
	maps.DeleteFunc(d.until, func(held doubt, _ time.Time) bool { return held.Reason == why })
}

// about returns, in order, the reasons that hold for calls from a cgroup.
func (d doubts) about(cgroup uint64, now time.Time) []reason {
	behindSidecar := now.Before(d.relayed[cgroup])
	var reasons []reason
	for why, until := range d.until {
		if now.Before(until) && (!behindSidecar || why.Cgroup == wholeFunction || why.Cgroup == cgroup) {
			reasons = append(reasons, why.Reason)
		}
	}
	slices.Sort(reasons)
	return slices.Compact(reasons)
}

// sidecarOnly reports whether some cgroup is behind a sidecar and free of doubt.
func (d doubts) sidecarOnly(now time.Time) bool {
	for cgroup := range d.relayed {
		if len(d.about(cgroup, now)) == 0 {
			return true
		}
	}
	return false
}

func (d doubts) expire(now time.Time) {
	maps.DeleteFunc(d.until, func(_ doubt, until time.Time) bool { return !now.Before(until) })
	maps.DeleteFunc(d.relayed, func(_ uint64, until time.Time) bool { return !now.Before(until) })
}
