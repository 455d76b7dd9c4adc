package decide

import (
	"bytes"
	"time"

	"egress-guard/policy"
	"egress-guard/userspace/decide/callgraph"
	"egress-guard/userspace/wire/trace"
)

// This file keeps a call from being charged twice. Nothing names a call across
// a gateway, which may change its host, path and span. So each call that is read
// leaves a voucher, and each arrival that finds one is free. A call to a third
// party leaves one too, and must not pay for a loop. A voucher is therefore good
// only for an arrival whose path ends as the call's did, or for one that would
// be charged to the very budget that the call was charged to.

const (
	// maxPending bounds each count of calls that are still on their way.
	maxPending = 1 << 14
	// voucherLife allows for a gateway that holds a call through a cold start.
	voucherLife = time.Minute
)

// An address is where a request was sent, as checksums. A collision can make
// one call free, and can refuse none.
type address struct {
	host, path uint32
	leaf       uint32 // the path's last segment; 0 if that is empty
	deep       bool   // the path has several segments
}

func addressOf(host, target []byte) address {
	path := pathOf(target)
	path = path[:min(len(path), callgraph.MaxURLLen)]
	return address{
		host: callgraph.Checksum(hostname(host)), path: callgraph.Checksum(path),
		leaf: callgraph.Leaf(path), deep: bytes.IndexByte(path[1:], '/') >= 0,
	}
}

// addressOfURL takes a normalised URL.
func addressOfURL(url []byte) address {
	_, rest, _ := bytes.Cut(url, []byte("://"))
	host, _, _ := bytes.Cut(rest, []byte("/"))
	return addressOf(host, rest[len(host):])
}

// pathOf returns the path of a request target, which begins with a slash.
func pathOf(target []byte) []byte {
	target = callgraph.WithoutQuery(target)
	if len(target) > 0 && target[0] == '/' {
		return target
	}
	_, rest, _ := bytes.Cut(target, []byte("://"))
	if slash := bytes.IndexByte(rest, '/'); slash >= 0 {
		return rest[slash:]
	}
	return rootPath
}

var rootPath = []byte("/")

// hostname cuts the port, and a name's final dot, off an authority.
func hostname(authority []byte) []byte {
	if bracket := bytes.IndexByte(authority, ']'); bracket >= 0 {
		return authority[:bracket+1]
	}
	name, _, _ := bytes.Cut(authority, []byte(":"))
	return bytes.TrimSuffix(name, []byte("."))
}

// A voucher stands for calls that were read as they left and have not arrived.
type voucher struct {
	// rule is what they were charged to. If it is nil they matched none, and the
	// voucher is good only for their exact host and path.
	rule  *policy.Rule
	key   uint32
	count uint16
}

func (at address) key(rule *policy.Rule) uint32 {
	// Too many paths end in a slash for that to tell one call from another.
	if rule == nil || at.leaf == 0 {
		return at.host ^ at.path
	}
	return at.leaf
}

// vouchers are those of one function and trace, the newest first.
type vouchers struct {
	recent [6]voucher
	// older has the charged calls that recent had no room for, without a key.
	older    voucher
	from     *binding
	issuedAt time.Duration
}

func (vs *vouchers) add(from *binding, added voucher, now time.Duration) {
	if now-vs.issuedAt >= voucherLife {
		*vs = vouchers{}
	}
	vs.from, vs.issuedAt = from, now
	room := len(vs.recent) - 1
	for i := range vs.recent {
		switch v := &vs.recent[i]; {
		case v.count == 0:
			room = i
		case v.rule == added.rule && v.key == added.key:
			v.count = min(v.count+added.count, maxPending)
			return
		}
	}
	if oldest := vs.recent[room]; oldest.count > 0 && oldest.rule != nil {
		if vs.older.rule != oldest.rule {
			vs.older = voucher{rule: oldest.rule}
		}
		vs.older.count = min(vs.older.count+oldest.count, maxPending)
	}
	copy(vs.recent[1:], vs.recent[:room])
	vs.recent[0] = added
}

// takeFor uses up a voucher for a call to this address, if there is one.
func (vs *vouchers) takeFor(at address) bool {
	for i := range vs.recent {
		if v := &vs.recent[i]; v.count > 0 && v.key == at.key(v.rule) {
			v.count--
			return true
		}
	}
	return false
}

