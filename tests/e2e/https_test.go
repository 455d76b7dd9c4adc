package e2e

import (
	"context"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"egress-guard/tests/pki"
	"egress-guard/tests/rig"
)

// httpsNode is a node whose functions inspect *.fn.test, with two requests a trace.
type httpsNode struct {
	*rig.Node
	*rig.Inspection
	remote   *rig.Host
	function *rig.Function
	agent    *rig.Agent
}

const inspectedHost = "api.fn.test"

func newHTTPSNode(t *testing.T) *httpsNode {
	node := rig.NewNode(t)
	n := &httpsNode{Node: node, Inspection: node.Inspect("*.fn.test"), remote: node.Remote(), function: node.Function("/fn/a")}
	n.Policy("all.yaml", rig.Policy("", "/fn/*", twoEach, n.Line))
	n.agent = n.Start(n.Flags...)
	return n
}

// wantTwoPass checks that a new trace gets two requests, and then a refusal.
func wantTwoPass(t *testing.T, client *http.Client, url string) {
	t.Helper()
	trace := rig.NewTrace()
	for _, want := range []int{http.StatusOK, http.StatusOK, http.StatusTooManyRequests} {
		reply, err := rig.Fetch(client, url, trace)
		rig.Check(t, err)
		rig.Equal(t, "status", reply.Status, want)
		if want == http.StatusTooManyRequests {
			rig.Refused(t, reply)
		}
	}
}

func TestUninspectedHTTPSIsChargedByConnection(t *testing.T) {
	t.Parallel()
	n := newHTTPSNode(t)
	api := n.remote.ServeHTTPS(443, n.Issue("other.test"), nil)
	call := func() (err error) {
		client := n.function.Client()
		client.Transport.(*http.Transport).TLSClientConfig = &tls.Config{ServerName: "other.test", RootCAs: n.Pool}
		for trace, i := rig.NewTrace(), 0; i < 5 && err == nil; i++ {
			_, err = rig.Fetch(client, api.URL, trace)
		}
		return err
	}

	rig.Check(t, call())
	rig.Check(t, call())
	if err := call(); err == nil || !strings.Contains(err.Error(), "access denied") {
		t.Errorf("the third connection met %v", err)
	}

	rig.Equal(t, "requests served", api.Requests(), 10)
	rig.Equal(t, "allowed", n.agent.Requests("/fn/a", "allowed"), 2)
	rig.Equal(t, "connections", n.agent.Metric("egress_guard_connections_total", "protocol=tls"), 3)
}

func TestInspectedHTTPSIsChargedByRequest(t *testing.T) {
	t.Parallel()
	n := newHTTPSNode(t)
	for i, protocol := range []string{"http/1.1", "h2"} {
		api := n.remote.ServeHTTPS(443+i, n.Issue(inspectedHost), nil, protocol)
		client := n.Client(n.function, inspectedHost)
		wantTwoPass(t, client, api.URL)
		wantTwoPass(t, client, api.URL)
		wantTwoPass(t, n.Client(n.Container("/fn/in-"+protocol[:2]), inspectedHost), api.URL6)
		rig.Equal(t, "requests served", api.Requests(), 6)
	}
	for _, protocol := range []string{"protocol=https1", "protocol=https2"} {
		rig.Equal(t, protocol, n.agent.Metric("egress_guard_connections_total", "function=/fn/a", protocol), 1)
	}
}

func TestABadUpstreamCertificateGetsNoRequest(t *testing.T) {
	t.Parallel()
	n := newHTTPSNode(t)
	for i, cert := range []tls.Certificate{
		n.Issue("wrong.fn.test"),
		n.IssueUntil(time.Now().Add(-time.Hour), inspectedHost),
		pki.New(t).Issue(inspectedHost),
		pki.Load(t, filepath.Join(n.CADir, "ca.key")).Issue(inspectedHost), // the guard's own CA is no root for upstreams
	} {
		api := n.remote.ServeHTTPS(443+i, cert, nil, "h2", "http/1.1")
		client := n.Client(n.function, inspectedHost)
		client.Transport.(*http.Transport).TLSClientConfig.InsecureSkipVerify = true // so that only the guard can object

		if _, err := rig.Fetch(client, api.URL, rig.NewTrace()); err == nil || !strings.Contains(err.Error(), "bad certificate") {
			t.Errorf("certificate %d: the call met %v", i, err)
		}
		rig.Equal(t, "requests served", api.Requests(), 0)
	}
	n.agent.AwaitOutput("--upstream-ca")
}

func TestARotatedCAIsPutInForce(t *testing.T) {
	t.Parallel()
	n := newHTTPSNode(t)
	api := n.remote.ServeHTTPS(443, n.Issue(inspectedHost), nil, "h2")
	open := n.Client(n.function, inspectedHost)
	wantTwoPass(t, open, api.URL)

	next := n.Inspect("*.fn.test")
	for _, name := range []string{"ca.key", "ca.crt"} {
		rig.Check(t, os.Rename(filepath.Join(next.CADir, name), filepath.Join(n.CADir, name)))
	}
	n.agent.AwaitOutput("reloaded the CA")

	wantTwoPass(t, n.Client(n.function, inspectedHost), api.URL)
	wantTwoPass(t, open, api.URL)
}

func TestInspectingWhatTheCACannotSignIsAnError(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach, "tls: {inspect: [bank.test]}"))
	wantFailure(t, node.TryCLI(append([]string{"run"}, node.Inspect("fn.test").Flags...)...), `a\.yaml.*cannot sign for "bank\.test"`)
	wantFailure(t, node.TryCLI("run"), `a\.yaml.*--ca-dir`)
}

func TestAnHTTP2StreamOutlivesAnUpgrade(t *testing.T) {
	t.Parallel()
	n := newHTTPSNode(t)
	finish := make(chan struct{})
	api := n.remote.ServeHTTPS(443, n.Issue(inspectedHost), http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/stream" {
			w.(http.Flusher).Flush()
			select {
			case <-finish:
				io.WriteString(w, "the end")
			case <-r.Context().Done():
			}
		}
	}), "h2")
	client := n.Client(n.function, inspectedHost)
	var dials atomic.Int32
	client.Transport.(*http.Transport).DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
		dials.Add(1)
		return n.function.DialContext(ctx, network, address)
	}
	stream, err := client.Get(api.URL + "/stream")
	rig.Check(t, err)
	defer stream.Body.Close()

	// Both agents now cut unread connections. Neither finds this one's name, because the test has its socket.
	n.Policy("all.yaml", rig.Policy("", "/fn/*", "local: 2, global: 0", n.Line))
	rig.Eventually(t, "the policy is in force", func() bool { return strings.Contains(n.agent.Logs(), "policies reloaded") })
	n.Launch(n.Flags...)
	rig.Eventually(t, "the client moves to the successor", func() bool {
		wantTwoPass(t, client, api.URL)
		return dials.Load() == 2
	})
	close(finish)

	body, err := io.ReadAll(stream.Body)
	rig.Check(t, err)
	rig.Equal(t, "the stream's body", string(body), "the end")
	n.agent.Success()
}
