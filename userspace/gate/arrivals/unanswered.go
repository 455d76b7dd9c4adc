package arrivals

// Unanswered implements [decide.Served]. It counts HTTP/1 requests whose connection is
// still open, and leaves out those whose answer would not be seen.
func (o *Observer) Unanswered(function string) int {
	o.mu.Lock()
	defer o.mu.Unlock()
	f := o.functions[function]
	if f == nil {
		return 0
	}
	o.drain()
	return f.ledger.unanswered
}

// countUnanswered brings a connection's part of the ledger's count up to date. A server
// works on pipelined requests one at a time, so that part is 0 or 1.
func (l *ledger) countUnanswered(f *flow) {
	r := &f.responses
	l.setUnanswered(f, len(r.open) > 0 && !r.scanner.Started() && !f.closed && f.refusal == nil)
}

func (l *ledger) setUnanswered(f *flow, unanswered bool) {
	switch {
	case unanswered && !f.unanswered:
		l.unanswered++
	case f.unanswered && !unanswered:
		l.unanswered--
	}
	f.unanswered = unanswered
}
