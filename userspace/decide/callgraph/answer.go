package callgraph

import (
	"bytes"
	"hash/crc32"

	"egress-guard/userspace/wire/trace"
)

// answerDepth is how far back in the ring the call of an answer is looked for.
const answerDepth = 64

// An Answer says that a recorded call was seen to arrive at a function.
type Answer struct {
	Caller, Callee string
	// Origin is the function for which Caller, a gateway, made the call, if any.
	Origin string
	// Leaf tells the call from the caller's others: see [Leaf].
	Leaf uint32
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Checksum is quick for short text, the same in every release, and 0 for no text.
func Checksum(text []byte) uint32 { return crc32.Checksum(text, castagnoli) }

// Leaf returns a checksum of the last segment of a path or URL, which is the
// part that a gateway is least likely to change.
func Leaf(path []byte) uint32 {
	return Checksum(path[bytes.LastIndexByte(path, '/')+1:])
}

// Answered notes who answered the latest such call of a trace.
func (r *Recorder) Answered(id trace.ID, a Answer) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if rec := r.traces[id]; rec != nil {
		rec.answered(a)
		return
	}
	for n := 1; n <= answerDepth; n++ {
		i := (r.next + ringSize - n) % ringSize
		if r.ids[i] != id {
			continue
		}
		if call := &r.calls[i]; call.callee == "" && call.source.Function == a.Caller && Leaf(call.target[:call.length]) == a.Leaf {
			call.answer = answer{a.Callee, a.Origin}
			return
		}
	}
}

// An answer is what an arrival told of a call. It is zero if none did.
type answer struct{ callee, origin string }

func (r *record) answered(a Answer) {
	var latest *step
	for i := range r.steps {
		s := &r.steps[i]
		if s.source.Function == a.Caller && s.leaf == a.Leaf && (latest == nil || s.turn > latest.turn) {
			latest = s
		}
	}
	if latest != nil {
		latest.answer = answer{a.Callee, a.Origin}
	}
}
