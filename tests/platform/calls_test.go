//go:build platform

package platform

import (
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"egress-guard/tests/pki"
	"egress-guard/tests/rig"
)

// forwardProxy accepts each CONNECT, and joins it to one server.
func forwardProxy(host *rig.Host, server string) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		upstream, err := host.DialContext(r.Context(), "tcp", server)
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadGateway)
			return
		}
		defer upstream.Close()
		client, _, err := http.NewResponseController(w).Hijack()
		if err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
		defer client.Close()
		_, _ = io.WriteString(client, "HTTP/1.1 200 Connection established\r\n\r\n")
		go func() { _, _ = io.Copy(upstream, client) }()
		_, _ = io.Copy(client, upstream)
	})
}

func TestOnlyCallsAreChargedAndEachOnce(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	node.Policy(policyFile, edgeRuntime)
	agent, remote, issuer := node.Start(), node.Remote(), pki.New(t)
	const name = "api.test"
	certificate := issuer.Issue(name)

	t.Run("HTTPS through a forward proxy", func(t *testing.T) {
		proxy := remote.Serve(3128, forwardProxy(remote, remote.ServeHTTPS(443, certificate, nil).Addr))
		client := node.Container(Cgroup("proxied")).Client()
		transport := client.Transport.(*http.Transport)
		transport.Proxy = http.ProxyURL(&url.URL{Scheme: "http", Host: proxy.Addr})
		transport.TLSClientConfig, transport.DisableKeepAlives = &tls.Config{RootCAs: issuer.Pool}, true

		rig.Equal(t, "calls", passedWith(t, 40, client, "https://"+name), 40)
		rig.Equal(t, "charges", agent.Requests(Cgroup("proxied"), "allowed"), 40)
	})

	t.Run("Postgres with direct TLS", func(t *testing.T) {
		alpn := []string{"postgresql"}
		database := remote.ServeTCP(6543, func(conn *net.TCPConn) {
			_ = tls.Server(conn, &tls.Config{Certificates: []tls.Certificate{certificate}, NextProtos: alpn}).Handshake()
		})
		function := node.Container(Cgroup("database"))
		for range 2 * global {
			conn := tls.Client(function.Dial(database), &tls.Config{ServerName: name, RootCAs: issuer.Pool, NextProtos: alpn})
			rig.Check(t, conn.Handshake())
		}
		rig.Equal(t, "charges", agent.Requests(Cgroup("database"), "allowed"), 0)
	})

	t.Run("OTLP exports", func(t *testing.T) {
		function := node.Container(Cgroup("logger"))
		for _, port := range []int{4317, 4318} {
			rig.Equal(t, "exports", function.Admitted(96, remote.Serve(port, nil).URL+"/v1/logs", rig.Untraced), 96)
		}
	})
}

// Sentry's SDK passes on sentry-trace, and no traceparent.
func TestUsersUnderSentryPassOnceItsHeaderIsListed(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	node.Policy(policyFile, edgeRuntime+"\ntraces: received")
	p := &Platform{t: t, Nodes: []*rig.Node{node}, Agents: []*rig.Agent{node.Start()}}
	api, function := node.Remote().Serve(80, nil), node.Container(Cgroup("a"))
	client := function.Client()
	shop := function.Serve(publicPort, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		call, _ := http.NewRequestWithContext(r.Context(), http.MethodGet, api.URL, nil) // the URL is valid
		call.Header.Set("sentry-trace", r.Header.Get("sentry-trace"))
		response, err := client.Do(call)
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadGateway)
			return
		}
		defer response.Body.Close()
		w.WriteHeader(response.StatusCode)
		_, _ = io.Copy(w, response.Body)
	}))
	user := clientOn(t, node.Remote())
	visit := func(times int) int {
		return passedWith(t, times, user, shop.URL, "sentry-trace", fmt.Sprint(rig.NewTrace(), "-7c51afd529da4a2a-1"))
	}
	users := func() (served int) {
		for range 100 {
			served += visit(1)
		}
		return served
	}

	const advice = "add sentry-trace to the policy's traceHeaders"
	rig.Equal(t, "users served at first", users(), global)
	wantShown(t, p, []string{"status"}, advice)

	p.SetPolicy(edgeRuntime + "\ntraces: received\ntraceHeaders: [sentry-trace]")
	rig.Equal(t, "users served", users(), 100)
	rig.Equal(t, "calls of one trace", visit(local+1), local)
	rig.Equal(t, "the advice is still shown", strings.Contains(node.CLI("status"), advice), false)
	madeUp := getWith(t, client, api.URL, "sentry-trace", fmt.Sprint(rig.NewTrace(), "-7c51afd529da4a2a"))
	rig.Equal(t, "the budget of a trace that never arrived", rig.Refused(t, madeUp).Budget, "global")
}
