package direct

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"egress-guard/userspace/decide"
	"egress-guard/userspace/wire/http1"
)

// maxSteps is many times what the longest conversation takes.
const maxSteps = 200_000

// weather is what goes wrong in a run. All but mss are chances in 100.
type weather struct {
	mss                         int
	trouble                     int // loss, duplication and reordering
	ringFull, noRoom, slowStore int
	impatience, handOvers       int
	noAnswer                    int
	agentSpeed                  int
}

func randomWeather(r *rand.Rand) weather {
	return weather{
		mss:        pick(r, 3, 20, 100, 100, 1460, 1460),
		trouble:    pick(r, 0, 5, 25),
		ringFull:   pick(r, 0, 0, 0, 10),
		noRoom:     pick(r, 0, 0, 0, 30),
		slowStore:  pick(r, 0, 50),
		impatience: pick(r, 0, 0, 10),
		handOvers:  pick(r, 0, 0, 10),
		noAnswer:   pick(r, 0, 0, 20, 100),
		agentSpeed: pick(r, 40, 100),
	}
}

// world is a function and a server that play a script, with the kernel, the agent
// and a network between them. Its parts take turns at random.
type world struct {
	t      *testing.T
	name   string
	random *rand.Rand
	now    uint32
	*script
	weather
	kernel
	agent
	function, server     peer
	toServer, toFunction path

	adoptFrom, adoptedAt int // the first offset that may be adopted, and the last that was
	adoptions            int
	furthest             int  // the end of the function's bytes that have left
	deprived             bool // the machine has lacked a copy, through no fault of its own
	misled               bool // see noteGuess
}

func newWorld(t *testing.T, name string, r *rand.Rand, s *script, conditions weather) *world {
	// Most streams cross the point where sequence numbers wrap, or change their sign.
	first := func(s speech) uint32 {
		return pick[uint32](r, 0, 0, 1<<31, r.Uint32()) - r.Uint32N(uint32(len(s.bytes)+1))
	}
	w := &world{
		t: t, name: name, random: r, script: s, weather: conditions,
		function: peer{speech: s.function, first: first(s.function)},
		server:   peer{speech: s.server, first: first(s.server)},
		agent:    agent{charged: map[int]bool{}, counts: map[decide.Protocol]int{}},
	}
	w.beginHolding(Start, true)
	return w
}

func (w *world) chance(percent int) bool { return w.random.IntN(100) < percent }

func (w *world) step() {
	w.now++
	switch w.random.IntN(9) {
	case 0:
		quiet := w.function.acked == w.function.sent
		if s, ok := w.function.send(w.random, w.mss); ok {
			if quiet {
				w.adopt(s)
			}
			w.transmit(s)
		}
	case 1:
		if s, ok := w.server.send(w.random, w.mss); ok {
			w.toFunction.flying = append(w.toFunction.flying, s)
		}
	case 2, 3:
		if s, ok := w.toServer.deliver(w.random, w.trouble); ok {
			w.server.receive(s)
		}
	case 4:
		if s, ok := w.toFunction.deliver(w.random, w.trouble/2); ok && w.ingress(s) {
			w.function.receive(s)
		}
	case 5, 6, 7:
		if w.chance(w.agentSpeed) {
			w.readRing()
		}
	default:
		w.runTimers()
	}
}

func (w *world) runTimers() {
	// A patient agent gives up only if the machine has all that it can get.
	sendable := min(w.function.written(), len(w.function.bytes), w.function.acked+10*w.mss)
	if w.chance(w.impatience) || w.conn != nil && w.function.offset(w.conn.held.end()) >= sendable {
		w.giveUp()
	}
	if w.chance(20) {
		w.answer()
	}
	if w.chance(w.handOvers) {
		w.handOver()
	}
}

