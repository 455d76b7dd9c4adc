package proxy

import (
	"context"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

const lastReply = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: close\r\n\r\nok"

func (f *fixture) startDrain(ctx context.Context) (drained chan struct{}) {
	drained = make(chan struct{})
	go func() {
		defer close(drained)
		f.proxy.Drain(ctx)
	}()
	<-f.proxy.draining
	return drained
}

// tellLast sends okReply, which must reach the client as the connection's last response.
func (w *wire) tellLast() {
	w.client.t.Helper()
	w.server.send(okReply)
	w.client.want(lastReply)
	w.client.wantEOF()
	w.server.wantEOF()
}

func TestDrainEndsConnectionsBetweenRequests(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	idle, pooled, busy, uploading := f.connect(), f.connect(), f.connect(), f.connect()
	idle.roundTrip()
	pooled.roundTrip()
	busy.ask(get("/"))
	busy.tell(okReply[:20])
	uploading.ask(post("/", 2) + "a")
	drained := f.startDrain(t.Context())

	pooled.ask(get("/"))
	pooled.tellLast()

	fresh := f.connect()
	fresh.ask(get("/"))
	fresh.tellLast()

	// It is too late to change this head, so the next response is the last.
	busy.tell(okReply[20:])
	busy.ask(get("/"))
	busy.tellLast()

	uploading.ask("b")
	uploading.tellLast()

	idle.client.wantEOF()
	idle.server.wantEOF()
	<-drained
	f.wantCharged(7, 0)
}

func TestDrainMarksOnlyTheLastFinalHead(t *testing.T) {
	f := newFixture(t)
	f.startDrain(t.Context())
	w := f.connect()
	w.ask(get("/") + get("/"))
	w.tell(okReply + "HTTP/1.1 100 Continue\r\n\r\n")
	for _, b := range "HTTP/1.1 200 OK\r\nConnection: keep-alive\r\nContent-Length: 2\r\nKeep-Alive: timeout=5\r\n\r\no" {
		w.server.send(string(b))
		f.untilRead(w.upstream)
	}
	w.client.want(strings.TrimSuffix(lastReply, "k"))

	w.client.send(get("/late"))
	f.untilRead(w.accepted)
	w.tell("k")
	w.client.wantEOF()
	w.server.wantEOF()
	f.wantCharged(2, 0)
}

func TestDrainLeavesOtherBytesAlone(t *testing.T) {
	f := newFixture(t)
	f.startDrain(t.Context())
	w := f.connect()
	w.ask("GET / HTTP/1.1\r\nHost: h\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
	w.tell("HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\n\r\n")
	w.ask("\x81")

	w = f.connect()
	w.ask(get("/"))
	w.server.send(okReply[:20])
	_ = w.server.Close()
	w.client.want(okReply[:20])
	w.client.wantEOF()

	w = f.resume(Resume{Established: true, Unsure: true})
	w.roundTrip()
	w.ask(get("/"))
	w.tellLast()
}

func TestDrainEndsWithARefusal(t *testing.T) {
	f := newFixture(t)
	f.startDrain(t.Context())
	w := f.resume(Resume{Established: true, Open: onePlain, Decided: refused})
	w.tell(okReply)
	w.client.send(get("/"))
	w.client.wantLast(429)
}

func TestDrainEndsAPipelineThatNeverEmpties(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	w := f.connect()
	w.ask(get("/"))
	f.startDrain(t.Context())
	// Each response is sent once the next request has arrived, or seems held back.
	f.until("a response is the last", func() bool {
		w.client.send(get("/"))
		_ = w.server.SetReadDeadline(time.Now().Add(graceTime))
		_, _ = w.server.in.Discard(len(get("/")))
		w.server.send(okReply)
		resp, _ := w.client.wantStatus(200)
		return resp.Close
	})
	w.client.wantEOF()
}

func TestDrainResetsWhatIsLeft(t *testing.T) {
	f := newFixture(t)
	w := f.connect()
	w.ask("\x00")
	ctx, cancel := context.WithCancel(t.Context())
	drained := f.startDrain(ctx)
	w.tell("still open")
	cancel()
	<-drained
	w.client.wantReset()
	w.server.wantReset()
}

// Over HTTP/1, net/http does not retry a POST that meets a close. Over HTTP/2 it
// moves a request that it has not sent yet to a new connection, as it must.
func TestBusyClientNeverMeetsTheClose(t *testing.T) {
	for name, c := range map[string]struct{ secure, http2 bool }{"http1": {}, "https1": {true, false}, "https2": {true, true}} {
		t.Run(name, func(t *testing.T) {
			const clients, drains = 8, 5
			f := newTLSFixture(t)
			var served, sent atomic.Uint64
			server := httptest.NewUnstartedServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
				_, _ = io.Copy(io.Discard, r.Body)
				served.Add(1)
			}))
			defer server.Close()
			url := "http://a.seen.test/free"
			if server.EnableHTTP2 = c.http2; c.secure {
				url, server.TLS = "https://a.seen.test/free", serving(f.issuer.Issue("a.seen.test"))
				server.StartTLS()
			} else {
				server.Start()
			}

			var mu sync.Mutex
			current := f.proxy
			client := &http.Client{Timeout: patience, Transport: &http.Transport{
				TLSClientConfig: &tls.Config{RootCAs: f.trust}, ForceAttemptHTTP2: c.http2, MaxIdleConnsPerHost: clients, MaxConnsPerHost: clients,
				DialContext: func(context.Context, string, string) (net.Conn, error) {
					mu.Lock()
					defer mu.Unlock()
					upstream, err := net.DialTCP("tcp", nil, server.Listener.Addr().(*net.TCPAddr))
					if err != nil {
						return nil, err
					}
					near, accepted := f.pair()
					go current.Serve(accepted, upstream, netip.MustParseAddrPort("192.0.2.1:443"), f.caller, Resume{})
					return near, nil
				},
			}}
			ctx, stop := context.WithTimeout(t.Context(), patience)
			var running sync.WaitGroup
			for range clients {
				running.Go(func() {
					for ctx.Err() == nil {
						sent.Add(1)
						resp, err := client.Post(url, "text/plain", strings.NewReader("body"))
						if err != nil {
							t.Error(err)
							return
						}
						_ = resp.Body.Close()
					}
				})
			}

			var draining sync.WaitGroup
			for range drains {
				goal := served.Load() + 20*clients
				f.until("the clients are busy", func() bool { return served.Load() > goal || t.Failed() })
				mu.Lock()
				old := current
				current = New(Options{CA: old.ca, UpstreamRoots: old.roots})
				mu.Unlock()
				draining.Go(func() { old.Drain(t.Context()) })
			}
			stop()
			running.Wait()
			client.CloseIdleConnections()
			server.CloseClientConnections()
			draining.Wait()
			current.Drain(t.Context())
			if got := f.stats().Unmatched; got != sent.Load() || served.Load() != got {
				t.Errorf("%d requests were sent, %d counted and %d served", sent.Load(), got, served.Load())
			}
		})
	}
}
