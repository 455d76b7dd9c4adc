package http2

import (
	"bytes"
	"errors"
	"io"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
)

// recording is a Conn that plays its input, and keeps its output.
type recording struct {
	io.Reader
	out bytes.Buffer
}

func (r *recording) Write(b []byte) (int, error)    { return r.out.Write(b) }
func (*recording) CloseWrite() error                { return nil }
func (*recording) SetReadDeadline(time.Time) error  { return nil }
func (*recording) SetWriteDeadline(time.Time) error { return nil }

// FuzzRelay checks that, whatever either peer sends, the relay ends, gives its
// memory back, and shows the server no request that the guard did not allow.
func FuzzRelay(f *testing.F) {
	var requests, responses bytes.Buffer
	client, server := newPeer(nil, nil), newPeer(nil, nil)
	client.Framer, server.Framer = http2.NewFramer(&requests, nil), http2.NewFramer(&responses, nil)
	client.WriteSettings(http2.Setting{ID: http2.SettingHeaderTableSize, Val: 100})
	client.headers(1, true, ":path=/a", traceparent)
	client.headers(3, false, ":path=/no", "x=y")
	client.WriteData(3, true, []byte("body"))
	client.WriteWindowUpdate(0, 1000)
	client.WriteHeaders(http2.HeadersFrameParam{StreamID: 5, BlockFragment: client.encode(":path=/a"), PadLength: 2})
	client.WriteContinuation(5, true, client.encode("x=y"))
	client.WriteRSTStream(5, http2.ErrCodeCancel)
	client.headers(7, false, ":path=/no", "content-type=application/grpc")
	server.WriteSettings(http2.Setting{ID: http2.SettingMaxFrameSize, Val: 1 << 20})
	server.headers(1, false, ":status=200")
	server.WritePushPromise(http2.PushPromiseParam{StreamID: 1, PromiseID: 2, EndHeaders: true})
	server.WriteData(1, true, []byte("body"))
	server.WriteGoAway(7, http2.ErrCodeNo, nil)
	f.Add(requests.Bytes(), responses.Bytes(), false)
	f.Add(requests.Bytes(), responses.Bytes(), true)

	f.Fuzz(func(t *testing.T, requests, responses []byte, trickle bool) {
		client := &recording{Reader: io.MultiReader(strings.NewReader(http2.ClientPreface), bytes.NewReader(requests))}
		if trickle {
			client.Reader = iotest.OneByteReader(client.Reader)
		}
		// The server stays silent after its input, until the client has had its say.
		clientDone := make(chan struct{})
		server := &halfClosing{recording{Reader: io.MultiReader(bytes.NewReader(responses), eofAfter(clientDone))}, clientDone}
		if !endsBetweenBlocks(responses) {
			server.Reader = bytes.NewReader(responses)
		}
		guard := newGuard()
		New(client, server, guard, false).Run()
		if n := guard.reserved.Load(); n != 0 {
			t.Errorf("%d bytes stay reserved", n)
		}

		var allowed []string
		for _, r := range guard.charged {
			if r.Path != "" && !strings.HasPrefix(r.Path, "/no") {
				allowed = append(allowed, r.Path)
			}
		}
		if seen := pathsSeen(t, server.out.Bytes()); !slices.Equal(seen, allowed) {
			t.Errorf("the server saw %q, and the guard allowed %q", seen, allowed)
		}
	})
}

type halfClosing struct {
	recording
	closed chan struct{}
}

func (h *halfClosing) CloseWrite() error { close(h.closed); return nil }

type eofAfter chan struct{}

func (c eofAfter) Read([]byte) (int, error) { <-c; return 0, io.EOF }

// endsBetweenBlocks reports whether a refusal could follow a server's frames.
func endsBetweenBlocks(wire []byte) bool {
	framer := http2.NewFramer(nil, bytes.NewReader(wire))
	for ok, first := false, true; ; first = false {
		f, err := framer.ReadFrame()
		if err != nil {
			return ok && errors.Is(err, io.EOF)
		}
		if first && f.Header().Type != http2.FrameSettings {
			return false
		}
		if block, isBlock := f.(interface{ HeadersEnded() bool }); isBlock && !block.HeadersEnded() {
			return false
		}
		ok = true
	}
}

// pathsSeen reads wire as the most lenient server would.
func pathsSeen(t *testing.T, wire []byte) (paths []string) {
	var path string
	decoder := hpack.NewDecoder(maxTableSize, func(f hpack.HeaderField) {
		if f.Name == ":path" {
			path = f.Value
		}
	})
	r := bytes.NewReader(bytes.TrimPrefix(wire, []byte(http2.ClientPreface)))
	framer := http2.NewFramer(nil, r)
	for r.Len() > 0 {
		f, _ := framer.ReadFrame()
		block, ok := f.(interface {
			HeaderBlockFragment() []byte
			HeadersEnded() bool
		})
		if !ok {
			continue
		}
		if _, err := decoder.Write(block.HeaderBlockFragment()); err != nil {
			t.Fatalf("the server cannot decode a block: %v", err)
		}
		if block.HeadersEnded() {
			decoder.Close()
			if path != "" {
				paths, path = append(paths, path), ""
			}
		}
	}
	return paths
}
