package arrivals

import (
	"bytes"
	"encoding/binary"
	"errors"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"egress-guard/userspace/wire/header"
	"egress-guard/userspace/wire/http1"
	"egress-guard/userspace/wire/trace"
)

const (
	frameHeaderSize = 9
	prioritySize    = 5
	// tableSize is the default size of HPACK's table, which servers seldom raise.
	tableSize = 4096
	// maxParents is how much of a request's traceparent fields is read. One byte on
	// the wire can stand for a field as large as the table.
	maxParents = 512
	// maxKeptFields is the decoded size of the fields that a policy can ask for. Those
	// that do not fit are passed over.
	maxKeptFields = 16 << 10

	// These are entries of HPACK's static table, as a header block refers to them.
	indexedScheme = 0x80 | 6 // ":scheme: http"
	indexedStatus = 0x80 | 8 // ":status: 200"
)

var errFraming = errors.New("the frames are not HTTP/2")

// frames finds the requests in what an HTTP/2 client sends, however that is cut up.
// It keeps no frame.
type frames struct {
	position int64 // of the next byte
	skip     int64 // bytes that are of no interest

	header     [frameHeaderSize]byte
	headerSize int // how much of it has come
	// What is left of a frame of a header block, in order.
	padLength         bool
	priority, block   int
	padding           int
	inFrame, endsHere bool

	decoder *hpack.Decoder
	fields  fields
	text    []byte // the last request's host and target
}

// fields is what matters of the header block in hand.
type fields struct {
	size                  int // on the wire
	isRequest, hasScheme  bool
	reads                 bool
	authority, host, path string
	parent                trace.Parent
	parentBytes           int
	kept                  []hpack.HeaderField
	keptSize              int
	schemeAt              int64 // the position of an indexedScheme, or 0
}

// newFrames begins after so many bytes of the preface.
func newFrames(prefaceSeen int) *frames {
	f := &frames{skip: int64(max(len(http2.ClientPreface)-prefaceSeen, 0))}
	f.decoder = hpack.NewDecoder(tableSize, f.fields.add)
	f.decoder.SetMaxStringLength(http1.MaxHead)
	return f
}

func (f *fields) add(field hpack.HeaderField) {
	if size := f.keptSize + int(field.Size()); size <= maxKeptFields {
		f.kept, f.keptSize = append(f.kept, field), size
	}
	switch field.Name {
	case ":method":
		f.isRequest, f.reads = true, onlyReads(field.Value)
	case ":scheme":
		f.hasScheme = true
	case ":authority":
		f.authority = field.Value
	case "host":
		f.host = field.Value
	case ":path":
		f.path = field.Value
	case "traceparent":
		var buf [maxParents]byte
		f.parentBytes += len(field.Value)
		if f.parentBytes <= maxParents {
			f.parent.Add(append(buf[:0], field.Value...))
		}
	}
}

// read returns how many bytes are dealt with, which is more than it was given if a
// frame of no interest goes on.
func (f *frames) read(data []byte, out findings) (int64, error) {
	began := f.position
	for f.position += f.skip; f.position-began < int64(len(data)); f.position += f.skip {
		f.skip = 0
		n, err := f.step(data[f.position-began:])
		if err != nil {
			return f.position - began, err
		}
		f.position += int64(n)
		if !f.inFrame || f.padLength || f.priority+f.block > 0 {
			continue
		}
		f.inFrame, f.skip = false, int64(f.padding)
		if f.endsHere {
			if err := f.endBlock(began, out); err != nil {
				return f.position - began, err
			}
		}
	}
	f.skip = 0
	return f.position - began, nil
}

// step reads one part of a frame, or as much of that as there is.
func (f *frames) step(data []byte) (int, error) {
	switch {
	case !f.inFrame:
		n := copy(f.header[f.headerSize:], data)
		f.headerSize += n
		if f.headerSize < frameHeaderSize {
			return n, nil
		}
		f.headerSize = 0
		return n, f.beginFrame()
	case f.padLength:
		f.padLength, f.padding = false, int(data[0])
		f.block -= f.padding
		if f.block < 0 {
			return 0, errFraming
		}
		return 1, nil
	case f.priority > 0:
		n := min(f.priority, len(data))
		f.priority -= n
		return n, nil
	}
	n, err := f.decode(data[:min(f.block, len(data))])
	f.block -= n
	return n, err
}

func (f *frames) beginFrame() error {
	length := int(binary.BigEndian.Uint32(f.header[:]) >> 8)
	kind, flags := http2.FrameType(f.header[3]), http2.Flags(f.header[4])
	if kind != http2.FrameHeaders && kind != http2.FrameContinuation {
		f.skip = int64(length)
		return nil
	}
	f.inFrame, f.endsHere = true, flags.Has(http2.FlagHeadersEndHeaders)
	f.block, f.padding = length, 0
	if kind == http2.FrameHeaders && flags.Has(http2.FlagHeadersPadded) {
		f.padLength = true
		f.block--
	}
	if kind == http2.FrameHeaders && flags.Has(http2.FlagHeadersPriority) {
		f.priority = prioritySize
		f.block -= prioritySize
	}
	if f.block < 0 {
		return errFraming
	}
	return nil
}

// decode reads the start of a fragment. It gives each byte that may be the scheme
// to the decoder alone, which then shows whether it is.
func (f *frames) decode(fragment []byte) (int, error) {
	hadScheme := f.fields.hasScheme
	if at := bytes.IndexByte(fragment, indexedScheme); at >= 0 && !hadScheme {
		fragment = fragment[:max(at, 1)]
	}
	_, err := f.decoder.Write(fragment)
	if f.fields.hasScheme && !hadScheme && fragment[0] == indexedScheme {
		f.fields.schemeAt = f.position
	}
	f.fields.size += len(fragment)
	return len(fragment), err
}

// reuse gives the next block the room of the last, unless that was unusually large.
func (f *frames) reuse(kept []hpack.HeaderField) {
	const usualFields = 64
	if cap(kept) <= usualFields {
		clear(kept)
		f.fields.kept = kept[:0]
	}
}

func (f *frames) endBlock(began int64, out findings) error {
	block := f.fields
	f.fields = fields{}
	defer f.reuse(block.kept)
	if err := f.decoder.Close(); err != nil || !block.isRequest {
		return err // or else they were trailers
	}
	if block.authority == "" {
		block.authority = block.host
	}
	f.text = append(append(f.text[:0], block.authority...), block.path...)
	r := request{trace: block.parent.ID(), host: f.text[:len(block.authority)], target: f.text[len(block.authority):], http2: true}
	r.fields = header.Decoded(block.kept)
	r.stream, r.reads = streamOf(&f.header), block.reads
	if block.schemeAt != 0 && block.schemeAt >= began {
		r.offset, r.spoilable = int(block.schemeAt-began), true
	}
	out.request(r)
	if cap(f.text) > tableSize {
		f.text = nil
	}
	return nil
}
