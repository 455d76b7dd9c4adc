package arrivals

import (
	"cmp"
	"encoding/binary"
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
	Sightings []byte `json:",omitempty"` // who could be sending which trace on
}

type ledgerSnapshot struct {
	Taken       time.Time
	Cgroups     []uint64 // those that were read
	Generations []generationSnapshot
	IDless      bool `json:",omitempty"` // the function did not have `traces: received`
	Doubts      []doubtSnapshot
	Relayed     map[uint64]time.Time
	Flows       []flowSnapshot
}

type generationSnapshot struct {
	IDs          []byte // end to end
	Fingerprints []byte `json:",omitempty"` // likewise, big-endian
	Expires      time.Time
}

type doubtSnapshot struct {
	doubt
	Until time.Time
}

// A flowSnapshot says where a connection stands.
type flowSnapshot struct {
	Flow   loader.InboundFlow
	Seq    uint32 // the end of the furthest segment
	Ahead  int64  // from there to the first byte that has not been dealt with
	Why    reason `json:",omitempty"`
	Closed bool   `json:",omitempty"`
	// Table is the header table of a connection that speaks HTTP/2.
	Table []byte `json:",omitzero"`
	// Answered is the end of the function's last response, if it surely owes no other.
	Answered *uint32 `json:",omitempty"`
}

// Snapshot returns what a successor needs in order to go on without a gap.
func (o *Observer) Snapshot() ([]byte, error) {
	o.changing.Lock()
	defer o.changing.Unlock()
	all := snapshot{Version: snapshotVersion, Functions: map[string]ledgerSnapshot{}}
	for name, f := range o.functions {
		o.mu.Lock()
		saved := f.ledger.snapshot(o.drain())
		o.mu.Unlock()
		for _, s := range f.cgroups {
			if !s.since.IsZero() {
				saved.Cgroups = append(saved.Cgroups, s.id)
			}
		}
		all.Functions[name] = saved
	}
	var err error
	if all.Sightings, err = o.charging.Guard.SaveArrivals(); err != nil {
		return nil, err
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
		seamless := true
		for _, s := range f.cgroups {
			seamless = seamless && slices.Contains(saved.Cgroups, s.id) && !s.since.After(saved.Taken)
		}
		o.mu.Lock()
		f.ledger.restore(saved, seamless, o.drain())
		o.mu.Unlock()
	}
	if len(all.Sightings) == 0 {
		return nil
	}
	return o.charging.Guard.RestoreArrivals(all.Sightings)
}

func (l *ledger) snapshot(now time.Time) ledgerSnapshot {
	saved := ledgerSnapshot{Taken: now, IDless: !l.keepsIDs, Relayed: maps.Clone(l.doubts.relayed)}
	for _, g := range l.ids.generations {
		ids := make([]byte, 0, len(g.ids)*len(trace.ID{}))
		for id := range g.ids {
			ids = append(ids, id[:]...)
		}
		var fingerprints []byte
		for _, short := range g.fingerprints {
			fingerprints = binary.BigEndian.AppendUint32(fingerprints, short)
		}
		saved.Generations = append(saved.Generations, generationSnapshot{ids, fingerprints, g.expires})
	}
	for why, until := range l.doubts.until {
		saved.Doubts = append(saved.Doubts, doubtSnapshot{why, until})
	}
	for key, f := range l.flows {
		ahead, why := f.next-f.highest, f.reader.why
		var table []byte
		resumable := f.reader.betweenRequests()
		if f.reader.frames != nil {
			table, resumable = f.reader.frames.saveTable()
		}
		if !f.reader.following() {
			ahead = max(ahead, 0) // what we could not read is in our doubts
		} else if !resumable || len(f.early) > 0 {
			why = reasonOlder // going on would take the bytes that we hold
		}
		var answered *uint32
		if r := &f.responses; why == "" && r.followed && r.isDue(r.asked) {
			answered = new(r.next)
		}
		saved.Flows = append(saved.Flows, flowSnapshot{key, f.sequence(f.highest), ahead, why, f.closed, table, answered})
	}
	return saved
}

// restore merges a snapshot. If it is seamless, the predecessor was still
// looking when we began, and its doubts about the past replace ours.
func (l *ledger) restore(saved ledgerSnapshot, seamless bool, now time.Time) {
	if l.keepsIDs {
		l.restoreIDs(saved.Generations, now)
	}
	if seamless {
		maps.DeleteFunc(l.doubts.until, func(why doubt, _ time.Time) bool {
			return why.Reason == reasonEarlier && !saved.IDless || why.Reason == reasonOlder
		})
		l.restoreFlows(saved.Flows, now)
	}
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

func (l *ledger) restoreIDs(generations []generationSnapshot, now time.Time) {
	for _, saved := range generations {
		g := generation{ids: map[trace.ID]struct{}{}, expires: saved.Expires}
		for rest := saved.IDs; len(rest) >= len(trace.ID{}); rest = rest[len(trace.ID{}):] {
			if id := trace.ID(rest); !l.ids.isRecent(id, now) {
				g.ids[id] = struct{}{}
			}
		}
		for rest := saved.Fingerprints; len(rest) >= 4; rest = rest[4:] {
			g.fingerprints = append(g.fingerprints, binary.BigEndian.Uint32(rest))
		}
		g.close()
		l.ids.insert(g)
	}
}

// restoreFlows takes up the predecessor's connections, and raises a doubt for
// each that has carried bytes which neither of us could read.
func (l *ledger) restoreFlows(flows []flowSnapshot, now time.Time) {
	for _, saved := range flows {
		theirs := stream{origin: saved.Seq, floor: -maxWindow, next: saved.Ahead, reader: reader{why: known(saved.Why)}}
		if saved.Table != nil && theirs.reader.following() {
			theirs.reader.frames = loadFrames(saved.Table)
		}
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
			ours.unread = 0
			if ours.reader.following() {
				continue // they dealt with all that we missed
			}
			theirs.highest = max(0, theirs.position(unread))
		}
		f := l.follow(saved.Flow, theirs)
		f.seen, f.closed = now, saved.Closed
		if saved.Answered != nil {
			f.responses = responses{sure: true, followed: true, next: *saved.Answered}
		}
	}
	for key, f := range l.flows {
		if f.unread != 0 {
			l.doubts.raise(doubt{cmp.Or(f.reader.why, reasonOlder), key.Cgroup}, now.Add(Retention))
		}
	}
}

// known replaces a reason that only another release has.
func known(why reason) reason {
	if why != "" && explanations[why] == "" {
		return reasonOlder
	}
	return why
}
