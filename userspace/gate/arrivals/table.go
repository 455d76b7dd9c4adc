package arrivals

import (
	"encoding/binary"
	"slices"
)

// firstDynamic is the index of the newest entry in HPACK's dynamic table.
const firstDynamic = 62

// saveTable returns a header block that fills a new decoder's table like this one's.
// It reports false within a frame's header or a header block.
func (f *frames) saveTable() (block []byte, ok bool) {
	const indexed, literalToIndex = 0x80, 0x40
	if f.headerSize > 0 || f.inFrame || !f.endsHere && f.fields.size > 0 {
		return nil, false
	}
	block = []byte{}
	for index := firstDynamic; ; index++ {
		fields, err := f.decoder.DecodeFull(appendInteger(nil, indexed, index))
		if err != nil { // that was past the oldest entry
			return block, f.decoder.Close() == nil
		}
		entry := []byte{literalToIndex}
		for _, text := range []string{fields[0].Name, fields[0].Value} {
			entry = append(appendInteger(entry, 0, len(text)), text...)
		}
		block = slices.Concat(entry, block)
	}
}

// loadFrames goes on at the start of a frame. It returns nil for a faulty table.
func loadFrames(table []byte) *frames {
	f := newFrames(0)
	f.skip = 0
	if _, err := f.decoder.DecodeFull(table); err != nil {
		return nil
	}
	return f
}

// appendInteger appends an HPACK integer that shares its first byte with one flag.
func appendInteger(dst []byte, flag byte, n int) []byte {
	const most = 0x7f
	if n < most {
		return append(dst, flag|byte(n))
	}
	return binary.AppendUvarint(append(dst, flag|most), uint64(n-most))
}
