package http2

import "golang.org/x/net/http2"

// interims tells a server's 1xx heads from its final ones, by the first field alone.
//
// The relay keeps no header table for responses, so a status that is an index into that
// table is unknown. It counts as final until the server has spelled out a 1xx. After that
// it may be one, and the stream waits on until its first DATA frame or its end.
type interims struct{ seen bool }

// mayBeInterim takes a HEADERS frame's flags and payload.
func (i *interims) mayBeInterim(flags http2.Flags, block []byte) bool {
	const prioritySize, lastStatic = 5, 61
	at := 0
	if flags.Has(http2.FlagHeadersPadded) {
		at++
	}
	if flags.Has(http2.FlagHeadersPriority) {
		at += prioritySize
	}
	block = block[min(at, len(block)):]
	for len(block) > 0 && block[0]&0xe0 == 0x20 { // a change of the table's size
		_, block = cutInteger(block, 0x1f)
	}
	if len(block) == 0 {
		return false
	}

	var name int
	switch {
	case block[0]&0x80 != 0:
		return i.seen && block[0]&0x7f > lastStatic
	case block[0]&0x40 != 0:
		name, block = cutInteger(block, 0x3f)
	default:
		name, block = cutInteger(block, 0x0f)
	}
	if name == 0 { // it is spelled out
		name, block = cutInteger(block, 0x7f)
		block = block[min(name, len(block)):]
	}
	if len(block) < 2 {
		return false
	}
	const huffman, huffmanOne = 0x80, 0b00001
	interim := block[0]&huffman == 0 && block[1] == '1' || block[0]&huffman != 0 && block[1]>>3 == huffmanOne
	i.seen = i.seen || interim
	return interim
}

// cutInteger takes an HPACK integer off the block. Of a large one it returns only the mask.
func cutInteger(block []byte, mask byte) (int, []byte) {
	if len(block) == 0 {
		return 0, nil
	}
	n, rest := block[0]&mask, block[1:]
	for more := n == mask; more && len(rest) > 0; rest = rest[1:] {
		more = rest[0]&0x80 != 0
	}
	return int(n), rest
}
