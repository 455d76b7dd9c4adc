//go:build platform

package platform

import (
	"fmt"
	"io"
	"net/http"
	"os/exec"
	"strings"
	"testing"

	"egress-guard/tests/rig"
	"egress-guard/userspace/decide"
)

// splitPolicy is for the function "host", with the default budgets for each value.
func splitPolicy(per string, more ...string) string {
	return fmt.Sprintf("key: host\ncgroup: /fn/host\nrules: [{matches: '//[^/]+/(?P<name>[^/]*)', ttl: 3600, budget: {%s}, per: {%s}}]\n%s",
		budgets, per, strings.Join(more, "\n"))
}

// getWith makes a request with further header fields, given as names and values.
func getWith(t *testing.T, client *http.Client, url string, fields ...string) rig.Reply {
	t.Helper()
	request, err := http.NewRequest(http.MethodGet, url, nil)
	rig.Check(t, err)
	for i := 0; i < len(fields); i += 2 {
		request.Header.Set(fields[i], fields[i+1])
	}
	return send(t, client, request)
}

func send(t *testing.T, client *http.Client, request *http.Request) rig.Reply {
	t.Helper()
	response, err := client.Do(request)
	rig.Check(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	rig.Check(t, err)
	return rig.Reply{Status: response.StatusCode, Header: response.Header, Body: string(body)}
}

// passedWith returns how many of count such requests ended in 200.
func passedWith(t *testing.T, count int, client *http.Client, url string, fields ...string) (passed int) {
	t.Helper()
	for range count {
		if getWith(t, client, url, fields...).Status == http.StatusOK {
			passed++
		}
	}
	return passed
}

// clientOn returns a client that makes its connections on a host.
func clientOn(t *testing.T, host *rig.Host) *http.Client {
	client := &http.Client{Timeout: rig.Patience, Transport: &http.Transport{DialContext: host.DialContext}}
	t.Cleanup(client.CloseIdleConnections)
	return client
}

func wantOutput(t *testing.T, what, output, text string) {
	t.Helper()
	if !strings.Contains(output, text) {
		t.Errorf("%s does not show %s:\n%s", what, text, output)
	}
}

func TestOneTenantsLoopCostsAnotherInTheSameProcessNothing(t *testing.T) {
	for _, per := range []string{"header: x-tenant", "baggage: tenant", "group: name"} {
		t.Run(per, func(t *testing.T) {
			t.Parallel()
			node := rig.NewNode(t)
			node.Policy(policyFile, splitPolicy(per))
			agent, host := node.Start(), node.Container("/fn/host")
			deno := exec.Command("deno", "run", "--allow-net", "--no-config", "--no-npm", "testdata/tenants.ts")
			deno.Env = []string{"DENO_NO_UPDATE_CHECK=1", "DENO_DIR=" + t.TempDir()}
			host.Spawn(deno).AwaitOutput("listening")
			user, url := clientOn(t, node.Remote()), "http://"+host.Host.Addr(publicPort)

			loop := Call{Status: http.StatusTooManyRequests, Body: getWith(t, user, url+"/careless/120").Body}
			rig.Equal(t, "the end of the loop", loop.Refusal(), Refusal{Budget: "global", Limit: global, Function: "host/careless"})
			rig.Equal(t, "calls of the loop", agent.Requests("host", "allowed"), global)
			rig.Equal(t, "requests of the other tenant", passedWith(t, global, user, url+"/careful/1"), global)

			agent.AwaitOutput("host/careless")
			wantOutput(t, "top", node.CLI(top...), "host/careless")
			wantOutput(t, "trace", node.CLI("trace", "host/careless"), fmt.Sprintf("global, %d of %d", global+1, global))
		})
	}
}

func TestAFloodOfValuesIsBoundedAndAddsNoSeries(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	node.Policy(policyFile, splitPolicy("header: x-tenant"))
	agent, api := node.Start(), node.Remote().Serve(80, nil)
	client := node.Container("/fn/host").Client()
	rig.Equal(t, "calls before the flood", passedWith(t, global+1, client, api.URL, "x-tenant", "careless"), global)
	rig.Equal(t, "another tenant's call", passedWith(t, 1, client, api.URL, "x-tenant", "careful"), 1)
	series := func() (count int) {
		for name, family := range agent.Metrics() {
			if strings.HasPrefix(name, "egress_guard_") {
				count += len(family.GetMetric())
			}
		}
		return count
	}
	before := series()

	passed := 0
	for i := range decide.MaxValues + 4*global {
		passed += passedWith(t, 1, client, api.URL, "x-tenant", fmt.Sprint("flood-", i))
	}

	rig.Equal(t, "calls of the flood", passed, decide.MaxValues-2+global)
	rig.Equal(t, "series", series(), before)
	rig.Equal(t, "calls of the spent tenant", passedWith(t, 1, client, api.URL, "x-tenant", "careless"), 0)
	rig.Equal(t, "calls of the other", passedWith(t, global, client, api.URL, "x-tenant", "careful"), global-1)
}

func TestValuesAndTraceHeadersAreSharedOverHTTP1AndHTTP2(t *testing.T) {
	t.Parallel()
	p := &Platform{t: t, network: rig.NewNetwork(t)}
	store, policy := p.startStore(), splitPolicy("header: x-tenant", "traceHeaders: [x-b3-traceid]")
	var clients []*http.Client
	for range 2 {
		node := p.network.Node()
		node.Policy(policyFile, policy)
		p.Nodes, p.Agents = append(p.Nodes, node), append(p.Agents, node.Start("--store", store, "--store-timeout", "30s"))
		clients = append(clients, node.Container("/fn/host").Client())
	}
	http1, http2 := clients[0], clients[1]
	var onlyHTTP2, both http.Protocols
	onlyHTTP2.SetUnencryptedHTTP2(true)
	both.SetUnencryptedHTTP2(true)
	both.SetHTTP1(true)
	http2.Transport.(*http.Transport).Protocols = &onlyHTTP2
	remote := p.network.Remote()
	server := &http.Server{Protocols: &both, Handler: http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})}
	listener, url := remote.Listen(80), "http://"+remote.Addr(80)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { _ = server.Close() })

	const tenant = "{a}:\"\t\u009b<b>"
	const name = "host/{a}:\"%09%C2%9B<b>"
	rig.Equal(t, "calls over HTTP/1", passedWith(t, 30, http1, url, "x-tenant", tenant), 30)
	rig.Equal(t, "calls over HTTP/2", passedWith(t, 30, http2, url, "x-tenant", tenant), global-30)
	rig.Equal(t, "who is refused", rig.Refused(t, getWith(t, http2, url, "x-tenant", tenant)).Function, name)

	trace := string(rig.NewTrace())
	traced := []string{"x-tenant", tenant, "x-b3-traceid", trace}
	rig.Equal(t, "traced calls over HTTP/2", passedWith(t, 5, http2, url, traced...), 5)
	rig.Equal(t, "traced calls over HTTP/1", passedWith(t, local, http1, url, traced...), local-5)
	wantOutput(t, "trace", p.Nodes[0].CLI("trace", trace), name)
	rig.Equal(t, "HTTP/2 connections", p.Metric("egress_guard_connections_total", "protocol=http2"), 1)

	p.SetPolicy(policy + "\nmode: observe")
	rig.Equal(t, "observed calls", passedWith(t, global+3, http1, url, "x-tenant", "watched"), global+3)
	rig.Equal(t, "those over budget", p.Agents[0].Requests("host", "would_refuse"), 3)
}
