package direct

import (
	"bytes"
	"slices"

	"egress-guard/userspace/decide"
	"egress-guard/userspace/wire/http1"
	"egress-guard/userspace/wire/packet"
)

func (w *world) require(holds bool, format string, args ...any) {
	if !holds {
		w.t.Helper()
		w.t.Logf("%s, at step %d, with %+v\nfunction: %q\nserver: %q", w.name, w.now, w.weather, w.function.bytes, w.server.bytes)
		w.t.Fatalf(format, args...)
	}
}

// spanOf checks that a segment from the machine is a true part of its stream.
func (w *world) spanOf(from, to *peer, s packet.Segment) span {
	part := span{from.offset(s.Seq), from.offset(s.End()), to.offset(s.Ack())}
	if s.FIN {
		part.to++
	}
	data, fin := from.payload(part)
	w.require(bytes.Equal(data, s.Payload()) && fin == s.FIN && part.to <= from.sent, "%+v has become %q, FIN %t", part, s.Payload(), s.FIN)
	return part
}

// letOut puts a segment on its way to the server, and checks that it may go.
func (w *world) letOut(s span) {
	w.toServer.flying = append(w.toServer.flying, s)
	w.require(s.ack <= w.server.sent, "%+v acknowledges what the server has not sent", s)
	if s.from == s.to || s.from >= len(w.function.bytes) {
		return
	}
	end := min(s.to, len(w.function.bytes))
	w.furthest = max(w.furthest, end)
	if w.mode == Following {
		w.require(end <= w.function.offset(w.next), "%+v is released, past Next", s)
		w.require(end <= w.proxyFrom || w.adoptions > 0, "%+v is released, and is for the proxy", s)
	}
	for number, e := range w.exchanges {
		if end <= e.start || s.from >= e.headEnd {
			continue
		}
		unguarded := w.mode == Lost || w.mode == Free && w.misled
		w.require(w.charged[number] || unguarded || e.start < w.adoptedAt, "call %d passes uncharged", number)
		w.require(!w.charged[number] || !e.refused, "call %d passes, and was refused", number)
	}
}

// checkAnswer checks that an answer is the whole and true one to a refused call, that
// the function has had all before it, and that the server can add nothing to that.
func (w *world) checkAnswer(a Answer) {
	number := w.passedCalls(w.function.offset(a.Ack)) - 1
	e := w.exchanges[number]
	w.require(e.refused && w.charged[number] && e.end == w.function.offset(a.Ack), "call %d is answered, up to %d", number, w.function.offset(a.Ack))
	w.require(w.frozen && len(w.function.beyond) == 0 && w.function.received == w.server.offset(a.Seq), "the answer to call %d is out of place", number)
	w.require(w.function.received == e.answerStart || w.misled, "call %d is answered out of turn", number)
	w.require(bytes.Equal(a.Text, w.server.bytes[e.answerStart:e.answerEnd]), "the answer to call %d is %q", number, a.Text)
	w.require(a.Clock <= w.now && len(a.To.Payload()) == 0, "the header or the clock is wrong: %+v", a)
}

// checkLeaving checks that the machine has a reason to stop following.
func (w *world) checkLeaving(c *Conn) {
	next := w.function.offset(c.Next)
	switch {
	case c.Phase == Doomed:
		w.require(w.view().ServerDone, "the connection is reset, and the server has not closed it")
	case c.Phase == Lost && w.adoptions > 0, w.misled:
	case len(w.exchanges) > 0 && w.exchanges[0].tls:
		w.require(c.Phase == Free && w.counts[decide.TLS] == 1, "TLS ends in phase %d, counted as %v", c.Phase, w.counts)
	default:
		w.require(next == w.opaqueFrom, "the following ends at %d, in phase %d", next, c.Phase)
		w.require(w.counts[decide.Opaque] > 0 || w.adoptions > 0, "the connection is not counted as opaque")
	}
}

// noteGuess notes the one mistake that the machine cannot avoid. When it does not
// know where the responses end, it takes a request to mean that none is due. That
// is wrong if the function chooses just then to pipeline for the first time.
func (w *world) noteGuess(c *Conn) {
	before, after := w.passedCalls(w.function.offset(w.next)), w.passedCalls(w.function.offset(c.Next))
	if after > before && c.responses.trust == doubtful && int(c.responses.open) == after-before {
		w.misled = w.misled || w.server.offset(c.responses.heard) != w.exchanges[before].answerStart
		w.require(!w.misled || w.pipelines, "the machine guesses wrong, and the function waits for each answer")
	}
}

// passedCalls returns how many heads end at or before an offset.
func (w *world) passedCalls(offset int) (n int) {
	for n < len(w.exchanges) && w.exchanges[n].headEnd <= offset {
		n++
	}
	return n
}