// takeInPlaceOf uses up a voucher whose call was charged to the same budgets as this call
// would be. If the arrival is not an unread call, it takes any voucher that was charged in
// the callee's tenant.
func (vs *vouchers) takeInPlaceOf(call unreadCall, callee *binding) bool {
	take := func(v *voucher) bool {
		if v.count == 0 || v.rule == nil {
			return false
		}
		good := vs.from.Scope == callee.Scope
		if call.rule != nil {
			paid, due := v.rule.Budget, call.rule.Budget
			good = paid.Local == due.Local && paid.Lifetime == due.Lifetime &&
				vs.from.counter(v.rule).ForTraces() == call.from.counter(call.rule).ForTraces()
		}
		if good {
			v.count--
		}
		return good
	}
	if take(&vs.older) {
		return true
	}
	for i := range vs.recent {
		if take(&vs.recent[i]) {
			return true
		}
	}
	return false
}

// claimReadCall uses up a voucher for an arrival, and returns the sighting that had it, or
// nil. exact says that the voucher was for the arrival's path.
func claimReadCall(first *sighting, callee *binding, call unreadCall, at address, now time.Duration) (sender *sighting, exact bool) {
	valid := func(vs *vouchers) bool { return vs.from != nil && now-vs.issuedAt < voucherLife }
	for seen := first; seen != nil; seen = seen.sibling {
		if valid(&seen.vouchers) && seen.vouchers.takeFor(at) {
			return seen, true
		}
	}
	for seen := first; seen != nil; seen = seen.sibling {
		if valid(&seen.vouchers) && seen.vouchers.takeInPlaceOf(call, callee) {
			return seen, false
		}
	}
	return nil, false
}

// takeFromSidecar reports whether a local arrival is a request that has just
// come in from outside the network namespace, and is being handed on.
func takeFromSidecar(first *sighting, callee *binding, port uint16, at address) bool {
	for seen := first; seen != nil; seen = seen.sibling {
		if seen.entered == 0 {
			continue
		}
		var handedOn bool
		if seen.party == callee.party {
			// No server hands a request on to itself.
			handedOn = seen.entry.Cgroup != callee.source.Cgroup || seen.entryPort != port
		} else {
			// This may as well be a call through a gateway on this host, so it must
			// be the same request, with nothing sent unread in between.
			handedOn = seen.address.host == at.host && seen.address.path == at.path && seen.party.sentTurn < seen.lastTurn
		}
		if handedOn {
			seen.entered--
			return true
		}
	}
	return false
}

// leave notes a call that was read and is about to leave. rule is nil if none matched. It
// returns what the function had last received of the trace. It also reports whether the call
// only passes on an arrival that has been charged already, as the call of a gateway or a
// sidecar does.
func (s *sightings) leave(from *binding, rule *policy.Rule, id trace.ID, at address) (prompt callgraph.Prompt, paidFor bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	from.party.untraced.noteTracedCall(s.now())
	seen := s.find(from.party, id)
	if seen == nil || !seen.received() {
		return callgraph.Unprompted, false
	}
	if at.leaf != 0 && at.leaf == seen.address.leaf {
		prompt = callgraph.SamePath
	}
	paidFor = seen.paidFor > 0 && seen.address.path == at.path && (at.deep || seen.address.host == at.host)
	if paidFor {
		seen.paidFor--
	}
	// A call that matches no rule is free, and its voucher keeps it free when it arrives. A
	// gateway that ends TLS has returned above without a voucher, because it was not seen to
	// receive the trace. So its call can still be charged on arrival.
	if rule == nil {
		seen.vouchers.add(from, voucher{key: at.key(nil), count: 1}, s.now())
	}
	return prompt, paidFor
}

// vouch leaves a voucher for a call that matched rule and is being forwarded.
func (s *sightings) vouch(from *binding, rule *policy.Rule, id trace.ID, at address) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := s.now()
	if seen := s.touch(from.party, id, now); seen != nil {
		seen.vouchers.add(from, voucher{rule, at.key(rule), 1}, now)
	}
}
