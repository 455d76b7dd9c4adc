//go:build platform

package platform

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"

	"egress-guard/tests/rig"
)

// wantAllServed has so many users send the errand at once, and checks that none
// of its calls fails.
func wantAllServed(t *testing.T, p *Platform, users int, function string, header func() http.Header, errand Errand) {
	t.Helper()
	var all sync.WaitGroup
	defer all.Wait()
	for range users {
		user := p.User()
		all.Go(func() {
			if outcome, err := user.Send(function, header(), errand); err != nil || outcome.Passed() != errand.Calls {
				t.Errorf("a user of %s: %v, %v", function, outcome, err)
			}
		})
	}
}

func TestHonestTrafficPassesUnderTheStarter(t *testing.T) {
	t.Parallel()
	starter, _ := initPolicy(t)
	p := Start(t, Config{Policy: starter, Functions: errands("shop", "stock")})
	thirdParty := p.network.Remote()
	thirdParty.ServeHTTPS(443, p.issuer.Issue(thirdParty.IP.String()), nil, "http/1.1")
	// These are on the gateway's host, so the starter's rule matches their URLs.
	p.gateway.Serve(4318, nil)
	postgres := &tls.Config{Certificates: []tls.Certificate{p.issuer.Issue(gatewayName)}, NextProtos: []string{"postgresql"}}
	p.gateway.ServeTCP(6543, func(conn *net.TCPConn) { _, _ = io.Copy(io.Discard, tls.Server(conn, postgres)) })
	proxy := serveForwardProxy(p)
	underSentry := func() http.Header {
		return http.Header{"Sentry-Trace": {string(rig.NewTrace()) + "-00f067aa0ba902b7-1"}}
	}
	stock := urlOf(HTTP, "stock")

	for _, c := range []struct {
		name    string
		users   int
		header  func() http.Header
		errand  Errand
		charged int
	}{
		{"the function drops each user's trace", 100, inNewTrace, Errand{URL: stock, Calls: 1}, 100},
		{"a new connection to a third party", 100, inNewTrace, Errand{URL: "https://" + thirdParty.IP.String(), Calls: 1, Unpooled: true}, 0},
		{"a wide fan-out in one trace", 1, inNewTrace, Errand{URL: stock, Calls: 50, PassOn: []string{"traceparent"}}, 50},
		{"a wide fan-out with no trace", 1, noTrace, Errand{URL: stock, Calls: 50}, 50},
		{"logs through OTLP", 1, noTrace, Errand{URL: string(HTTP) + ":4318/v1/logs", Calls: 96, InTurn: true}, 0},
		{"only sentry-trace", 100, underSentry, Errand{URL: stock, Calls: 1, PassOn: []string{"sentry-trace"}}, 100},
		{"HTTPS through a forward proxy", 1, noTrace, Errand{URL: urlOf(HTTPS, "stock"), Calls: 40, Unpooled: true, Proxy: proxy}, 40},
		{"Postgres with direct TLS", 1, noTrace, Errand{URL: string(HTTPS) + ":6543", Calls: 60, ALPN: "postgresql"}, 0},
	} {
		t.Run(c.name, func(t *testing.T) {
			p := p.For(t)
			charged := func() int { return p.Metric("egress_guard_requests_total", "decision=allowed") }
			before := charged()
			wantAllServed(t, p, c.users, "shop", c.header, c.errand)
			rig.Equal(t, "calls that were charged", charged()-before, c.charged)
		})
	}
}

func TestSlowWorkAndOpenConnectionsAreNoWaitingCalls(t *testing.T) {
	t.Parallel()
	const places, many = 5, 12
	p := Start(t, Config{
		Policy:    fmt.Sprintf("cgroup: %s\nrules: [{matches: '//gateway', ttl: 60, budget: {local: 99, global: 99, concurrent: %d}}]", Cgroup("*"), places),
		Functions: errands("shop", "stock"),
	})
	unread := Errand{URL: urlOf(HTTPS, "stock"), Calls: many, Unpooled: true}

	t.Log("One request opens many unread connections at once.")
	wantAllServed(t, p, 1, "shop", noTrace, unread)

	t.Log("Many requests wait for a third party, while another opens such connections in turn.")
	var waiting atomic.Int64
	answer, stop := context.WithCancel(t.Context())
	slow := p.network.Remote().Serve(80, http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		waiting.Add(1)
		<-answer.Done()
	}))
	var users sync.WaitGroup
	defer users.Wait()
	defer stop()
	users.Go(func() { wantAllServed(t, p, many, "shop", noTrace, Errand{URL: slow.URL, Calls: 1}) })
	rig.Await(t, "requests that wait", waiting.Load, many)
	unread.InTurn = true
	wantAllServed(t, p, 1, "shop", noTrace, unread)
}

// serveForwardProxy returns the URL of a proxy whose tunnels all lead to the gateway.
func serveForwardProxy(p *Platform) string {
	host := p.network.Remote()
	return host.Serve(3128, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		gateway, err := host.DialContext(r.Context(), "tcp", p.gateway.Addr(443))
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadGateway)
			return
		}
		defer gateway.Close()
		client, _, err := http.NewResponseController(w).Hijack()
		if err != nil {
			return
		}
		defer client.Close()
		_, _ = io.WriteString(client, "HTTP/1.1 200 OK\r\n\r\n")
		go func() { _, _ = io.Copy(client, gateway) }()
		_, _ = io.Copy(gateway, client)
	})).URL
}

func TestOneTenantOfAProcessLoopsAndTheOtherIsServed(t *testing.T) {
	t.Parallel()
	starter, budget := initPolicy(t)
	p := Start(t, Config{Policy: starter + "    per: {header: x-tenant}\n", Functions: errands("runtime")})
	tenant := func(name string) http.Header { return http.Header{"X-Tenant": {name}} }
	update := Errand{URL: databaseURL, Calls: 1, PassOn: []string{"x-tenant"}}

	loop := startDatabase(p).loop(t, "runtime", tenant("careless"), update)
	wantEndAtWindow(t, loop, "global", budget.Global)
	rig.Equal(t, "the function in the refusal", loop.Failed()[0].Refusal().Function, Cgroup("runtime")+"/careless")

	update.URL = urlOf(HTTP, "runtime")
	wantAllServed(t, p, 5, "runtime", func() http.Header { return tenant("careful") }, update)
}