// checkTakeover compares a takeover with the streams, once all that was in flight
// has arrived.
func (w *world) checkTakeover() {
	t, resume := w.takeover, &w.takeover.Resume
	function, server := w.function.offset(t.Function), w.server.offset(t.Server)
	delivered := w.function.offset(t.AtServer.Function)
	w.require(delivered == w.server.received && delivered == w.furthest,
		"the takeover is at %d, the server has %d bytes, and %d have left", delivered, w.server.received, w.furthest)
	if w.standsIn {
		server = w.checkAnswered(server)
	} else {
		w.require(t.Position == t.AtServer && t.Unreceived == nil, "the ends differ with no answer: %+v", t)
	}
	// Segments may have come out of order before an adoption. An unsure proxy only repeats those.
	noGap := len(w.function.beyond) == 0 || w.adoptions > 0 && resume.Unsure
	w.require((server == w.function.received || w.standsIn) && noGap,
		"the takeover is at %d, and the function has %d bytes and %v", server, w.function.received, w.function.beyond)
	clock, ok := t.Header.Timestamp()
	w.require(ok && clock <= t.Clock && t.Clock <= w.now && len(t.Header.Payload()) == 0, "the header or the clock is wrong: %+v", t)

	held, withheld := w.conn.Backlog()
	for _, s := range held {
		w.spanOf(&w.function, &w.server, s)
	}
	for _, s := range withheld {
		w.spanOf(&w.server, &w.function, s)
	}

	passed := w.passedCalls(function)
	w.require(resume.Established == (w.counts[decide.HTTP1] > 0), "Established is %t, with the counts %v", resume.Established, w.counts)
	w.require(resume.Established || passed == 0, "a request has passed, and the connection is not established")
	if w.adoptions == 0 {
		w.require(resume.Opaque == (w.counts[decide.Opaque] > 0), "Opaque is %t, with the counts %v", resume.Opaque, w.counts)
	}
	w.require(resume.Established || resume.Greeted == (server > 0), "Greeted is %t after %d bytes", resume.Greeted, server)

	w.require((resume.Decided != nil) == w.charged[passed], "the decision is %+v, and call %d is charged: %t", resume.Decided, passed, w.charged[passed])
	if d := resume.Decided; d != nil {
		w.require(d.Limit == int64(passed) && d.Forward() != w.exchanges[passed].refused, "%+v is not the decision on call %d", d, passed)
	}

	w.checkBody(resume.Body, function, passed)
	switch {
	case resume.Unsure:
		w.require(w.deprived || w.greeting > 0, "the machine is unsure, and has had every copy")
	case !w.misled && w.greeting == 0:
		w.checkResponses(w.exchanges[:passed], server)
	}
}

// checkAnswered checks a takeover that follows answers, and returns the end of the last.
func (w *world) checkAnswered(from int) (end int) {
	t := w.takeover
	passed := w.passedCalls(w.function.offset(t.Function))
	first, last := w.exchanges[passed-w.answered], w.exchanges[passed-1]
	w.require(w.server.offset(t.AtServer.Server) == first.answerStart, "the server is taken to be at %d", w.server.offset(t.AtServer.Server))
	w.require(w.function.offset(t.Function) == last.end, "the function is taken to be at %d", w.function.offset(t.Function))
	w.require(from <= w.function.received && bytes.Equal(t.Unreceived, w.server.bytes[from:last.answerEnd]),
		"the function has %d bytes, and is to get %q at %d", w.function.received, t.Unreceived, from)
	return last.answerEnd
}

func (w *world) checkBody(body http1.Body, function, passed int) {
	if passed == 0 || w.exchanges[passed-1].end <= function {
		w.require(body.Done(), "a body is under way between two requests")
		return
	}
	n, err := body.Scan(w.function.bytes[function:])
	w.require(w.exchanges[passed-1].faultyBody && err != nil && function+n == w.proxyFrom, "the body stops at %d: %v", function+n, err)
}

// checkResponses has the scanner read on, and checks that it finds each true end.
func (w *world) checkResponses(passed []exchange, at int) {
	resume := w.takeover.Resume
	open := slices.DeleteFunc(slices.Clone(passed), func(e exchange) bool { return e.answerEnd <= at && !e.endless })
	w.require(slices.EqualFunc(open, resume.Open, func(e exchange, asked http1.Asked) bool { return e.asked == asked }),
		"at %d the open requests are %v, not %+v", at, resume.Open, open)
	started := len(open) > 0 && at != open[0].answerStart && at != open[0].interimEnd
	w.require(resume.Response.Started() == started, "at %d a response is under way: %t, but the scanner differs", at, started)

	for _, e := range open {
		want, end := http1.Ended, e.answerEnd
		if e.switches {
			want = http1.Switched
		} else if e.endless {
			want, end = http1.More, len(w.server.bytes)
		}
		n, progress, err := resume.Response.Scan(w.server.bytes[at:], e.asked)
		at += n
		w.require(err == nil && progress == want && at == end, "a response ends at %d, not %d: %v, %v", at, end, progress, err)
	}
}

// checkDelivery checks a connection that has stayed direct.
func (w *world) checkDelivery() {
	w.require(w.server.received >= len(w.function.bytes) && w.function.received >= len(w.server.bytes), "the two ends wait for each other")
	if len(w.charged) > 0 && !w.exchanges[0].tls {
		w.require(w.counts[decide.HTTP1] > 0, "the connection is not counted")
	}
}
