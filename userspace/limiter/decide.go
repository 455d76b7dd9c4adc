package limiter

import "egress-guard/policy"

// A ledger is the counts that one charge meets.
type ledger struct {
	windows  [Budgets]*window // nil for a budget that does not apply
	lifetime tally
	// What enforced charges have spent, as an observed charge sees it.
	enforced    [Budgets]int64
	enforcedEnd [Budgets]instant
}

// decide judges c, whose trace is at the given place, and counts it.
func (t *Table) decide(c *Charge, s *Shared, at place, now instant) Verdict {
	var (
		l     ledger
		fresh entry // stands for a trace that is not in the table
		e     = &fresh
	)
	overflow := at.overflows(c)
	traced := !c.Trace.IsZero() && !overflow

	a := t.account(c)
	l.windows[Total] = &a.Total
	user := c.Function
	if at.slot != 0 {
		e = t.traces.entries.at(at.slot)
		user = t.traces.users.keys[e.user]
	}
	if traced {
		l.windows[Local], l.lifetime = &e.local, e.lifetime
	} else {
		l.windows[Global] = &a.Global
	}
	for b, w := range l.windows {
		switch {
		case w == nil:
		case !s.Ends[b].IsZero() && s.Ends[b].Sub(t.epoch) <= now:
			// The store counted it in a window that has ended since.
			l.windows[b] = &window{End: now, Count: tally{Demand: 1}, Marks: refused}
		case w.End <= now && Budget(b) == Local:
			t.closeWindow(w, Local, user)
		case w.End <= now:
			t.closeWindow(w, Budget(b), c.Function)
		}
	}
	if c.Counter.Observe {
		t.readEnforced(c, &l, now)
	}

	v := Verdict{Spent: s.Spent, RetryAfter: s.RetryAfter, Overflow: overflow}
	if v.Spent == 0 {
		l.judge(c, &v, now)
	}
	v.Allowed = v.Spent == 0

	// A flood of new traces that the function's total refuses takes no room.
	if traced && at.slot == 0 && !at.full && (v.Spent != Total || c.Counter.Observe) {
		if at.slot = t.traces.insert(c.Trace, c.Counter.ForTraces(), c.Function); at.slot == 0 {
			return t.decide(c, s, place{full: true}, now)
		}
		e = t.traces.entries.at(at.slot)
		if l.windows[Local] == &fresh.local {
			l.windows[Local] = &e.local
		}
	} else if at.slot != 0 {
		t.traces.dequeue(at.slot)
	}

	t.count(c, s, &l, &v, now)
	if traced {
		e.lifetime.add(v.Allowed, s.Used[Lifetime]-l.enforced[Lifetime])
		v.Demand[Lifetime] = int64(e.lifetime.Demand) + l.enforced[Lifetime]
		v.Reset = l.windows[Local].End - now
		if v.Spent == Lifetime {
			v.First = e.local.Marks.set(lifetimeRefused)
		}
	}
	if at.slot != 0 {
		e.local.Marks &^= waiting
		if v.RetryAfter > 0 && c.Limits.Lifetime != policy.Unlimited {
			e.local.Marks |= waiting
		}
		e.expires = now + t.traces.hold(e)
		t.traces.enqueue(at.slot)
		t.traces.setUser(e, c.Function)
	}
	return v
}

func (t *Table) account(c *Charge) *account {
	key := accountKey{c.Function, c.Counter.ForFunctions()}
	a := t.accounts[key]
	if a == nil {
		a = new(account)
		t.accounts[key] = a
	}
	return a
}

func (t *Table) readEnforced(c *Charge, l *ledger, now instant) {
	counter := c.Counter.Enforced()
	if a := t.accounts[accountKey{c.Function, counter.ForFunctions()}]; a != nil {
		l.enforced[Global], l.enforcedEnd[Global] = a.Global.spent(now)
		l.enforced[Total], l.enforcedEnd[Total] = a.Total.spent(now)
	}
	if s := t.traces.find(c.Trace, counter.ForTraces()); s != 0 {
		if e := t.traces.entries.at(s); e.expires > now {
			l.enforced[Local], l.enforcedEnd[Local] = e.local.spent(now)
			l.enforced[Lifetime] = int64(e.lifetime.Used)
		}
	}
}

// judge names in v the budget that refuses c, if one does.
func (l *ledger) judge(c *Charge, v *Verdict, now instant) {
	if l.windows[Local] != nil && c.Exceeds(Lifetime, int64(l.lifetime.Used)+l.enforced[Lifetime]) {
		v.Spent = Lifetime
		return
	}
	for b, w := range l.windows {
		if w == nil {
			continue
		}
		used, end := w.spent(now)
		if !c.Exceeds(Budget(b), used+l.enforced[b]) {
			continue
		}
		if l.enforced[b] > 0 {
			end = min(end, l.enforcedEnd[b])
		}
		// A budget of 0 has no window to wait for.
		if wait := min(end-now, c.Counter.TTL); wait > v.RetryAfter {
			v.Spent, v.RetryAfter = Budget(b), wait
		}
	}
}

// count adds c to each window of the ledger.
func (t *Table) count(c *Charge, s *Shared, l *ledger, v *Verdict, now instant) {
	for b, w := range l.windows {
		if w == nil {
			continue
		}
		if w.Count.Demand == 0 || v.Allowed && w.Count.Used == 0 {
			w.End = now + c.Counter.TTL
			w.Marks &^= refused
		}
		if !s.Ends[b].IsZero() {
			// Outlasting the store's window would refuse the start of its next.
			w.End = max(now, min(w.End, s.Ends[b].Sub(t.epoch)))
		}
		w.Count.add(v.Allowed, s.Used[b]-l.enforced[b])
		w.Limit = saturate(c.Limit(Budget(b)))
		v.Demand[b] = int64(w.Count.Demand) + l.enforced[b]
		if v.Spent == Budget(b) {
			v.First = w.Marks.set(refused)
		}
	}
}
