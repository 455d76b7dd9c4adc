package limiter

import "time"

// windowed lists the budgets that are counted in windows.
var windowed = [...]Budget{Local, Global, Total}

// A ledger is one charge, and the counts that it meets.
type ledger struct {
	charge *Charge
	shared *Shared
	now    instant

	account *account
	trace   *entry // nil if the charge counts as untraced
	// enforced is what enforced charges have spent, if this one is observed.
	enforced  [Budgets]spending
	storeEnds [Budgets]storeEnd

	// A budget that is late is counted in its spare window: see setAside.
	late  [Budgets]bool
	spare [Budgets]window
}

// A storeEnd is the earliest that the shared store's window may end.
type storeEnd struct {
	known bool
	at    instant
}

// window returns where the charge is counted for a budget, or nil if that
// budget does not apply to it.
func (l *ledger) window(budget Budget) *window {
	switch {
	case l.late[budget]:
		return &l.spare[budget]
	case budget == l.charge.Except:
		return nil
	case budget == Total:
		return &l.account.Total
	case budget == Local && l.trace != nil:
		return &l.trace.local
	case budget == Global && l.trace == nil:
		return &l.account.Global
	}
	return nil
}

// setAside keeps the charge out of a budget's current window, because the store
// counted it in one that has ended since. The spare window admits it, and is
// marked so that a refusal is not logged as the first.
func (l *ledger) setAside(budget Budget) {
	l.late[budget] = true
	l.spare[budget] = window{End: l.now, Count: tally{Demand: 1}, Marks: refused}
}

// judge returns the budget that refuses the charge, or 0 if none does. Of
// several windows it names the one that ends last.
func (l *ledger) judge() (spent Budget, retryAfter time.Duration) {
	spent, retryAfter = l.shared.Spent, l.shared.RetryAfter
	if spent != 0 {
		return spent, retryAfter
	}
	if l.trace != nil && l.charge.Exceeds(Lifetime, int64(l.trace.lifetime.Used)+l.enforced[Lifetime].used) {
		return Lifetime, retryAfter
	}
	for _, budget := range windowed {
		if wait := l.waitFor(budget); wait > retryAfter {
			spent, retryAfter = budget, wait
		}
	}
	return spent, retryAfter
}

// waitFor returns how long it is until a budget has room for the charge.
func (l *ledger) waitFor(budget Budget) time.Duration {
	current := l.window(budget)
	if current == nil {
		return 0
	}
	own, enforced := current.spent(l.now), l.enforced[budget]
	if !l.charge.Exceeds(budget, own.used+enforced.used) {
		return 0
	}
	end := own.until
	if enforced.used > 0 {
		end = min(end, enforced.until)
	}
	// A budget of 0 has no window to wait for, so its wait is one TTL.
	return min(end-l.now, l.charge.Counter.TTL)
}

// count adds the charge to every budget that applies, admitted or not, and
// completes the verdict with what it finds there.
func (l *ledger) count(verdict *Verdict) {
	for _, budget := range windowed {
		if current := l.window(budget); current != nil {
			l.countInWindow(budget, current, verdict)
		}
	}
	if l.trace == nil {
		return
	}
	verdict.Demand[Lifetime] = l.add(Lifetime, &l.trace.lifetime, verdict.Allowed)
	verdict.Reset = l.window(Local).End - l.now
	if verdict.Spent == Lifetime {
		verdict.First = l.trace.local.Marks.set(lifetimeRefused)
	}
}

func (l *ledger) countInWindow(budget Budget, current *window, verdict *Verdict) {
	firstRequest := current.Count.Demand == 0
	firstAdmitted := verdict.Allowed && current.Count.Used == 0
	if firstRequest || firstAdmitted {
		current.End = l.now + l.charge.Counter.TTL
		current.Marks &^= refused
	}
	if end := l.storeEnds[budget]; end.known {
		// Outlasting the store's window would refuse the start of its next.
		current.End = max(l.now, min(current.End, end.at))
	}
	current.Limit = saturate(l.charge.Limit(budget))
	verdict.Demand[budget] = l.add(budget, &current.Count, verdict.Allowed)
	if verdict.Spent == budget {
		verdict.First = current.Marks.set(refused)
	}
}

// add counts the charge in a budget's tally, and returns the demand that it
// sees there. The store's count includes enforced charges, and the tally does not.
func (l *ledger) add(budget Budget, count *tally, admitted bool) (demand int64) {
	enforced := l.enforced[budget].used
	count.add(admitted, l.shared.Used[budget]-enforced)
	return int64(count.Demand) + enforced
}
