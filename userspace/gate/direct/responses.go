package direct

import (
	"bytes"
	"slices"

	"egress-guard/userspace/wire/http1"
	"egress-guard/userspace/wire/packet"
)

const (
	// maxOpen is how many unanswered requests fit in responses.heads.
	maxOpen = 32
	// maxEarly bounds the runs of copies that wait for one that was lost on its way.
	maxEarly = 256
)

// trust is how well the position in the server's stream is known: it is sure, doubtful, or
// not known at all (blind).
type trust uint8

// These numbers are kept in the notes.
const (
	sure trust = iota
	// doubtful means that the position is a guess: a request was taken as a sign that no
	// response was under way. The guess is proved if a whole response begins right there,
	// unless the function pipelines.
	doubtful
	blind
)

// responses follows the server's stream through the copies of its segments.
type responses struct {
	heard     uint32 // the first byte that the scanner has not had
	scanner   http1.Response
	trust     trust
	open      uint8  // requests that are not answered yet
	heads     uint32 // a bit for each of those that is a HEAD, oldest first
	upgrading bool   // the newest of them may switch protocols
	pipelines bool   // the function has been seen to ask before it was answered

	latest  piece   // the copy that has just come, in the caller's memory
	early   []piece // copies from beyond heard, by sequence number
	reached uint32  // the server has sent the bytes before this; valid with latest or early
}

type piece struct {
	seq  uint32
	data []byte
}

func (p piece) end() uint32 { return p.seq + uint32(len(p.data)) }

// news is what following the stream has brought to light.
type news uint8

const (
	nothing  news = iota
	answered      // a response has ended
	greeting      // the server has said something unasked that is not HTTP
	switched      // the server has accepted an upgrade
)

func (r *responses) busy() bool { return len(r.early) > 0 || r.scanner.InHead() }

// endless reports whether a response is under way that only a close will end.
func (r *responses) endless() bool { return r.scanner.Body.Endless() }

// mustWait reports whether a further request cannot be followed before an answer.
func (r *responses) mustWait() bool { return r.open == maxOpen || r.upgrading }

// awaited returns how many requests are known to wait for their response's head.
func (r *responses) awaited() uint64 {
	if r.open > 0 && !r.scanner.Body.Done() {
		return uint64(r.open) - 1
	}
	return uint64(r.open)
}

// wanted returns the first byte of which a copy is needed.
func (r *responses) wanted() uint32 { return r.heard + uint32(min(r.scanner.Body.Opaque(), maxRun)) }

// expect notes a request that is about to be released.
func (r *responses) expect(asked http1.Asked, received uint32) {
	if r.trust == blind {
		if r.pipelines {
			return // so its requests say nothing of where the responses end
		}
		*r = responses{heard: received, trust: doubtful}
	}
	r.pipelines = r.pipelines || r.open > 0
	if asked.Head() {
		r.heads |= 1 << r.open
	}
	r.open++
	r.upgrading = asked.MaySwitch()
}

// asked returns the kind of the nth open request.
func (r *responses) asked(n uint8) http1.Asked {
	head, upgrade := r.heads>>n&1 != 0, r.upgrading && n == r.open-1
	switch {
	case head && upgrade:
		return http1.AskedHeadUpgrade
	case head:
		return http1.AskedHead
	case upgrade:
		return http1.AskedUpgrade
	}
	return http1.AskedPlain
}

// add takes a copy, for follow to read.
func (r *responses) add(s packet.Segment) {
	if r.trust == blind || len(s.Payload()) == 0 {
		return
	}
	if len(r.early) == 0 || packet.After(s.End(), r.reached) {
		r.reached = s.End()
	}
	r.latest = piece{s.Seq, s.Payload()}
}

// follow reads all copies that it can, and skips what it need not see. If the
// function has received a byte that is needed and was never copied, it goes blind.
func (r *responses) follow(received uint32) (found news) {
	reached := received
	if (r.latest.data != nil || len(r.early) > 0) && packet.After(r.reached, reached) {
		reached = r.reached
	}
	for r.trust != blind && found != switched {
		skip := min(r.scanner.Body.Opaque(), int64(int32(reached-r.heard)))
		switch {
		case skip > 0:
			r.heard += uint32(skip)
			found = max(found, r.progressed(r.scanner.Skip(skip)))
		case r.latest.data != nil && !packet.After(r.latest.seq, r.heard):
			found = max(found, r.scan(r.latest))
			r.latest = piece{}
		case len(r.early) > 0 && !packet.After(r.early[0].seq, r.heard):
			first := r.early[0]
			r.early = r.early[1:]
			found = max(found, r.scan(first))
		case packet.After(received, r.heard):
			r.lose()
		default:
			return found
		}
	}
	return found
}

// scan reads the part of a piece that comes after heard.
func (r *responses) scan(p piece) (found news) {
	data := p.data[min(int(r.heard-p.seq), len(p.data)):]
	for len(data) > 0 && found != switched {
		if r.open == 0 {
			return max(found, r.unasked(data))
		}
		asked := r.asked(0)
		n, progress, err := r.scanner.Scan(data, asked)
		if err != nil || progress == http1.Switched && !asked.MaySwitch() {
			r.lose()
			break
		}
		r.heard, data = r.heard+uint32(n), data[n:]
		found = max(found, r.progressed(progress))
	}
	return found
}

// unasked takes bytes that answer no request: a stray line end, a greeting, or a 408.
func (r *responses) unasked(data []byte) news {
	if len(bytes.Trim(data, "\r\n")) == 0 {
		r.heard += uint32(len(data))
		return nothing
	}
	r.lose()
	if bytes.HasPrefix(data, []byte("HTTP/")) {
		return nothing
	}
	return greeting
}

func (r *responses) progressed(progress http1.Progress) news {
	switch progress {
	case http1.Switched:
		return switched
	case http1.Ended:
		r.open, r.heads = r.open-1, r.heads>>1
		if !r.pipelines { // otherwise it may have answered a request from before the guess
			r.trust = sure
		}
		r.upgrading = r.upgrading && r.open > 0
		return answered
	default:
		return nothing
	}
}

func (r *responses) lose() { *r = responses{trust: blind, pipelines: r.pipelines} }

// ignore ends the following for good, which spares the copies. A further request would not
// show where a response ends, because one is still open.
func (r *responses) ignore() { *r = responses{trust: blind, pipelines: true} }

func (r *responses) size() int {
	size := len(r.latest.data)
	for _, p := range r.early {
		size += cap(p.data)
	}
	return size
}

// shed drops the copies that wait. If they were needed, follow finds that out.
func (r *responses) shed() { r.latest, r.early = piece{}, nil }

// detach keeps a copy that has come before its turn.
func (r *responses) detach() {
	if r.latest.data == nil {
		return
	}
	at, again := slices.BinarySearchFunc(r.early, r.latest.seq, func(p piece, seq uint32) int { return int(int32(p.seq - seq)) })
	switch {
	case again && len(r.latest.data) <= len(r.early[at].data):
	case at > 0 && r.early[at-1].end() == r.latest.seq:
		r.early[at-1].data = append(r.early[at-1].data, r.latest.data...)
	case len(r.early) < maxEarly:
		r.early = slices.Insert(r.early, at, piece{r.latest.seq, bytes.Clone(r.latest.data)})
	}
	r.latest = piece{}
}
