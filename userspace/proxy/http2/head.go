package http2

import (
	"bytes"
	"strings"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"egress-guard/userspace/wire/header"
	"egress-guard/userspace/wire/trace"
)

// freeHeadSize is how large a head gets before it is charged to the function.
const freeHeadSize = 8 << 10

// A head is the client's current header block: a request's, or its trailers.
type head struct {
	guard   Guard
	decoder *hpack.Decoder
	encoder *hpack.Encoder // like framer, made when first needed
	framer  *http2.Framer
	encoded bytes.Buffer

	blockState
	fields []hpack.HeaderField
}

// blockState is what a head forgets after each block.
type blockState struct {
	id        uint32
	endStream bool
	priority  http2.PriorityParam
	raw       []byte // the frame, if the block came in one
	block     []byte
	size      int // decoded, as RFC 9113 section 6.5.2 counts
	reserved  int
	err       error

	request         Request
	host            string
	parent          trace.Parent
	hasPseudo       bool
	grpc            bool
	grpcWeb         string // see GRPCWebType
	expectsContinue bool
}

func (h *head) init(guard Guard) {
	h.guard = guard
	h.decoder = hpack.NewDecoder(maxTableSize, h.field)
	h.decoder.SetMaxStringLength(maxHeadSize)
}

func (h *head) reset() {
	clear(h.fields)
	h.fields = h.fields[:0]
	if h.reserved > 0 {
		h.guard.Release(h.reserved)
		h.fields, h.encoded, h.encoder, h.framer = nil, bytes.Buffer{}, nil, nil
	}
	h.blockState = blockState{}
}

// read takes in the block that begins with a HEADERS frame, and decodes it.
func (h *head) read(p *pipe, header http2.FrameHeader, raw []byte) error {
	f, err := p.parse(header, raw)
	if err != nil {
		return err
	}
	first := f.(*http2.HeadersFrame)
	h.id, h.endStream, h.priority = first.StreamID, first.StreamEnded(), first.Priority
	if first.HeadersEnded() {
		h.raw, h.block = raw, first.HeaderBlockFragment()
	} else if err := h.readContinuations(p, first.HeaderBlockFragment()); err != nil {
		return err
	}

	_, err = h.decoder.Write(h.block)
	if h.err != nil {
		return h.err
	}
	if err != nil || h.decoder.Close() != nil {
		return violation{http2.ErrCodeCompression, "malformed header block"}
	}
	if h.request.Authority == "" {
		h.request.Authority = h.host
	}
	h.request.Trace = h.parent.ID()
	return nil
}

// view returns the block's fields, which are valid until the next reset.
func (h *head) view() header.Fields { return header.Decoded(h.fields) }

func (h *head) readContinuations(p *pipe, fragment []byte) error {
	h.block = bytes.Clone(fragment)
	// Frame headers count, so that empty frames cannot go on for ever.
	for onWire, ended := frameHeaderLen+len(fragment), false; !ended; {
		if err := h.grow(onWire); err != nil {
			return err
		}
		header, raw, err := p.next() // the framer lets only CONTINUATION through
		if err != nil {
			return err
		}
		onWire += len(raw)
		h.block = append(h.block, raw[frameHeaderLen:]...)
		ended = header.Flags.Has(http2.FlagContinuationEndHeaders)
	}
	return h.grow(len(h.block))
}

// grow makes sure that the head may be as large as size.
func (h *head) grow(size int) error {
	if size > maxHeadSize {
		h.guard.CountLimit(LimitHeadSize)
		return violation{http2.ErrCodeEnhanceYourCalm, "the request's header fields exceed 256 KiB"}
	}
	// A head is held up to three times: as it came, decoded, and to be sent.
	if need := 3 * size; size > freeHeadSize && need > h.reserved {
		more := need - h.reserved + maxFrameSize
		if !h.guard.Reserve(more) {
			return errNoMemory
		}
		h.reserved += more
	}
	return nil
}

func (h *head) field(f hpack.HeaderField) {
	h.size += int(f.Size())
	if h.err = h.grow(h.size); h.err != nil {
		h.decoder.SetEmitEnabled(false) // for good: the connection ends
		return
	}
	h.fields = append(h.fields, f)
	h.hasPseudo = h.hasPseudo || f.IsPseudo()
	switch f.Name {
	case ":method":
		h.request.Method = f.Value
	case ":authority":
		h.request.Authority = f.Value
	case ":path":
		h.request.Path = f.Value
	case "host":
		h.host = f.Value
	case "traceparent":
		var buf [64]byte // keeps the usual value off the heap
		h.parent.Add(append(buf[:0], f.Value...))
	case "content-type":
		rest, ok := strings.CutPrefix(f.Value, "application/grpc")
		h.grpc = ok && (rest == "" || rest[0] == '+' || rest[0] == ';')
		h.grpcWeb = GRPCWebType(f.Value)
	case "expect":
		h.expectsContinue = strings.EqualFold(f.Value, "100-continue")
	}
}

// forward sends the block on: as it came, or encoded anew without the dynamic table.
func (h *head) forward(p *pipe, encodeAnew bool) {
	if h.raw != nil && !encodeAnew {
		p.pass(h.raw)
		return
	}
	block := h.block
	if encodeAnew {
		if h.encoder == nil {
			h.encoder = hpack.NewEncoder(&h.encoded)
			h.encoder.SetMaxDynamicTableSize(0)
		}
		h.encoded.Reset()
		for _, f := range h.fields {
			_ = h.encoder.WriteField(f) // a bytes.Buffer never fails
		}
		block = h.encoded.Bytes()
	}

	// Writes cannot fail: the ids have been checked, and a pipe takes anything.
	const priorityLen = 5
	if h.framer == nil {
		h.framer = http2.NewFramer(p, nil)
	}
	n := min(len(block), maxFrameSize-priorityLen)
	_ = h.framer.WriteHeaders(http2.HeadersFrameParam{
		StreamID: h.id, BlockFragment: block[:n], EndStream: h.endStream, EndHeaders: n == len(block), Priority: h.priority,
	})
	for block = block[n:]; len(block) > 0; block = block[n:] {
		n = min(len(block), maxFrameSize)
		_ = h.framer.WriteContinuation(h.id, n == len(block), block[:n])
	}
}
