package direct

import (
	"bytes"
	"slices"

	"egress-guard/userspace/wire/packet"
)

// kernel is a model of a slot, and of the programs in bpf/ that act on it.
type kernel struct {
	mode     Phase // Following stands for holding
	next     uint32
	needs    Needs
	passed   uint32
	frozen   bool
	standsIn bool // the mode is Answered

	begin func(function, server uint32) Conn // nil once there are notes
	notes Notes
	ring  []record
}

type recordKind int

const (
	heldRecord recordKind = iota
	ackRecord
	copyRecord
	withheldRecord
)

type record struct {
	kind    recordKind
	frame   []byte
	missing int
	view    View
}

func (w *world) view() View {
	return View{
		Acked:      w.function.seq(w.function.acked),
		Received:   w.server.seq(w.function.received),
		ServerDone: w.function.received > len(w.server.bytes),
	}
}

func (w *world) beginHolding(begin func(function, server uint32) Conn, greeting bool) {
	view := w.view()
	w.kernel = kernel{
		next: view.Acked, passed: view.Received, begin: begin, ring: w.ring,
		needs: Needs{Copies: true, Wanted: view.Received, Greeting: greeting},
	}
}

// report puts a segment in the ring, with so many bytes of its payload. At times
// it loses the record, as a full ring or an absent agent does.
func (w *world) report(kind recordKind, from, to *peer, s span, copied int) {
	if w.chance(w.ringFull) {
		w.deprived = w.deprived || kind == copyRecord
		return
	}
	data, fin := from.payload(s)
	whole := frame(from.seq(s.from), to.seq(s.ack), w.now, data, fin)
	w.ring = append(w.ring, record{kind, whole[:headersSize+copied], len(data) - copied, w.view()})
}

// adopt takes up a connection at the start of a request, if nothing is in flight.
func (w *world) adopt(s span) {
	starts := func(e exchange) bool { return e.start == s.from && !e.tls }
	if w.mode == Lost && s.from == w.function.acked && s.from >= w.adoptFrom && s.to-s.from >= len("GET ") &&
		slices.ContainsFunc(w.exchanges, starts) {
		w.beginHolding(Adopt, false)
		w.conn, w.adoptions, w.adoptedAt, w.deprived = nil, w.adoptions+1, s.from, true
	}
}

// transmit takes a segment of the function's.
func (w *world) transmit(s span) {
	data, _ := w.function.payload(s)
	end := w.function.seq(s.from + len(data))
	switch {
	case w.standsIn, w.mode == Following && s.from < s.to && packet.After(end, w.next):
		w.report(heldRecord, &w.function, &w.server, s, len(data))
		return
	case w.mode == Following && w.needs.Acks:
		w.report(ackRecord, &w.function, &w.server, s, 0)
	}
	w.letOut(s)
}

// ingress takes a segment of the server's, and reports whether the function gets it.
func (w *world) ingress(s span) bool {
	if w.mode != Following {
		return true
	}
	data, _ := w.server.payload(s)
	if w.standsIn && s.to > w.server.sent { // it is an answer
		return true
	} else if w.standsIn {
		w.report(withheldRecord, &w.server, &w.function, s, len(data))
		return false
	}
	seq := w.server.seq(s.from)
	if w.needs.Greeting && seq == w.needs.Wanted && seq == w.passed && bytes.HasPrefix(data, []byte(settings)) {
		w.frozen = true
	}
	if end := w.server.seq(s.to); s.from < s.to && packet.After(end, w.passed) {
		if w.frozen {
			w.report(withheldRecord, &w.server, &w.function, s, len(data))
			return false
		}
		w.passed = end
	}

	head, _, whole := bytes.Cut(data, []byte("\r\n\r\n"))
	switch {
	case len(data) == 0 || !w.needs.Copies || !packet.After(seq+uint32(len(data)), w.needs.Wanted):
		if w.needs.Acks {
			w.report(copyRecord, &w.server, &w.function, s, 0)
		}
	case w.chance(w.ringFull):
		return false // there is no room for the copy, so the server has to repeat the segment
	case w.needs.Brief && seq == w.needs.Wanted && whole && bytes.Contains(head, []byte("\nContent-Length:")) && w.chance(70):
		w.report(copyRecord, &w.server, &w.function, s, len(head)+len("\r\n\r\n"))
	default:
		w.report(copyRecord, &w.server, &w.function, s, len(data))
	}
	return true
}

func (k *kernel) Freeze(seq uint32) bool {
	if packet.After(k.passed, seq) {
		return false
	}
	k.passed, k.frozen = seq, true
	return true
}

func (k *kernel) Thaw() { k.frozen = false }
