package proxy

import (
	"context"
	"io"
	"testing"

	"golang.org/x/net/http2"
)

const (
	emptySettings = "\x00\x00\x00\x04\x00\x00\x00\x00\x00"
	// getRoot is GET / on stream 1, with no authority.
	getRoot = "\x00\x00\x03\x01\x05\x00\x00\x00\x01\x82\x86\x84"
)

func (f *fixture) connectHTTP2() *wire {
	w := f.connect()
	w.server.send(emptySettings)
	w.ask(http2.ClientPreface + emptySettings + getRoot)
	w.client.want(emptySettings)
	return w
}

func TestHTTP2StreamWithoutAuthorityIsChargedToTheAddress(t *testing.T) {
	f := newFixture(t)
	f.bind(`{key: fn, cgroup: /fn, rules: [{matches: '^http://192\.0\.2\.1:8080/$', ttl: 60, budget: {local: 1, global: 1}}]}`)
	f.connectHTTP2()
	f.wantCharged(1, 0)
}

func TestHTTP2PassesResetsOn(t *testing.T) {
	f := newFixture(t)
	w := f.connectHTTP2()
	w.server.reset()
	w.client.wantReset()

	w = f.connectHTTP2()
	w.client.reset()
	w.server.wantReset()
}

func TestHTTP2EndsWhenAHalfClosedClientIsClosedHere(t *testing.T) {
	w := newFixture(t).connectHTTP2()
	w.client.CloseWrite()
	w.server.wantEOF()
	w.accepted.Close()
	w.wantServed()
}

func TestHTTP2Drains(t *testing.T) {
	f := newFixture(t)
	w := f.connectHTTP2()
	go f.proxy.Drain(context.Background())
	framer := http2.NewFramer(w.client, w.client.in)
	for _, want := range []http2.FrameType{http2.FrameGoAway, http2.FramePing, http2.FrameGoAway} {
		frame, err := framer.ReadFrame()
		if err != nil || frame.Header().Type != want {
			t.Fatalf("got %v, %v; want %v", frame, err, want)
		}
		if ping, ok := frame.(*http2.PingFrame); ok {
			framer.WritePing(true, ping.Data)
		}
	}
	w.tell("\x00\x00\x01\x01\x05\x00\x00\x00\x01\x88") // 200, and the stream ends
	w.client.wantEOF()
	w.client.Close()
	io.Copy(io.Discard, w.server)
	w.wantServed()
}

// curl --head --http2 and Java's client both offer the upgrade with a HEAD request.
func TestHEADCanUpgradeToHTTP2(t *testing.T) {
	const offer = "HEAD / HTTP/1.1\r\nHost: h\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n"
	f := newFixture(t)
	w := f.connect()
	w.ask(offer)
	w.tell("HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n")
	w.ask(offer)
	w.tell("HTTP/1.1 101 Switching Protocols\r\nUpgrade: h2c\r\n\r\n")
	w.ask(http2.ClientPreface + emptySettings + "\x00\x00\x03\x01\x05\x00\x00\x00\x03\x82\x86\x84") // GET / on stream 3
	w.tell(emptySettings)
	f.wantCharged(3, 0)
}
