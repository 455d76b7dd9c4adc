package store

import (
	"net/url"
	"strconv"
	"time"

	"egress-guard/userspace/limiter"
)

// formatVersion is part of every key. Agents of different releases share one
// server during an upgrade, so the keys, and the fields that charge.lua keeps
// in them, can change only with this version.
const formatVersion = "v1"

// A subject is what a key counts: a trace or a function.
type subject struct {
	kind string
	// tag chooses the Cluster slot, which all of a subject's keys share.
	tag     string
	counter limiter.Counter
}

func traceOf(c *limiter.Charge) subject {
	return subject{"trace", c.Trace.String(), c.Counter.ForTraces()}
}

func functionOf(c *limiter.Charge) subject {
	return subject{"function", url.QueryEscape(c.Function), c.Counter.ForFunctions()}
}

// key returns PREFIX:v1:KIND:{TAG}:MODE:TTL:SCOPE:COUNTER, and then :VALUE if there
// is one. Names are escaped, so none can hold a separator or a brace.
func (s subject) key(prefix string) string {
	mode := "enforce"
	if s.counter.Observe {
		mode = "observe"
	}
	key := prefix + ":" + formatVersion + ":" + s.kind + ":{" + s.tag + "}:" + mode + ":" + millis(s.counter.TTL) +
		":" + url.QueryEscape(s.counter.Scope) + ":" + url.QueryEscape(s.counter.Name)
	if s.counter.Value != "" {
		key += ":" + url.QueryEscape(s.counter.Value)
	}
	return key
}

// appendKeys appends the subject's key and, if it is observed, the enforced one.
func (s subject) appendKeys(keys []string, prefix string) []string {
	keys = append(keys, s.key(prefix))
	if s.counter.Observe {
		s.counter = s.counter.Enforced()
		keys = append(keys, s.key(prefix))
	}
	return keys
}

// millis formats d in the server's unit, rounded up.
func millis(d time.Duration) string {
	return strconv.FormatInt(int64((d+time.Millisecond-1)/time.Millisecond), 10)
}
