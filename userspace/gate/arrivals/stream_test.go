package arrivals

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"egress-guard/loader"
	"egress-guard/userspace/wire/trace"
)

// A cut is the part of a connection's bytes that one segment carries.
type cut struct {
	from, to int
	omitted  bool // the kernel reports it without its payload
	lost     bool // the kernel does not report it
}

// play shows l the cuts in their order, and says how many bytes a socket that
// got them all could read.
func play(l *ledger, text string, origin uint32, opened bool, cuts []cut) (readable int) {
	p := newPeer(1, l)
	p.seq = origin
	if opened {
		p.open()
	}
	arrived := make([]bool, len(text)+1)
	for _, c := range cuts {
		segment := loader.InboundSegment{
			Flow: p.flow, Seq: origin + uint32(c.from), Length: uint32(c.to - c.from), Expected: origin + uint32(readable),
		}
		if !c.omitted {
			segment.Payload = []byte(text[c.from:c.to])
		}
		if !c.lost {
			l.observe(&segment, epoch)
		}
		clear(segment.Payload) // as the next record overwrites it
		for i := c.from; i < c.to; i++ {
			arrived[i] = true
		}
		for arrived[readable] {
			readable++
		}
	}
	return readable
}

// drawRequests returns a connection's bytes, and where each head ends.
func drawRequests(t *rapid.T) (text string, ends []int) {
	for n := range rapid.IntRange(1, 5).Draw(t, "requests") {
		body := rapid.SampledFrom([]string{"", "x", strings.Repeat("{}", 200), "\r\n\r\n\x00"}).Draw(t, "body")
		field := fmt.Sprint("Content-Length: ", len(body))
		if body != "" && rapid.Bool().Draw(t, "chunked") {
			field, body = "Transfer-Encoding: chunked", fmt.Sprintf("%x\r\n%s\r\n0\r\n\r\n", len(body), body)
		}
		text += head(n, field)
		ends = append(ends, len(text))
		text += body
	}
	return text, ends
}

// drawCuts covers size bytes with segments, some of them twice, in any order.
func drawCuts(t *rapid.T, size int) (cuts []cut) {
	for from := 0; from < size; {
		to := min(size, from+rapid.IntRange(1, 300).Draw(t, "length"))
		cuts = append(cuts, cut{from: from, to: to})
		from = to
	}
	for range rapid.IntRange(0, 4).Draw(t, "retransmissions") {
		from := rapid.IntRange(0, size-1).Draw(t, "from")
		cuts = append(cuts, cut{from: from, to: rapid.IntRange(from+1, size).Draw(t, "to")})
	}
	if rapid.Bool().Draw(t, "reordered") {
		return rapid.Permutation(cuts).Draw(t, "order")
	}
	return cuts
}

func drawOrigin(t *rapid.T) uint32 { return uint32(rapid.IntRange(-1000, 1000).Draw(t, "origin")) }

func TestEveryReadableHeadIsKnownHoweverItTravelled(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		text, ends := drawRequests(t)
		cuts := drawCuts(t, len(text))
		cuts = cuts[:rapid.IntRange(1, len(cuts)).Draw(t, "arrived")]
		l := testLedger()
		readable := play(l, text, drawOrigin(t), true, cuts)
		for n, end := range ends {
			if end <= readable && !l.ids.renew(idOf(n), epoch) {
				t.Fatalf("the function can read request %d, but its id is not known", n)
			}
		}
		if reasons := l.doubts.about(appCgroup, epoch); len(reasons) > 0 {
			t.Fatalf("needless doubt: %v", reasons)
		}
		if readable == len(text) && (l.requests != uint64(len(ends)) || l.buffered != 0) {
			t.Fatalf("%d requests of %d, with %d bytes still held", l.requests, len(ends), l.buffered)
		}
	})
}

func TestAnIDIsKnownOrInDoubtWhateverWasLeftOut(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		text, ends := drawRequests(t)
		cuts := drawCuts(t, len(text))
		for i := range cuts {
			cuts[i].omitted = rapid.IntRange(0, 5).Draw(t, "omitted") == 5
		}
		l := testLedger()
		play(l, text, drawOrigin(t), rapid.Bool().Draw(t, "opened"), cuts)
		for n := range ends {
			if !l.ids.renew(idOf(n), epoch) && len(l.doubts.about(appCgroup, epoch)) == 0 {
				t.Fatalf("id %d would be called made up", n)
			}
		}
	})
}

type idList []trace.ID

func (l *idList) request(r request) { *l = append(*l, r.trace) }
func (*idList) unreadable(reason)   {}

// FuzzReassembly holds any bytes, cut and ordered in any way, against the same
// bytes read in one piece. Each three bytes of the script make a segment.
func FuzzReassembly(f *testing.F) {
	f.Add(head(1)+head(2), []byte{50, 200, 0, 0, 60, 0}, uint32(1<<32-9))
	f.Add(head(1, "Transfer-Encoding: chunked")+"1\r\nx\r\n0\r\n\r\n"+head(2), []byte{90, 9, 1, 0, 99, 0}, uint32(0))
	f.Add(head(1, "Content-Length: 3")+"abc"+clientHello+"x", []byte{0, 3, 2, 3, 3, 0}, uint32(1<<31))
	f.Add(streams(1, 2), []byte{40, 90, 0, 0, 50, 0}, uint32(0))
	f.Add("PRI * HTTP/2.0\n000000000000\x01A000000", []byte{}, uint32(0)) // it ends inside a header block
	f.Fuzz(func(t *testing.T, text string, script []byte, origin uint32) {
		if text == "" {
			return
		}
		var cuts []cut
		for step := range slices.Chunk(script[:len(script)/3*3], 3) {
			from := int(step[0]) * len(text) / 256
			cuts = append(cuts, cut{from, min(len(text), from+1+int(step[1])), step[2]%8 == 1, step[2]%8 == 2})
		}
		l := testLedger()
		play(l, text, origin, true, append(cuts, cut{from: 0, to: len(text)}))

		var want idList
		new(reader).read([]byte(text), &want)
		for _, id := range want {
			if !id.IsZero() && !l.ids.renew(id, epoch) && len(l.doubts.about(appCgroup, epoch)) == 0 {
				t.Errorf("%s would be called made up", id)
			}
		}
		l.expire(epoch.Add(2 * Retention))
		held := 0
		for _, open := range l.flows {
			if open.reader.frames != nil { // HTTP/2 does not expire, since it cannot be picked up again
				held += open.buffered()
			}
		}
		if l.buffered != held {
			t.Errorf("%d bytes are accounted for, and %d are held", l.buffered, held)
		}
		if l.close(); l.buffered != 0 {
			t.Errorf("%d bytes are accounted for after the end", l.buffered)
		}
	})
}
