package arrivals

import (
	"bytes"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"egress-guard/loader"
	"egress-guard/userspace/decide"
	"egress-guard/userspace/wire/header"
	"egress-guard/userspace/wire/packet"
	"egress-guard/userspace/wire/trace"
)

const (
	spentID    = 99
	okResponse = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
)

// A world is a ledger's host, with one connection whose segments are all held. It
// refuses the trace spentID.
type world struct {
	*ledger
	client  uint32 // the first byte that it sends
	written uint32 // by the function
	acked   uint32 // by the client

	slow      bool
	undecided []func()
	asked     []trace.ID
	orders    []loader.Order

	served        []byte // what the function can read
	early         []packet.Segment
	functionReset bool
	answers       []packet.Segment
}

var heldFlow = loader.InboundFlow{
	Cgroup: appCgroup, Source: netip.MustParseAddrPort("10.0.0.1:1"), Destination: netip.MustParseAddrPort("10.0.0.2:80"),
}

func newWorld() *world {
	w := &world{client: 1<<32 - 50, written: 5000, acked: 5000}
	w.ledger = newLedger(w)
	w.keepsIDs = true
	return w
}

func (*world) otherTrace(_ uint64, fields header.Fields) trace.ID {
	return trace.From(fields, []string{"sentry-trace"})
}

func (w *world) mayWait(uint64, trace.ID) bool { return w.slow }

func (w *world) decide(_ uint64, a decide.Arrival) decide.Decision {
	if w.asked = append(w.asked, a.Trace); a.Trace == idOf(spentID) {
		return decide.Decision{Outcome: decide.Refused}
	}
	return decide.Decision{Outcome: decide.Allowed}
}

func (w *world) decideLater(cgroup uint64, a decide.Arrival, then func(decide.Decision)) {
	w.undecided = append(w.undecided, func() { then(w.decide(cgroup, a)) })
}

func (w *world) hearFromStore() {
	for ; len(w.undecided) > 0; w.undecided = w.undecided[1:] {
		w.undecided[0]()
	}
}

func (w *world) order(_ loader.InboundFlow, order loader.Order) bool {
	w.orders = append(w.orders, order)
	return true
}

func (w *world) toFunction(_ uint64, s packet.Segment) {
	w.functionReset = w.functionReset || s.Resets() && s.Seq == w.expected()
	w.early = append(w.early, s.Clone())
	slices.SortFunc(w.early, func(a, b packet.Segment) int { return int(int32(a.Seq - b.Seq)) })
	for ; len(w.early) > 0 && !packet.After(w.early[0].Seq, w.expected()); w.early = w.early[1:] {
		payload := w.early[0].Payload()
		w.served = append(w.served, payload[min(len(payload), int(w.expected()-w.early[0].Seq)):]...)
	}
}

func (w *world) toClient(_ uint64, s packet.Segment) { w.answers = append(w.answers, s) }

func (w *world) expected() uint32 { return w.client + uint32(len(w.served)) }

func (w *world) open() *world {
	w.observe(&loader.InboundSegment{Flow: heldFlow, Seq: w.client, Expected: w.client, Opens: true}, epoch)
	return w
}

// send has the client send text, which is at a position in its stream.
func (w *world) send(at int, text string) {
	// Any segment of the function's serves to address one to it.
	fromFunction, err := packet.Parse([]byte("\x45\x00\x00\x28\x00\x00\x00\x00\x40\x06\x00\x00\x0a\x00\x00\x02\x0a\x00\x00\x01"+
		"\x00\x50\x00\x01\x00\x00\x00\x00\x00\x00\x00\x00\x50\x10\xff\xff\x00\x00\x00\x00"), 0)
	if err != nil {
		panic(err)
	}
	p := fromFunction.Answer(w.client+uint32(at), w.acked, packet.ACK, []byte(text))
	w.observe(&loader.InboundSegment{
		Flow: heldFlow, Seq: p.Seq, Length: uint32(len(text)), Payload: p.Payload(), Ack: w.acked,
		Expected: w.expected(), Sent: w.written, Written: w.written, Connected: !w.functionReset, Held: true, Netns: 1, Packet: p,
	}, epoch)
	clear(p.Payload()) // as the next event overwrites it
}

func (w *world) respond(text string) {
	w.observeResponse(&loader.InboundSegment{Flow: heldFlow, Seq: w.written, Length: uint32(len(text)), Payload: []byte(text)}, epoch)
	w.written += uint32(len(text))
}

// outcome describes the last thing that the client was told.
func (w *world) outcome() string {
	if len(w.answers) == 0 {
		return "nothing"
	}
	switch last := w.answers[len(w.answers)-1]; {
	case last.Resets():
		return "reset"
	case last.FIN && last.Seq == w.written && bytes.HasPrefix(last.Payload(), []byte("HTTP/1.1 429 ")):
		return "429"
	}
	return "acknowledgement"
}

func (w *world) check(t *testing.T, served, outcome string) {
	t.Helper()
	if string(w.served) != served || w.outcome() != outcome || w.functionReset != (outcome != "nothing") {
		t.Errorf("the function has %q (reset: %v) and the client %s; want %q and %s", w.served, w.functionReset, w.outcome(), served, outcome)
	}
}

