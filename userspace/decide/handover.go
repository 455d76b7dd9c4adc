package decide

import (
	"bytes"
	"cmp"
	"encoding/gob"
	"fmt"
	"slices"
	"time"

	"egress-guard/policy"
)

// savedArrivals passes between releases, so its fields keep their names. Times
// are ages, since two agents share no monotonic clock.
type savedArrivals struct {
	Turn    uint64
	Parties []savedParty
}

type savedParty struct {
	Function, Scope string
	Hosts           []savedHost
	Sightings       []savedSighting // the oldest of each queue first
}

type savedHost struct {
	Authority string
	Bytes     int64
	Turn      uint64

	OfferedHTTP, OfferedOther bool
}

type savedSighting struct {
	Trace               [16]byte
	Charged             bool
	FirstTurn, LastTurn uint64
	Age                 time.Duration // of the last arrival
	Vouchers            []savedVoucher
}

type savedVoucher struct {
	Matches string // the rule's pattern
	Matched bool
	Key     uint32
	Count   uint16
}

// SaveArrivals returns what a successor needs to go on charging unread calls.
func (g *Guard) SaveArrivals() ([]byte, error) {
	var out bytes.Buffer
	if err := gob.NewEncoder(&out).Encode(g.sightings.save()); err != nil {
		return nil, fmt.Errorf("save arrivals: %w", err)
	}
	return out.Bytes(), nil
}

// RestoreArrivals takes in what SaveArrivals returned, as having come before
// all that this Guard has seen. It skips functions to which no Caller is bound.
func (g *Guard) RestoreArrivals(data []byte) error {
	var saved savedArrivals
	if err := gob.NewDecoder(bytes.NewReader(data)).Decode(&saved); err != nil {
		return fmt.Errorf("restore arrivals: %w", err)
	}
	g.sightings.restore(&saved)
	return nil
}

func (s *sightings) save() savedArrivals {
	s.mu.Lock()
	defer s.mu.Unlock()
	saved, now := savedArrivals{Turn: s.turn}, s.now()
	for _, p := range s.parties {
		party := savedParty{Function: p.function, Scope: p.scope}
		for _, host := range p.hosts {
			party.Hosts = append(party.Hosts, savedHost{host.authority, host.bytes, host.turn, host.offeredHTTP, host.offeredOther})
		}
		for _, q := range p.queues() {
			for seen := q.oldest; seen != nil; seen = seen.newer {
				party.Sightings = append(party.Sightings, savedSighting{
					Trace: seen.id, Charged: q == &p.charged, FirstTurn: seen.firstTurn, LastTurn: seen.lastTurn,
					Age: now - seen.receivedAt, Vouchers: seen.vouchers.save(now),
				})
			}
		}
		saved.Parties = append(saved.Parties, party)
	}
	return saved
}

func (vs *vouchers) save(now time.Duration) (saved []savedVoucher) {
	if now-vs.issuedAt >= voucherLife {
		return nil
	}
	for _, v := range slices.Backward(append(vs.recent[:], vs.older)) {
		switch {
		case v.count == 0:
		case v.rule == nil:
			saved = append(saved, savedVoucher{Key: v.key, Count: v.count})
		default:
			saved = append(saved, savedVoucher{v.rule.Matches, true, v.key, v.count})
		}
	}
	return saved
}

func (s *sightings) restore(saved *savedArrivals) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.postpone(saved.Turn)
	now := s.now()
	for _, party := range saved.Parties {
		p := s.parties[partyKey{party.Function, party.Scope}]
		if p == nil {
			continue
		}
		for _, old := range party.Hosts {
			host := p.host(old.Authority)
			host.bytes, host.turn = host.bytes+old.Bytes, max(host.turn, old.Turn)
			host.offeredHTTP, host.offeredOther = host.offeredHTTP || old.OfferedHTTP, host.offeredOther || old.OfferedOther
			if _, rule := host.match(p); rule != nil {
				p.sentTurn = max(p.sentTurn, host.turn)
			}
		}
		for i := range party.Sightings {
			s.restoreSighting(p, &party.Sightings[i], now)
		}
	}
	s.reorder()
}

// postpone adds turns to every turn so far, so that the predecessor's turns come first.
func (s *sightings) postpone(turns uint64) {
	later := func(turn *uint64) {
		if *turn != 0 {
			*turn += turns
		}
	}
	s.turn += turns
	for _, p := range s.parties {
		later(&p.sentTurn)
		for _, host := range p.hosts {
			later(&host.turn)
		}
		for _, q := range p.queues() {
			for seen := q.oldest; seen != nil; seen = seen.newer {
				later(&seen.firstTurn)
				later(&seen.lastTurn)
			}
		}
	}
}

func (s *sightings) restoreSighting(p *party, old *savedSighting, now time.Duration) {
	seen := s.touch(p, old.Trace, now)
	if old.Charged {
		s.promote(seen)
	}
	rules := p.latest.Policy.Rules
	for _, v := range old.Vouchers {
		restored := voucher{key: v.Key, count: min(v.Count, maxPending)}
		if i := slices.IndexFunc(rules, func(r policy.Rule) bool { return r.Matches == v.Matches }); v.Matched && i >= 0 {
			restored.rule = &rules[i]
		}
		seen.vouchers.add(p.latest, restored, now)
	}
	if old.FirstTurn == 0 {
		return
	}
	if !seen.received() {
		seen.lastTurn, seen.receivedAt = old.LastTurn, now-old.Age
	}
	seen.firstTurn = old.FirstTurn
	if !p.hasReceived || seen.receivedAt > p.receivedAt {
		p.hasReceived, p.receivedAt = true, seen.receivedAt
	}
	if p.sentTurn > seen.firstTurn {
		s.expect(seen.receivedAt + p.longestTTL)
	}
}

// reorder puts each trace's sightings back in order, the last to receive it first.
func (s *sightings) reorder() {
	all := make([]*sighting, 0, s.count)
	for _, p := range s.parties {
		for _, q := range p.queues() {
			for seen := q.oldest; seen != nil; seen = seen.newer {
				all = append(all, seen)
			}
		}
	}
	slices.SortFunc(all, func(a, b *sighting) int { return cmp.Compare(a.lastTurn, b.lastTurn) })
	for _, seen := range all {
		s.byTrace.moveFirst(seen)
	}
}
