package http2

import (
	"bytes"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
)

// ownFrames collects the frames that the relay itself has for the client. Its
// writes cannot fail: they go to memory, with ids that have been checked.
type ownFrames struct {
	buf     bytes.Buffer
	framer  *http2.Framer // like encoder, made when first needed
	encoder *hpack.Encoder
	block   bytes.Buffer
	// tableSize is the client's SETTINGS_HEADER_TABLE_SIZE.
	tableSize uint32
}

func (o *ownFrames) pending() int { return o.buf.Len() }

// take hands over the frames collected so far.
func (o *ownFrames) take() []byte {
	frames := o.buf.Bytes()
	o.buf = bytes.Buffer{}
	return frames
}

func (o *ownFrames) frames() *http2.Framer {
	if o.framer == nil {
		o.framer = http2.NewFramer(&o.buf, nil)
	}
	return o.framer
}

// headers takes names and values in turn. None of them enters the client's
// HPACK table, which belongs to the server.
func (o *ownFrames) headers(id uint32, endStream bool, fields ...string) {
	if o.encoder == nil {
		o.encoder = hpack.NewEncoder(&o.block)
	}
	if o.tableSize < maxTableSize {
		// The client expects the first block to confirm its smaller table, and
		// ours may be the first.
		o.encoder.SetMaxDynamicTableSize(o.tableSize)
	}
	o.block.Reset()
	for i := 0; i < len(fields); i += 2 {
		_ = o.encoder.WriteField(hpack.HeaderField{Name: fields[i], Value: fields[i+1], Sensitive: true})
	}
	_ = o.frames().WriteHeaders(http2.HeadersFrameParam{StreamID: id, BlockFragment: o.block.Bytes(), EndStream: endStream, EndHeaders: true})
}

func (o *ownFrames) body(id uint32, data []byte) { _ = o.frames().WriteData(id, true, data) }

func (o *ownFrames) credit(id, bytes uint32) { _ = o.frames().WriteWindowUpdate(id, bytes) }

func (o *ownFrames) reset(id uint32, code http2.ErrCode) { _ = o.frames().WriteRSTStream(id, code) }

func (o *ownFrames) ping(data [8]byte) { _ = o.frames().WritePing(false, data) }

func (o *ownFrames) goAway(last uint32, code http2.ErrCode, reason string) {
	_ = o.frames().WriteGoAway(last, code, []byte(reason))
}
