package rig

import (
	"context"
	"io"
	"log"
	"net"
	"net/http"
	"sync/atomic"
)

// Server is an HTTP server inside the test's process.
type Server struct {
	// Addr and Addr6 are host:port. URL and URL6 have no trailing slash.
	Addr, Addr6, URL, URL6 string

	requests atomic.Int64
}

// Requests returns how many requests have reached the server.
func (s *Server) Requests() int { return int(s.requests.Load()) }

// Serve serves HTTP on all of the host's addresses. A nil handler answers 200,
// with the client's IP address as the body.
func (h *Host) Serve(port int, handler http.Handler) *Server {
	h.t.Helper()
	return h.serve(h.Listen(port), handler)
}

func (h *Host) serve(listener net.Listener, handler http.Handler) *Server {
	port := listener.Addr().(*net.TCPAddr).Port
	s := &Server{Addr: h.Addr(port), Addr6: h.Addr6(port)}
	s.URL, s.URL6 = "http://"+s.Addr, "http://"+s.Addr6
	if handler == nil {
		handler = http.HandlerFunc(tellAddress)
	}
	server := &http.Server{
		ErrorLog: log.New(io.Discard, "", 0),
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			s.requests.Add(1)
			handler.ServeHTTP(w, r)
		}),
	}
	go func() { _ = server.Serve(listener) }()
	h.t.Cleanup(func() { _ = server.Close() })
	return s
}

func tellAddress(w http.ResponseWriter, r *http.Request) {
	ip, _, _ := net.SplitHostPort(r.RemoteAddr)
	_, _ = io.WriteString(w, ip)
}

// ServeTCP calls handle in a goroutine for each connection to the port, and
// closes the connection when handle returns. It returns the IPv4 host:port.
func (h *Host) ServeTCP(port int, handle func(*net.TCPConn)) string {
	h.t.Helper()
	listener := h.Listen(port)
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				defer context.AfterFunc(h.t.Context(), func() { _ = conn.Close() })()
				handle(conn.(*net.TCPConn))
			}()
		}
	}()
	return h.Addr(listener.Addr().(*net.TCPAddr).Port)
}
