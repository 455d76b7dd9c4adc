package http2

import (
	"bytes"
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
)

// throughRelay returns a client whose connections reach handler through a relay.
// Both ends have the smallest windows, so that any slip in flow control shows.
func throughRelay(t testing.TB, guard Guard, handler http.HandlerFunc) (client *http.Client, dials *atomic.Int32) {
	protocols := new(http.Protocols)
	protocols.SetUnencryptedHTTP2(true)
	config := &http.HTTP2Config{MaxReceiveBufferPerConnection: 64 << 10, MaxReceiveBufferPerStream: 64 << 10}
	server := httptest.NewUnstartedServer(handler)
	server.Config.Protocols, server.Config.HTTP2 = protocols, config
	server.Start()
	t.Cleanup(server.Close)

	dials = new(atomic.Int32)
	transport := &http.Transport{Protocols: protocols, HTTP2: config, MaxConnsPerHost: 1}
	transport.DialContext = func(context.Context, string, string) (net.Conn, error) {
		dials.Add(1)
		upstream, err := net.Dial("tcp", server.Listener.Addr().String())
		if err != nil {
			return nil, err
		}
		conn, leg := newDuplex()
		go func() {
			defer upstream.Close()
			defer leg.Close()
			New(leg, upstream.(*net.TCPConn), guard, false).Run()
		}()
		return conn, nil
	}
	t.Cleanup(transport.CloseIdleConnections)
	return &http.Client{Transport: transport}, dials
}

func TestRefusedAndAllowedStreamsShareAConnection(t *testing.T) {
	var served atomic.Int32
	client, dials := throughRelay(t, newGuard(), func(w http.ResponseWriter, r *http.Request) {
		served.Add(1)
		body, _ := io.ReadAll(r.Body)
		w.Write(body)
		w.Header().Set(http.TrailerPrefix+"X-Echo", r.Header.Get("X-Echo"))
		w.(http.Flusher).Flush()
	})
	const workers, rounds = 8, 40
	var wg sync.WaitGroup
	for worker := range workers {
		wg.Go(func() {
			for round := range rounds {
				sent, echo := bytes.Repeat([]byte{byte(round)}, round*5000), strconv.Itoa(round%7)
				path, status, want, wantEcho := "/", http.StatusOK, sent, echo
				if (worker+round)%2 == 0 {
					path, status, want, wantEcho = "/no", http.StatusTooManyRequests, []byte(problem), ""
				}
				req, _ := http.NewRequest(http.MethodPost, "http://api.test"+path, bytes.NewReader(sent))
				req.Header.Set("X-Echo", echo)
				resp, err := client.Do(req)
				if err != nil {
					t.Error(err)
					return
				}
				got, err := io.ReadAll(resp.Body)
				resp.Body.Close()
				if err != nil || resp.StatusCode != status || !bytes.Equal(got, want) || resp.Trailer.Get("X-Echo") != wantEcho {
					t.Errorf("%s: status %d, %d bytes, trailers %v, error %v", path, resp.StatusCode, len(got), resp.Trailer, err)
				}
			}
		})
	}
	wg.Wait()
	if served.Load() != workers*rounds/2 || dials.Load() != 1 {
		t.Errorf("%d requests were served on %d connections", served.Load(), dials.Load())
	}
}
