package http2

import (
	"bytes"
	"errors"
	"flag"
	"io"
	"testing"

	"golang.org/x/net/http2"
	"pgregory.net/rapid"
)

func init() { _ = flag.Set("rapid.seed", "1") } // the command line may still choose another

// However frames are cut into reads, and whichever are dropped or copied, the
// rest come out whole and in order.
func TestPipeKeepsFramesIntact(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		const passed, copied, dropped = 0, 1, 2
		var wire, want, got bytes.Buffer
		sizes := rapid.OneOf(rapid.IntRange(0, 100), rapid.IntRange(0, maxFrameSize))
		for i, size := range rapid.SliceOfN(sizes, 0, 30).Draw(t, "frames") {
			fate, start := rapid.IntRange(passed, dropped).Draw(t, "fate"), wire.Len()
			http2.NewFramer(&wire, nil).WriteRawFrame(http2.FrameData, http2.Flags(fate), 1, bytes.Repeat([]byte{byte(i)}, size))
			if fate != dropped {
				want.Write(wire.Bytes()[start:])
			}
		}
		var reads []io.Reader
		for _, size := range rapid.SliceOf(rapid.IntRange(1, 2*batchSize)).Draw(t, "reads") {
			reads = append(reads, bytes.NewReader(wire.Next(size)))
		}

		guard, p := newGuard(), new(pipe)
		p.init(io.MultiReader(append(reads, &wire)...), guard, func() error { return p.send(&got) })
		h, raw, err := p.next()
		for ; err == nil; h, raw, err = p.next() {
			switch h.Flags {
			case passed:
				p.pass(raw)
			case copied:
				p.Write(raw)
			}
		}
		if !errors.Is(err, io.EOF) || !bytes.Equal(got.Bytes(), want.Bytes()) {
			t.Fatalf("%d bytes came out, want %d; %v", got.Len(), want.Len(), err)
		}
		if n := guard.reserved.Load(); n != 0 {
			t.Fatalf("an idle pipe keeps %d bytes", n)
		}
	})
}
