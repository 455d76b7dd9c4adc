// Package admin is how the agent is asked about itself.
//
// It has two surfaces. The metrics address is open to whoever can reach it, and
// so shows no URL and no trace id. The socket in the state directory is for root
// alone, and answers the commands in JSON over HTTP.
package admin

import (
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
)

// Socket is the name of the socket in the state directory.
const Socket = "agent.sock"

// Agent is what 'status' asks.
type Agent interface {
	Status() Status
}

// ServeMetrics serves /metrics, /healthz and /readyz until the server is closed.
// The two probes fail with the errors of healthy and ready.
func ServeMetrics(listener net.Listener, metrics prometheus.Gatherer, healthy, ready func() error) *Server {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(metrics, promhttp.HandlerOpts{MaxRequestsInFlight: 8}))
	mux.Handle("GET /healthz", probe(healthy))
	mux.Handle("GET /readyz", probe(ready))
	return serve(listener, mux)
}

func probe(check func() error) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		if err := check(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	}
}

// ServeCommands answers a [Client] until the server is closed.
func ServeCommands(listener net.Listener, agent Agent, traces Traces, orders Orders) *Server {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /status", func(w http.ResponseWriter, _ *http.Request) { reply(w, agent.Status()) })
	handleTraces(mux, traces)
	handleOrders(mux, orders)
	return serve(listener, mux)
}

func reply(w http.ResponseWriter, value any) {
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(value) // the client has left
}

// closeTimeout bounds the wait for requests when a server closes.
const closeTimeout = time.Second

// A Server serves one of the two surfaces.
type Server struct {
	http     http.Server
	listener net.Listener
	// busy counts the accept loop and the open connections.
	busy sync.WaitGroup
}

func serve(listener net.Listener, handler http.Handler) *Server {
	s := &Server{listener: listener}
	s.http = http.Server{
		Handler:        handler,
		ReadTimeout:    10 * time.Second,
		WriteTimeout:   time.Minute,
		IdleTimeout:    2 * time.Minute,
		MaxHeaderBytes: 16 << 10,
		ConnState: func(_ net.Conn, state http.ConnState) {
			switch state {
			case http.StateNew:
				s.busy.Add(1)
			case http.StateClosed:
				s.busy.Done()
			}
		},
	}
	s.busy.Go(func() { _ = s.http.Serve(listener) }) // it retries what can pass, and otherwise ends when closed
	return s
}

// Close stops accepting, and answers the connections that it has accepted.
// http.Server.Shutdown would drop one whose request it has yet to read, and so
// fail a probe during an upgrade. Closing a nil or closed Server does nothing.
func (s *Server) Close() {
	if s == nil {
		return
	}
	_ = s.listener.Close()
	s.http.SetKeepAlivesEnabled(false)
	done := make(chan struct{})
	go func() {
		s.busy.Wait()
		close(done)
	}()
	select {
	case <-done:
	case <-time.After(closeTimeout):
		_ = s.http.Close()
	}
}

// Wait returns once no handler of a closed Server runs. Close alone gives up on
// one that is slow.
func (s *Server) Wait() {
	if s != nil {
		s.busy.Wait()
	}
}
