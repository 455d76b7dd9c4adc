package arrivals

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"time"

	"egress-guard/loader"
	"egress-guard/userspace/wire/trace"
)

// A snapshot passes from one release to the next. Fields may be added; any
// other change needs a new version.
const snapshotVersion = 1

type snapshot struct {
	Version   int
	Functions map[string]ledgerSnapshot
}

type ledgerSnapshot struct {
	Taken        time.Time
	Cgroups      []uint64 // those that the tap covered
	Generations  []generationSnapshot
	MissingUntil time.Time
	Doubts       []doubtSnapshot
	Relayed      map[uint64]time.Time
	Flows        []flowSnapshot
}

type generationSnapshot struct {
	IDs     []byte // end to end
	Expires time.Time
}

type doubtSnapshot struct {
	doubt
	Until time.Time
}

// A flowSnapshot says where a connection stands, and holds none of its bytes.
type flowSnapshot struct {
	Flow   loader.InboundFlow
	Seq    uint32 // the end of the furthest segment
	Ahead  int64  // from there to the first byte that has not been dealt with
	Why    reason `json:",omitempty"`
	Closed bool   `json:",omitempty"`
}

// Snapshot returns what a successor needs in order to go on without a gap.
func (o *Observer) Snapshot() ([]byte, error) {
	o.changing.Lock()
	defer o.changing.Unlock()
	all := snapshot{snapshotVersion, map[string]ledgerSnapshot{}}
	for name, f := range o.functions {
		f.mu.Lock()
		saved := f.ledger.snapshot(f.drain())
		f.mu.Unlock()
		for _, cgroup := range o.cgroupsOf(f) {
			if s := o.selected[cgroup]; !s.since.IsZero() {
				saved.Cgroups = append(saved.Cgroups, s.id)
			}
		}
		all.Functions[name] = saved
	}
	return json.Marshal(all)
}

// Restore adds what a predecessor knew. Watch every cgroup first, and only
// then have the snapshot taken: if the two did not overlap, a request may have
// slipped between them, and the function falls back as after a fresh start.
func (o *Observer) Restore(data []byte) error {
	var all snapshot
	if err := json.Unmarshal(data, &all); err != nil {
		return fmt.Errorf("read received traces: %w", err)
	}
	if all.Version != snapshotVersion {
		return fmt.Errorf("read received traces: version %d, want %d", all.Version, snapshotVersion)
	}
	o.changing.Lock()
	defer o.changing.Unlock()
	for name, saved := range all.Functions {
		f := o.functions[name]
		if f == nil {
			continue
		}
		seamless := !slices.ContainsFunc(o.cgroupsOf(f), func(cgroup string) bool {
			s := o.selected[cgroup]
			return !slices.Contains(saved.Cgroups, s.id) || s.since.After(saved.Taken)
		})
		f.mu.Lock()
		f.ledger.restore(saved, seamless, f.drain())
		f.mu.Unlock()
	}
	return nil
}

func (l *ledger) snapshot(now time.Time) ledgerSnapshot {
	saved := ledgerSnapshot{Taken: now, MissingUntil: l.ids.missingUntil, Relayed: maps.Clone(l.doubts.relayed)}
	for _, g := range l.ids.generations {
		ids := make([]byte, 0, len(g.ids)*len(trace.ID{}))
		for id := range g.ids {
			ids = append(ids, id[:]...)
		}
		saved.Generations = append(saved.Generations, generationSnapshot{ids, g.expires})
	}
	for why, until := range l.doubts.until {
		saved.Doubts = append(saved.Doubts, doubtSnapshot{why, until})
	}
	for key, f := range l.flows {
		ahead, why := f.next-f.highest, f.reader.why
		if !f.reader.following() {
			ahead = max(ahead, 0) // what we could not read is in our doubts
		} else if !f.reader.betweenRequests() || len(f.held) > 0 {
			why = reasonOlder // going on would take the bytes that we hold
		}
		saved.Flows = append(saved.Flows, flowSnapshot{key, f.sequence(f.highest), ahead, why, f.closed})
	}
	return saved
}

// restore merges a snapshot. If it is seamless, the predecessor was still
// looking when we began, and its doubts about the past replace ours.
func (l *ledger) restore(saved ledgerSnapshot, seamless bool, now time.Time) {
	for _, g := range saved.Generations {
		ids := make(map[trace.ID]struct{}, len(g.IDs)/len(trace.ID{}))
		for rest := g.IDs; len(rest) >= len(trace.ID{}); rest = rest[len(trace.ID{}):] {
			if id := trace.ID(rest); !l.ids.renew(id, now) {
				ids[id] = struct{}{}
			}
		}
		l.ids.insert(generation{ids, g.Expires})
	}
	if seamless {
		maps.DeleteFunc(l.doubts.until, func(why doubt, _ time.Time) bool {
			return why.Reason == reasonEarlier || why.Reason == reasonOlder
		})
		l.restoreFlows(saved.Flows, now)
	}
	l.doubts.raise(doubt{reasonTooManyIDs, wholeFunction}, saved.MissingUntil)
	for _, d := range saved.Doubts {
		l.doubts.raise(doubt{known(d.Reason), d.Cgroup}, d.Until)
	}
	if !l.ids.empty() {
		l.doubts.dismiss(reasonUnixAndTCP)
	}
	for cgroup, until := range saved.Relayed {
		if until.After(l.doubts.relayed[cgroup]) {
			l.doubts.relayed[cgroup] = until
		}
	}
}

// restoreFlows takes up the predecessor's connections, and raises a doubt for
// each that has carried bytes which neither of us could read.
func (l *ledger) restoreFlows(flows []flowSnapshot, now time.Time) {
	for _, saved := range flows {
		theirs := stream{origin: saved.Seq, floor: -maxWindow, next: saved.Ahead, reader: reader{why: known(saved.Why)}}
		if ours := l.flows[saved.Flow]; ours != nil {
			unread := ours.sequence(ours.unread)
			if ours.unread == 0 || !theirs.covers(unread) {
				continue // we need no help, or theirs is another connection
			}
			if theirs.position(unread) > theirs.next {
				if theirs.reader.finished() && !ours.reader.following() {
					ours.reader = theirs.reader // for the better reason
				}
				continue
			}
			if ours.unread = 0; ours.reader.following() {
				continue // they dealt with all that we missed
			}
			theirs.highest = max(0, theirs.position(unread))
		}
		f := l.follow(saved.Flow, theirs)
		f.seen, f.closed = now, saved.Closed
	}
	for key, f := range l.flows {
		if f.unread != 0 {
			l.doubts.raise(doubt{cmp.Or(f.reader.why, reasonOlder), key.Cgroup}, now.Add(Retention))
		}
	}
}

// known replaces a reason that only a later release has.
func known(why reason) reason {
	if why != "" && explanations[why] == "" {
		return reasonOlder
	}
	return why
}
