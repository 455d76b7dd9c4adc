package demo

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"strconv"
	"time"
)

// call is one request from a function to the other, and how it was answered.
type call struct {
	From, To string
	Status   int
	Detail   string
}

// A Role is what one of the demo's processes is told.
type Role struct {
	Name, Peer            string
	PeerAddr, GatewayAddr string
	// Roots is a file of the certificates to trust.
	Roots string
}

// Function is the body of one of the demo's two processes. It listens on port 80,
// says so on descriptor 3, and answers each request by calling its peer.
// It knows nothing of the guard: it only passes traceparent on.
func Function(ctx context.Context, role Role) error {
	signal := os.NewFile(3, "signal")
	if info, err := signal.Stat(); err != nil || info.Mode()&os.ModeNamedPipe == 0 {
		return errors.New("only 'egress-guard demo' starts this command")
	}
	listener, err := net.ListenTCP("tcp4", &net.TCPAddr{Port: 80})
	if err != nil {
		return err
	}
	if _, err := signal.WriteString("\n"); err != nil {
		return err
	}
	plain := &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	secure, err := gatewayClient(role)
	if err != nil {
		return err
	}

	server := &http.Server{ReadHeaderTimeout: time.Minute}
	server.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var calls loop
		if depth, _ := strconv.Atoi(r.FormValue("depth")); depth < cutoff {
			client, url := plain, fmt.Sprintf("http://%s/?depth=%d", role.PeerAddr, depth+1)
			if r.FormValue("scheme") == "https" {
				client, url = secure, fmt.Sprintf("https://%s/%s?scheme=https&depth=%d", gatewayName, role.Peer, depth+1)
			}
			answer, err := get(r.Context(), client, url, r.Header.Get("traceparent"))
			if err != nil {
				answer = reply{status: http.StatusBadGateway, Detail: err.Error()}
			}
			calls = append(loop{{role.Name, role.Peer, answer.status, answer.Detail}}, answer.Calls...)
		}
		_ = json.NewEncoder(w).Encode(reply{Calls: calls})
	})
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	return server.Serve(listener)
}

// gatewayClient sends all its calls on one HTTP/2 connection.
func gatewayClient(role Role) (*http.Client, error) {
	certs, err := os.ReadFile(role.Roots)
	if err != nil {
		return nil, err
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(certs)
	return &http.Client{Transport: &http.Transport{
		ForceAttemptHTTP2: true,
		TLSClientConfig:   &tls.Config{RootCAs: roots},
		DialContext: func(ctx context.Context, network, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, network, role.GatewayAddr)
		},
	}}, nil
}

// reply is a function's answer, with the calls that the request set off, or the
// guard's, with its reason.
type reply struct {
	Calls  loop   `json:"calls"`
	Detail string `json:"detail,omitempty"`
	status int
}

func get(ctx context.Context, client *http.Client, url, traceparent string) (reply, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return reply{}, err
	}
	request.Header.Set("traceparent", traceparent)
	response, err := client.Do(request)
	if err != nil {
		return reply{}, err
	}
	defer response.Body.Close()
	answer := reply{status: response.StatusCode}
	err = json.NewDecoder(response.Body).Decode(&answer)
	return answer, err
}