func TestARefusalWaitsForEarlierResponses(t *testing.T) {
	w := newWorld().open()
	text := head(1) + head(2) + head(spentID) + head(3)
	w.send(0, text)
	w.respond(okResponse + okResponse[:20])
	w.check(t, head(1)+head(2), "nothing")
	w.respond(okResponse[20:])
	w.check(t, head(1)+head(2), "nothing") // only the function could send a lost response again
	w.acked = w.written
	w.send(len(text), "")
	w.check(t, head(1)+head(2), "429")
	if len(w.asked) != 3 {
		t.Errorf("%d requests were decided, want none behind the refused one", len(w.asked))
	}
}

func TestARefusalIsAResetWhereThePositionIsInDoubt(t *testing.T) {
	w := newWorld().open()
	w.send(0, head(1))
	w.written += 10 // of a response that is neither copied nor acknowledged
	w.send(len(head(1)), head(spentID))
	w.check(t, head(1), "reset")
}

func TestAPauseInAResponseIsNotTakenForItsEnd(t *testing.T) {
	w := newWorld().open()
	w.send(0, head(1))
	w.written += 10 // of a response that is not copied
	w.acked = w.written
	w.send(len(head(1)), head(spentID))
	w.check(t, head(1), "reset")
}

func TestAnOlderConnectionIsSureAfterAWholeResponse(t *testing.T) {
	w := newWorld()
	w.send(0, head(spentID))
	w.check(t, "", "reset")

	for response, want := range map[string]string{okResponse: "429", "the rest of a body\n": "reset"} {
		w = newWorld()
		w.send(0, head(1))
		w.respond(response)
		w.acked = w.written
		w.send(len(head(1)), head(spentID))
		w.check(t, head(1), want)
	}
}

func TestADownloadOverTLSIsNotCopiedForLong(t *testing.T) {
	w := newWorld().open()
	hello := []byte("\x16\x03\x01\x00\x01\x01")
	w.observe(&loader.InboundSegment{Flow: heldFlow, Seq: w.client, Length: uint32(len(hello)), Payload: hello, Expected: w.client}, epoch)
	w.respond(strings.Repeat("x", worthOmitting+1))
	if want := []loader.Order{{Treatment: loader.Unheld}}; !slices.Equal(w.orders, want) {
		t.Errorf("orders = %v, want %v", w.orders, want)
	}
}

func TestARefusedUploadIsAcknowledgedAndDropped(t *testing.T) {
	w := newWorld().open()
	first := head(spentID, "Content-Length: 6")
	w.send(0, first)
	w.send(len(first), "abc")
	w.check(t, "", "429") // again, as it has not been acknowledged
	w.acked += uint32(len(w.answers[0].Payload())) + 1
	w.send(len(first)+3, "def")
	w.check(t, "", "acknowledgement")
	if got, want := w.answers[len(w.answers)-1].Ack(), w.client+uint32(len(first))+6; got != want {
		t.Errorf("acknowledged up to %d, want %d", got, want)
	}
}

func TestASegmentThatIsSentOnInVainEndsTheHolding(t *testing.T) {
	w := newWorld().open()
	for range maxRepeats + 1 {
		w.send(0, head(1))
		w.served = nil
	}
	if want := []loader.Order{{Treatment: loader.Unheld}}; !slices.Equal(w.orders, want) || len(w.asked) != 1 {
		t.Errorf("orders = %v after %d decisions, want %v after one", w.orders, len(w.asked), want)
	}
}

func TestHeadsThatNeverEndLeaveRoomForOthers(t *testing.T) {
	w := newWorld().open()
	for port := range 200 {
		newPeer(2+port, w.ledger).open().send("GET /" + strings.Repeat("x", 60_000))
	}
	w.send(0, head(spentID)[:20])
	w.send(20, head(spentID)[20:])
	w.check(t, head(spentID)[:20], "429")
}

func TestTheFunctionGetsExactlyWhatIsAllowed(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		allowed, ends := drawRequests(t)
		refused := head(spentID)
		text := allowed + refused + head(0)
		w := newWorld().open()
		w.slow = rapid.Bool().Draw(t, "slow")
		for i, c := range drawCuts(t, len(text)) {
			w.send(c.from, text[c.from:c.to])
			if rapid.Bool().Draw(t, fmt.Sprint("answered ", i)) {
				w.hearFromStore()
			}
		}
		w.hearFromStore()

		if got := string(w.served); !strings.HasPrefix(text, got) || len(got) < len(allowed) || len(got) >= len(allowed+refused) {
			t.Fatalf("the function has %q of %q", got, text)
		}
		want := []trace.ID{idOf(spentID)}
		for n := range slices.Backward(ends) {
			want = slices.Insert(want, 0, idOf(n))
		}
		if !slices.Equal(w.asked, want) {
			t.Fatalf("decided %v, want %v", w.asked, want)
		}
	})
}

func TestAnotherTracingHeaderCountsOnlyWithoutTraceparent(t *testing.T) {
	sentry := "sentry-trace: " + idOf(spentID).String() + "-00f067aa0ba902b7"
	w := newWorld().open()
	w.send(0, head(1, sentry)+"GET / HTTP/1.1\r\n"+sentry+"\r\n\r\n")
	if want := []trace.ID{idOf(1), idOf(spentID)}; !slices.Equal(w.asked, want) || !w.ids.renew(idOf(spentID), epoch) {
		t.Errorf("decided %v, want %v; or the second id was not kept", w.asked, want)
	}
}
