package proxy

import (
	"context"
	"fmt"
	"io"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// busy is more reads than it takes for a pump to change how it waits.
const busy = 32

// eachState runs a test on connections whose pumps are in each of their states.
func eachState(t *testing.T, test func(*testing.T, *wire)) {
	for name, prepare := range map[string]func(*wire){
		"fresh": func(*wire) {},
		"busy HTTP": func(w *wire) {
			for range busy {
				w.roundTrip()
			}
		},
		"busy relay": func(w *wire) {
			for range busy {
				w.ask("\x00")
				w.tell("\x00")
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			w := newFixture(t).connect()
			prepare(w)
			test(t, w)
		})
	}
}

func TestClientHalfCloses(t *testing.T) {
	eachState(t, func(_ *testing.T, w *wire) {
		w.client.send(get("/"))
		_ = w.client.CloseWrite()
		w.server.want(get("/"))
		w.server.wantEOF()
		w.tell("HTTP/1.1 200 OK\r\n\r\n" + noise(1<<20))
		_ = w.server.Close()
		w.client.wantEOF()
		w.wantServed()
	})
}

func TestServerHalfCloses(t *testing.T) {
	eachState(t, func(_ *testing.T, w *wire) {
		w.ask(post("/", 4))
		w.server.send(okReply)
		_ = w.server.CloseWrite()
		w.client.want(okReply)
		w.client.wantEOF()
		w.ask("body")
		_ = w.client.Close()
		w.server.wantEOF()
		w.wantServed()
	})
}

func TestResetFollowsTheLastBytes(t *testing.T) {
	eachState(t, func(_ *testing.T, w *wire) {
		w.ask(get("/"))
		w.server.send(okReply)
		w.server.reset()
		w.client.want(okReply)
		w.client.wantReset()
		w.wantServed()
	})
	eachState(t, func(_ *testing.T, w *wire) {
		w.client.send(get("/"))
		w.client.reset()
		w.server.want(get("/"))
		w.server.wantReset()
		w.wantServed()
	})
}

func TestEarlyAnswerSurvivesTheReset(t *testing.T) {
	w := newFixture(t).connect()
	w.ask(post("/", 1<<40))
	go flood(w.client, "x")
	w.server.want("x")
	w.server.send("HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n")
	_ = w.server.Close()
	w.client.wantStatus(413)
	w.wantServed()
}

// flood writes until the connection fails, or 1 GiB.
func flood(p *party, s string) {
	block := strings.Repeat(s, 1+(64<<10)/len(s))
	for range 16 << 10 {
		if _, err := io.WriteString(p, block); err != nil {
			return
		}
	}
}

// untilStalled waits until the way from the client to the server is full.
func (f *fixture) untilStalled(w *wire) {
	f.t.Helper()
	full := func(fd int) bool {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLOUT}}, 0)
		return n == 0 && err == nil
	}
	f.until("writes stall", func() bool { return holdsFor(w.upstream, full) && holdsFor(w.client, full) })
}

// Whatever the pumps are waiting for, they notice that the client is gone.
func TestClientGoneEndsEveryWait(t *testing.T) {
	waits := map[string]func(*fixture, *wire){
		"idle": func(_ *fixture, w *wire) { w.roundTrip() },
		"half-closed": func(_ *fixture, w *wire) {
			_ = w.client.CloseWrite()
			w.server.wantEOF()
		},
		"refusal awaits its turn": func(f *fixture, w *wire) {
			w.client.send(get("/") + get("/no"))
			f.until("refused", func() bool { return f.stats().Refused == 1 })
		},
		"lingering": func(_ *fixture, w *wire) {
			w.client.send(post("/no", 1<<30))
			w.client.wantLast(429)
		},
		"server never reads": func(f *fixture, w *wire) {
			go flood(w.client, "\x00")
			f.untilStalled(w)
		},
	}
	ends := map[string]func(*fixture, *wire){
		"reset":       func(_ *fixture, w *wire) { w.client.reset() },
		"closed here": func(_ *fixture, w *wire) { _ = w.accepted.Close() },
		"drain expired": func(f *fixture, _ *wire) {
			ctx, cancel := context.WithCancel(context.Background())
			cancel()
			f.proxy.Drain(ctx)
		},
	}
	for waitName, wait := range waits {
		for endName, end := range ends {
			t.Run(fmt.Sprint(waitName, "/", endName), func(t *testing.T) {
				f := newFixture(t)
				w := f.connect()
				wait(f, w)
				end(f, w)
				w.wantServed()
			})
		}
	}
}
