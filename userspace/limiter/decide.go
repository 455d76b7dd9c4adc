package limiter

import "egress-guard/policy"

// decide judges a charge whose trace is at the given location, and counts it. The
// caller holds the lock.
func (t *Table) decide(charge *Charge, shared *Shared, at location, now instant) Verdict {
	books := ledger{charge: charge, shared: shared, now: now, account: t.account(charge)}
	overflow := at.overflows(charge)
	var unlisted entry // stands for a trace that is not in the table
	switch {
	case at.slot != 0:
		books.trace = t.traces.entries.at(at.slot)
	case !charge.Trace.IsZero() && !overflow:
		books.trace = &unlisted
	}
	t.closeEndedWindows(&books, at)
	if charge.Counter.Observe {
		books.enforced = t.spentByEnforced(charge, now)
	}

	verdict := Verdict{Overflow: overflow}
	verdict.Spent, verdict.RetryAfter = books.judge()
	verdict.Allowed = verdict.Spent == 0

	// A flood of new traces that the function's total refuses takes no room.
	stoppedByTotal := verdict.Spent == Total && !charge.Counter.Observe
	switch {
	case at.slot != 0:
		t.traces.dequeue(at.slot) // it expires later now
	case books.trace != nil && !at.full && !stoppedByTotal:
		at.slot = t.traces.insert(charge.Trace, charge.Counter.ForTraces(), charge.Function)
		if at.slot == 0 { // there is no memory for it
			return t.decide(charge, shared, location{full: true}, now)
		}
		books.trace = t.traces.entries.at(at.slot)
	}

	books.count(&verdict)
	if at.slot != 0 {
		t.remember(at.slot, charge, &verdict, now)
	}
	return verdict
}

// account returns the counts of the charge's function, and makes them if need be.
func (t *Table) account(charge *Charge) *account {
	key := accountKey{charge.Function, charge.Counter.ForFunctions()}
	counts := t.accounts[key]
	if counts == nil {
		counts = new(account)
		t.accounts[key] = counts
	}
	return counts
}

// closeEndedWindows reports and resets those of the ledger's windows that have
// ended, so that the charge opens new ones.
func (t *Table) closeEndedWindows(books *ledger, at location) {
	for _, budget := range windowed {
		current := books.window(budget)
		if current == nil {
			continue
		}
		if end := books.shared.Ends[budget]; !end.IsZero() {
			books.storeEnds[budget] = storeEnd{known: true, at: end.Sub(t.epoch)}
		}
		if end := books.storeEnds[budget]; end.known && end.at <= books.now {
			books.setAside(budget)
			continue
		}
		if current.End > books.now {
			continue
		}
		function := books.charge.Function
		if budget == Local && at.slot != 0 {
			function = t.traces.users.keys[books.trace.user] // the last to use the trace
		}
		t.closeWindow(current, budget, function)
	}
}

// spentByEnforced returns what enforced charges have spent of the budgets that
// an observed charge meets.
func (t *Table) spentByEnforced(charge *Charge, now instant) (spent [Budgets]spending) {
	counter := charge.Counter.Enforced()
	if counts := t.accounts[accountKey{charge.Function, counter.ForFunctions()}]; counts != nil {
		spent[Global] = counts.Global.spent(now)
		spent[Total] = counts.Total.spent(now)
	}
	found := t.traces.find(charge.Trace, counter.ForTraces())
	if found == 0 {
		return spent
	}
	if trace := t.traces.entries.at(found); trace.expires > now {
		spent[Local] = trace.local.spent(now)
		spent[Lifetime] = spending{used: int64(trace.lifetime.Used), until: never}
	}
	return spent
}

// remember keeps a trace that has just been charged, and queues it to expire.
func (t *Table) remember(at slot, charge *Charge, verdict *Verdict, now instant) {
	trace := t.traces.entries.at(at)
	trace.local.Marks &^= waiting
	if verdict.RetryAfter > 0 && charge.Limits.Lifetime != policy.Unlimited {
		trace.local.Marks |= waiting
	}
	trace.expires = now + t.traces.hold(trace)
	t.traces.enqueue(at)
	t.traces.setUser(trace, charge.Function)
}
