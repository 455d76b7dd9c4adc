package direct

import (
	"strconv"
	"strings"

	"egress-guard/userspace/decide"
	"egress-guard/userspace/wire/packet"
)

// agent is a model of package gate, which is the machine's host.
type agent struct {
	conn       *Conn // nil unless it is busy
	released   [][]byte
	answers    []span
	answered   int // how many calls the machine has answered
	awaited    *decide.Decision
	takeover   *Takeover
	successors int
	kept       int
	caller     *decide.Caller
	parked     decide.Places // while conn is nil

	charged map[int]bool // by the number of the exchange
	counts  map[decide.Protocol]int
}

// readRing gives the oldest record to the machine.
func (w *world) readRing() {
	if len(w.ring) == 0 {
		return
	}
	r := w.ring[0]
	w.ring = w.ring[1:]
	s := parse(r.frame, r.missing)
	if w.mode != Following {
		if r.kind == heldRecord && w.mode != Doomed {
			w.letOut(w.spanOf(&w.function, &w.server, s))
		}
		return
	}

	switch {
	case w.conn != nil:
	case w.begin != nil:
		w.conn = new(w.begin(w.next, w.needs.Wanted))
	default:
		w.conn = new(Conn)
		w.conn.Load(w.next, w.notes, r.view)
		w.conn.Places = w.parked.Take()
	}
	events := [...]func(Host, packet.Segment, View){w.conn.Sent, w.conn.Acked, w.conn.Heard, w.conn.Withheld}
	events[r.kind](w, s, r.view)
	clear(r.frame) // the ring's memory is used again
	w.commit()
}

// commit tells the kernel what an event has changed, and then sends what it released.
func (w *world) commit() {
	c := w.conn
	w.noteGuess(c)
	w.checkPlaces(c)
	w.require(!w.standsIn || c.Phase != Following || w.kept == 0, "%d bytes are kept between two requests", w.kept)
	w.next, w.needs, w.notes, w.begin = c.Limit(), c.Needs(), c.Notes(), nil
	switch {
	case c.Phase > Frozen:
		w.checkLeaving(c)
		w.mode, w.conn = c.Phase, nil
	case c.Phase == Frozen && w.takeover == nil:
		w.takeover = new(c.Takeover())
	case !c.Busy():
		w.conn, w.parked, w.kept = nil, c.Places.Take(), 0
	}
	for _, frame := range w.released {
		w.letOut(w.spanOf(&w.function, &w.server, parse(frame, 0)))
	}
	w.toFunction.flying = append(w.toFunction.flying, w.answers...)
	w.released, w.answers = nil, nil
}

func (w *world) answer() {
	if decision := w.awaited; decision != nil && w.conn != nil {
		w.awaited = nil
		w.conn.Decided(w, *decision)
		w.commit()
	}
}

func (w *world) giveUp() {
	if w.conn != nil && w.conn.Phase == Gathering {
		w.conn.GiveUp(w)
		w.commit()
	}
}

// handOver leaves a busy connection to a successor, which has only the notes. One
// that is not busy is loaded from them at every event anyway. One that has had an
// answer goes to the proxy.
func (w *world) handOver() {
	if w.standsIn && w.conn != nil {
		w.conn.GiveUp(w)
		w.commit()
	} else if c := w.conn; c != nil && c.Phase != Frozen && c.Phase != Deciding && c.decided == nil && w.successors < 3 {
		w.successors++
		c.Places.ReturnAll()
		w.Thaw()
		w.deprived = w.deprived || c.responses.busy()
		w.conn = nil
	}
}

func (w *world) Decide(call Call) (decide.Decision, bool) {
	number, err := strconv.Atoi(strings.TrimPrefix(string(call.Target), "/"))
	host := "a.test"
	if call.TLS {
		number, err, host = 0, nil, "unread.test"
	}
	w.require(err == nil && string(call.Host) == host, "%q at %q is charged, and is no call", call.Target, call.Host)
	w.require(!w.charged[number], "call %d is charged twice", number)
	w.charged[number] = true

	decision := decide.Decision{Outcome: decide.Allowed, Limit: int64(number)}
	if w.exchanges[number].refused {
		decision.Outcome = decide.Refused
	} else if w.exchanges[number].placeless {
		w.deprived = true // with no place to return, the machine may do without the response
	} else if !call.TLS {
		decision.Place = w.takePlace()
	}
	if w.chance(w.slowStore) {
		w.awaited = &decision
		return decide.Decision{}, false
	}
	return decision, true
}

func (*world) OffersTLS(string, bool) {}

func (*world) Blocked() bool { return false }

func (w *world) Inspects(name string) bool { return name == "inspected.test" }

func (w *world) Count(p decide.Protocol) {
	w.counts[p]++
	w.require(w.counts[p] <= 1+w.adoptions, "the connection is counted again as %v", p)
}

func (w *world) Release(s packet.Segment) { w.released = append(w.released, s.AppendPacket(nil)) }

func (w *world) Answer(a Answer) bool {
	if w.chance(w.noAnswer) {
		return false
	}
	w.checkAnswer(a)
	from := w.server.offset(a.Seq)
	w.answers = append(w.answers, span{from, from + len(a.Text), w.function.offset(a.Ack)})
	w.standsIn, w.answered = true, w.answered+1
	return true
}

func (w *world) Keep(bytes int) bool {
	refused := bytes > w.kept && w.chance(w.noRoom)
	if !refused {
		w.kept = bytes
	}
	w.deprived = w.deprived || refused && w.conn.responses.size() > 0
	return !refused
}
