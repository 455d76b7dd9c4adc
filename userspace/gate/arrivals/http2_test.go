package arrivals

import (
	"bytes"
	"errors"
	"io"
	"slices"
	"testing"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"egress-guard/userspace/wire/trace"
)

// streams returns what a client sends for one request of each trace, in frames of
// every shape. Writing to a buffer cannot fail.
func streams(ids ...int) string {
	var block bytes.Buffer
	out := bytes.NewBufferString(http2.ClientPreface)
	framer, encoder := http2.NewFramer(out, nil), hpack.NewEncoder(&block)
	encode := func(fields ...string) []byte {
		block.Reset()
		for field := range slices.Chunk(fields, 2) {
			_ = encoder.WriteField(hpack.HeaderField{Name: field[0], Value: field[1]})
		}
		return block.Bytes()
	}
	_ = framer.WriteSettings()
	for i, id := range ids {
		stream := uint32(2*i + 1)
		fields := encode(":authority", "\x86", ":method", "POST", ":scheme", "http", ":path", "/",
			"traceparent", "00-"+idOf(id).String()+"-00f067aa0ba902b7-01")
		_ = framer.WriteHeaders(http2.HeadersFrameParam{
			StreamID: stream, BlockFragment: fields[:2], PadLength: uint8(i), Priority: http2.PriorityParam{Weight: uint8(i % 2)},
		})
		_ = framer.WriteContinuation(stream, true, fields[2:])
		_ = framer.WriteData(stream, false, []byte(head(7)))
		_ = framer.WriteHeaders(http2.HeadersFrameParam{StreamID: stream, BlockFragment: encode("trailer", "x"), EndHeaders: true, EndStream: true})
	}
	return out.String()
}

func TestHTTP2IsReadHoweverItIsCut(t *testing.T) {
	text := head(4, "Upgrade: h2c") + streams(1, 2, 1, 3)
	for size := 1; size <= len(text); size++ {
		w := newWorld()
		p := newPeer(1, w.ledger).open()
		for part := range slices.Chunk([]byte(text), size) {
			p.send(string(part))
		}
		if want := []trace.ID{idOf(4), idOf(1), idOf(2), idOf(1), idOf(3)}; !slices.Equal(w.asked, want) {
			t.Fatalf("in parts of %d bytes: read %v, want %v", size, w.asked, want)
		}
		check(t, w.ledger, []int{1, 2, 3, 4})
	}
}

func TestHTTP2IsReadAcrossAnUpgrade(t *testing.T) {
	var ids []int
	for n := range 100 { // more than the table holds
		ids = append(ids, n)
	}
	before, whole := streams(ids...), streams(append(ids, 90, 100)...)
	old, successor := testLedger(), newWorld()
	p := newPeer(1, old).open().send(before)
	successor.restore(old.snapshot(epoch), true, epoch)
	p.ledgers = append(p.ledgers, successor.ledger)
	p.send(whole[len(before):])
	if want := []trace.ID{idOf(90), idOf(100)}; !slices.Equal(successor.asked, want) {
		t.Errorf("the successor read %v, want %v", successor.asked, want)
	}
	check(t, old, append(ids, 100))
}

func TestOnlyTheRefusedStreamIsMalformed(t *testing.T) {
	for _, slow := range []bool{false, true} {
		w := newWorld().open()
		w.slow = slow
		w.send(0, streams(1, spentID, 2))
		w.hearFromStore()

		server := http2.NewFramer(nil, bytes.NewReader(w.served[len(http2.ClientPreface):]))
		server.ReadMetaHeaders = hpack.NewDecoder(tableSize, nil)
		var served, reset []uint32
		for frame, err := server.ReadFrame(); !errors.Is(err, io.EOF); frame, err = server.ReadFrame() {
			if fault, ok := errors.AsType[http2.StreamError](err); ok {
				reset = append(reset, fault.StreamID)
			} else if err != nil {
				t.Fatal(err)
			} else if headers, ok := frame.(*http2.MetaHeadersFrame); ok && !headers.StreamEnded() {
				served = append(served, headers.StreamID)
			}
		}
		if !slices.Equal(served, []uint32{1, 5}) || !slices.Equal(reset, []uint32{3}) || w.outcome() != "nothing" {
			t.Errorf("served %v, reset %v, and the client was told %s", served, reset, w.outcome())
		}
	}
}

// FuzzHolding sends any bytes in held segments of one size. Unless a request is
// refused they all reach the function unchanged, and each request is decided once.
func FuzzHolding(f *testing.F) {
	f.Add(streams(1, 2, spentID), uint8(30), false)
	f.Add(head(1, "Content-Length: 3")+"abc"+head(2)+clientHello, uint8(7), true)
	f.Add(head(1)+head(spentID), uint8(0), true)
	f.Fuzz(func(t *testing.T, text string, size uint8, slow bool) {
		w := newWorld().open()
		w.slow = slow
		for at := 0; at < len(text); at += int(size) + 1 {
			w.send(at, text[at:min(len(text), at+int(size)+1)])
			w.hearFromStore()
		}
		if !slices.Contains(w.asked, idOf(spentID)) && string(w.served) != text {
			t.Errorf("the function has %q of %q", w.served, text)
		}
		if len(w.asked) > int(w.requests) {
			t.Errorf("%d decisions for %d requests", len(w.asked), w.requests)
		}
		if w.close(); w.buffered != 0 {
			t.Errorf("%d bytes are accounted for and not held", w.buffered)
		}
	})
}