// run plays the script to its end, and says how it ended.
func (w *world) run() string {
	for w.takeover == nil && w.mode != Doomed && (!w.function.idle() || !w.server.idle()) {
		if w.step(); w.now == maxSteps {
			w.require(false, "the connection stalls at %d and %d, with Next at %d and %d records in the ring",
				w.server.received, w.function.received, w.function.offset(w.next), len(w.ring))
		}
	}
	switch {
	case w.mode == Doomed:
		return "reset"
	case w.takeover == nil:
		if w.standsIn {
			w.require(w.function.received >= len(w.server.bytes), "the function waits for an answer")
			return "answered to the end"
		}
		w.checkDelivery()
		return map[Phase]string{Following: "followed", Free: "set free", Lost: "lost"}[w.mode]
	}

	for range 300 { // the agent takes a while to make its sockets
		w.step()
	}
	w.checkTakeover()
	switch resume := w.takeover.Resume; {
	case len(w.takeover.Unreceived) > 0:
		return "taken over before an answer was received"
	case w.standsIn && resume.Decided != nil && resume.Decided.Forward():
		return "taken over after answers, for an allowed call"
	case w.standsIn:
		return "taken over after answers"
	case resume.Unsure:
		return "taken over unsure"
	case !resume.Body.Done():
		return "taken over in a request's body"
	case resume.Response.InHead():
		return "taken over in a response's head"
	case resume.Response.Started():
		return "taken over in a response's body"
	case w.adoptions > 0:
		return "taken over sure after adoption"
	case resume.Decided != nil:
		return "taken over for a refusal"
	}
	return "taken over"
}

func simulate(t *testing.T, seed uint64) string {
	r := rand.New(rand.NewPCG(seed, 0))
	w := newWorld(t, fmt.Sprint("seed ", seed), r, randomScript(r), randomWeather(r))
	if len(w.exchanges) > 1 && w.chance(20) {
		w.mode, w.adoptFrom = Lost, pick(r, w.exchanges...).start
	}
	return w.run()
}

func TestRandomConversations(t *testing.T) {
	endings := map[string]int{}
	for seed := range uint64(10_000) {
		endings[simulate(t, seed)]++
	}
	t.Log(endings)
	const kinds = 15
	if len(endings) != kinds {
		t.Errorf("the runs have ended in %d ways, not %d", len(endings), kinds)
	}
}

// FuzzConversations runs the simulation from other seeds.
func FuzzConversations(f *testing.F) {
	f.Add(uint64(1) << 32)
	f.Fuzz(func(t *testing.T, seed uint64) { simulate(t, seed) })
}

// pipeline returns requests that are all sent at once, and answered in each way.
func pipeline() *script {
	s, r := newScript(), rand.New(rand.NewPCG(1, 0))
	for _, framing := range []string{"sized", "chunked", "empty", "chunked", "sized"} {
		s.addHead("GET", "", http1.AskedPlain, 0)
		s.addAnswer(r, framing)
		s.addHead("HEAD", "", http1.AskedHead, 0)
		s.addAnswer(r, framing)
	}
	return s
}

// stopAt makes an end fall silent at an offset.
func (s *speech) stopAt(offset int) {
	for i := range s.writes {
		s.writes[i].end = min(s.writes[i].end, offset)
	}
}

func requireSureTakeover(t *testing.T, s *script, at int) *world {
	r := rand.New(rand.NewPCG(uint64(at), 0))
	w := newWorld(t, fmt.Sprint("offset ", at), r, s, weather{mss: 1460, trouble: 10, agentSpeed: 100, noAnswer: 100})
	ending := w.run()
	w.require(w.takeover != nil && !w.takeover.Resume.Unsure, "the connection is %s", ending)
	return w
}

func TestRefusalAtEveryByteOfTheResponses(t *testing.T) {
	for at := range len(pipeline().server.bytes) + 1 {
		s := pipeline()
		s.server.stopAt(at)
		s.addHead("GET", "", http1.AskedPlain, at)
		s.last().refused = true
		w := requireSureTakeover(t, s, at)
		w.require(w.takeover.Resume.Decided != nil, "the refusal is not handed on")
		w.require(w.takeover.Server == w.server.seq(at), "the takeover is elsewhere")
	}
}

func TestHeadThatStopsAtEveryByte(t *testing.T) {
	for _, e := range pipeline().exchanges {
		for at := e.start + 1; at < e.headEnd; at++ {
			s := pipeline()
			s.function.stopAt(at)
			w := requireSureTakeover(t, s, at)
			w.require(w.takeover.Function == w.function.seq(e.start), "the takeover is not at the head's start")
		}
	}
}
