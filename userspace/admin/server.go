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
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"egress-guard/userspace/chain"
)

// Socket is the name of the socket in the state directory.
const Socket = "agent.sock"

// Agent is what the commands ask.
type Agent interface {
	Status() Status
}

// ServeMetrics serves /metrics, /healthz and /readyz until the server is closed.
// ready returns nil while the policies are really in force.
func ServeMetrics(listener net.Listener, metrics prometheus.Gatherer, ready func() error) *http.Server {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(metrics, promhttp.HandlerOpts{MaxRequestsInFlight: 8}))
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") })
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if err := ready(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	})
	return serve(listener, mux)
}

// ServeCommands answers a [Client] until the server is closed.
func ServeCommands(listener net.Listener, agent Agent, chains *chain.Recorder) *http.Server {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /status", func(w http.ResponseWriter, _ *http.Request) { reply(w, agent.Status()) })
	handleTraces(mux, chains)
	return serve(listener, mux)
}

func reply(w http.ResponseWriter, value any) {
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(value) // the client has left
}

func serve(listener net.Listener, handler http.Handler) *http.Server {
	server := &http.Server{
		Handler:        handler,
		ReadTimeout:    10 * time.Second,
		WriteTimeout:   time.Minute,
		IdleTimeout:    2 * time.Minute,
		MaxHeaderBytes: 16 << 10,
	}
	go server.Serve(listener) //nolint:errcheck // it retries what can pass, and otherwise ends when closed
	return server
}
