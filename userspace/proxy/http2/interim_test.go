package http2

import (
	"bytes"
	"strconv"
	"testing"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
)

func TestEveryStatusIsToldByItsFirstField(t *testing.T) {
	for status := 100; status < 600; status++ {
		text := strconv.Itoa(status)
		var encoded bytes.Buffer
		encoder := hpack.NewEncoder(&encoded)
		encoder.SetMaxDynamicTableSize(2000)
		if err := encoder.WriteField(hpack.HeaderField{Name: ":status", Value: text}); err != nil {
			t.Fatal(err)
		}
		for _, c := range []struct {
			flags http2.Flags
			block string
		}{
			{0, encoded.String()},
			{0, "\x08\x03" + text},
			{0, "\x10\x07:status\x03" + text},
			{http2.FlagHeadersPadded | http2.FlagHeadersPriority, "\x01\x00\x00\x00\x00\x0f\x48\x03" + text + "\x00"},
		} {
			if got := new(interims).mayBeInterim(c.flags, []byte(c.block)); got != (status < 200) {
				t.Errorf("%d as %q may be interim: %t", status, c.block, got)
			}
		}
	}
}

func FuzzInterim(f *testing.F) {
	f.Add(uint8(0), []byte("\x3f\xe1\x1f\x48\x03103"))
	f.Add(uint8(http2.FlagHeadersPadded), []byte("\x00\x00\x7f"))
	f.Fuzz(func(t *testing.T, flags uint8, block []byte) {
		var server interims
		if server.mayBeInterim(http2.Flags(flags), block) != server.seen {
			t.Error("a server's first interim head must be spelled out, and remembered")
		}
	})
}
