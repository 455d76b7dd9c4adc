package e2e

import (
	"bufio"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"

	"egress-guard/tests/rig"
)

const arrivalBudget = 3

// gatewayWorld is a function that has a pooled HTTPS connection, and a gateway that
// the test plays by hand.
type gatewayWorld struct {
	*testing.T
	node    *rig.Node
	agent   *rig.Agent
	a       *rig.Function
	gateway *rig.Function
	front   *rig.Server
	pool    *http.Client
	https   string
}

func newGatewayWorld(t *testing.T, more ...string) *gatewayWorld {
	t.Parallel()
	w := &gatewayWorld{T: t, node: rig.NewNode(t)}
	w.node.Policy("a.yaml", rig.Policy("", "/fn/*", fmt.Sprintf("local: %d, global: 100", arrivalBudget), more...))
	w.a, w.gateway = w.node.Container("/fn/a"), w.node.Function("/gateway")
	w.agent = w.node.Start()
	w.front = w.a.Serve(80, swallowBody)

	remote := w.node.Remote()
	server := &httptest.Server{Listener: remote.Listen(443), Config: &http.Server{Handler: swallowBody}}
	server.StartTLS()
	t.Cleanup(server.Close)
	w.pool, w.https = w.a.Client(), "https://"+remote.Addr(443)
	config := server.Client().Transport.(*http.Transport).TLSClientConfig
	w.pool.Transport.(*http.Transport).TLSClientConfig = &tls.Config{RootCAs: config.RootCAs, ServerName: "example.com"}
	return w
}

// sentOn returns a trace that the function has received, and may have sent on unread.
func (w *gatewayWorld) sentOn() rig.Trace { return w.sentOnFrom(w.gateway, w.front.URL) }

func (w *gatewayWorld) sentOnFrom(gateway *rig.Function, url string) rig.Trace {
	w.Helper()
	id := rig.NewTrace()
	rig.Equal(w, "the first arrival", gateway.Get(url, id).Status, http.StatusOK)
	_, err := rig.Fetch(w.pool, w.https, id)
	rig.Check(w, err)
	return id
}

func (w *gatewayWorld) spent() rig.Trace {
	w.Helper()
	id := w.sentOn()
	rig.Equal(w, "admitted", w.gateway.Admitted(arrivalBudget, w.front.URL, id), arrivalBudget)
	return id
}

func TestArrivalsAreChargedAndRefused(t *testing.T) {
	w := newGatewayWorld(t)
	neighbour := w.a.Sibling("/neighbour")
	addChain(t, w.a.Host, natPrerouting, append(nftToPort(8080), nftRedirect(80)...))

	for way, c := range map[string]struct {
		from *rig.Function
		url  string
	}{
		"IPv4": {w.gateway, w.front.URL}, "IPv6": {w.gateway, w.front.URL6}, "DNAT": {w.gateway, "http://" + w.a.Host.Addr(8080)},
		"lo": {neighbour, "http://[::1]:80"},
	} {
		id := w.sentOnFrom(c.from, c.url)
		before := w.front.Requests()
		rig.Equal(t, way+": admitted", c.from.Admitted(10, c.url, id), arrivalBudget)
		rig.Equal(t, way+": served", w.front.Requests()-before, arrivalBudget)
		rig.Equal(t, way+": budget", rig.Refused(t, c.from.Get(c.url, id)).Budget, "local")
		rig.Equal(t, way+": untraced", c.from.Admitted(5, c.url, rig.Untraced), 5)
	}

	rig.Equal(t, "status names the host", strings.Contains(w.node.CLI("status", "--json"), "example.com"), true)
}

func TestArrivalsOfEveryShapeAreRefused(t *testing.T) {
	w := newGatewayWorld(t)
	pooled := w.gateway.Open(w.front.Addr)
	pooled.Get("/", rig.Untraced) // nothing is held yet
	spent := w.spent()
	rig.Refused(t, pooled.Get("/", spent))
	rig.Equal(t, "the end of a refused connection", pooled.AwaitEnd(), io.EOF)

	statuses := func(conn net.Conn, parts ...string) (all []int) {
		for _, part := range parts { // like most gateways, it sends all before it reads
			_, err := io.WriteString(conn, part)
			rig.Check(t, err)
		}
		for in := bufio.NewReader(conn); ; {
			if _, err := in.Peek(1); err == io.EOF {
				return all
			}
			response, err := http.ReadResponse(in, nil)
			rig.Check(t, err)
			_, err = io.Copy(io.Discard, response.Body)
			rig.Check(t, err)
			all = append(all, response.StatusCode)
		}
	}
	body := strings.Repeat("x", 8<<20)
	upload := func(id rig.Trace) string {
		return tracedHead(id, fmt.Sprintf("Content-Length: %d\r\n", len(body))) + body
	}
	for _, c := range []struct {
		shape string
		parts []string
		want  string
	}{
		{"a large upload", []string{upload(spent)}, "[429]"},
		{"behind a large upload", []string{upload(rig.NewTrace()), upload(spent)}, "[200 429]"},
		{"a byte at a time", strings.Split(tracedHead(spent, ""), ""), "[429]"},
		{"a long head", []string{tracedHead(spent, "Cookie: "+body[:60_000]+"\r\n")}, "[429]"},
		{"pipelined", []string{strings.Repeat(tracedHead(w.sentOn(), ""), 10)}, "[200 200 200 429]"},
	} {
		before := w.front.Requests()
		rig.Equal(t, c.shape, fmt.Sprint(statuses(w.gateway.Dial(w.front.Addr), c.parts...)), c.want)
		rig.Equal(t, c.shape+": served", w.front.Requests()-before, strings.Count(c.want, "200"))
	}
}

func TestArrivalsAreRefusedBetweenResponsesOnly(t *testing.T) {
	w := newGatewayWorld(t)
	body, resume := strings.Repeat("x", 30_000), make(chan struct{})
	server := w.a.Serve(81, http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/chunked" {
			out.Header().Set("Content-Length", fmt.Sprint(len(body)))
		}
		if r.URL.Path == "/paused" {
			_, _ = io.WriteString(out, body[:10])
			_ = http.NewResponseController(out).Flush()
			select {
			case <-resume:
			case <-r.Context().Done():
			}
			_, _ = io.WriteString(out, body[10:])
		} else {
			_, _ = io.WriteString(out, body)
		}
	}))
	// These responses all begin while nothing is held.
	pool := map[string]net.Conn{}
	readers, responses := map[string]*bufio.Reader{}, map[string]*http.Response{}
	for _, path := range []string{"/sized", "/chunked", "/paused"} {
		pool[path] = w.gateway.Dial(server.Addr)
		_, err := io.WriteString(pool[path], "GET "+path+" HTTP/1.1\r\nHost: a\r\n\r\n")
		rig.Check(t, err)
		readers[path] = bufio.NewReader(pool[path])
		responses[path], err = http.ReadResponse(readers[path], nil)
		rig.Check(t, err)
	}
	spent := w.spent()
	for path, conn := range pool {
		_, err := io.WriteString(conn, tracedHead(spent, ""))
		rig.Check(t, err)
		if path == "/paused" {
			close(resume)
		}
		got, err := io.ReadAll(responses[path].Body)
		rig.Check(t, err)
		rig.Equal(t, path+": the body is whole", string(got) == body, true)
		refusal, err := http.ReadResponse(readers[path], nil)
		rig.Check(t, err)
		rig.Equal(t, path+": the next status", refusal.StatusCode, http.StatusTooManyRequests)
	}
}

func TestAnHTTP2ArrivalIsRefused(t *testing.T) {
	w := newGatewayWorld(t)
	var cleartext http.Protocols
	cleartext.SetUnencryptedHTTP2(true)
	var served, dialled atomic.Int64
	server := &http.Server{Protocols: &cleartext, Handler: http.HandlerFunc(func(http.ResponseWriter, *http.Request) { served.Add(1) })}
	listener := w.a.Listen(81)
	go func() { _ = server.Serve(listener) }()
	defer server.Close()
	client := &http.Client{Transport: &http.Transport{Protocols: &cleartext, DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
		dialled.Add(1)
		return w.gateway.DialContext(ctx, network, address)
	}}}
	post := func(id rig.Trace) bool {
		// A body that cannot be read again keeps the client from retrying.
		request, err := http.NewRequestWithContext(rig.Context(t), http.MethodPost, "http://"+w.a.Host.Addr(81), io.LimitReader(strings.NewReader("{}"), 2))
		rig.Check(t, err)
		request.Header.Set("Traceparent", id.Parent())
		response, err := client.Do(request)
		return err == nil && response.Body.Close() == nil
	}
	id := w.sentOn()
	for range arrivalBudget {
		rig.Equal(t, "a stream within budget passes", post(id), true)
	}
	rig.Equal(t, "connections", dialled.Load(), 1)
	rig.Equal(t, "a stream over budget passes", post(id), false)
	rig.Equal(t, "another trace passes", post(rig.NewTrace()), true)
	rig.Equal(t, "streams served", served.Load(), arrivalBudget+1)
}

func TestArrivalsAreFreeAfterAnIdleConnectionCloses(t *testing.T) {
	w := newGatewayWorld(t)
	config := w.pool.Transport.(*http.Transport).TLSClientConfig
	for name, cipher := range map[string]uint16{
		"TLS 1.3": 0, "GCM": tls.TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256, "CBC": tls.TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA,
	} {
		config := config.Clone()
		if cipher != 0 {
			config.MaxVersion, config.CipherSuites = tls.VersionTLS12, []uint16{cipher}
		}
		idle := tls.Client(w.a.Dial(strings.TrimPrefix(w.https, "https://")), config)
		rig.Check(t, idle.Handshake())
		id := rig.NewTrace()
		w.gateway.Get(w.front.URL, id)
		rig.Check(t, idle.Close())
		rig.Equal(t, name+": admitted", w.gateway.Admitted(10, w.front.URL, id), 10)
	}
}

func TestArrivalsThatCannotBeSeenAreNamedInStatus(t *testing.T) {
	w := newGatewayWorld(t)
	named := func() bool { return strings.Contains(w.node.CLI("status"), "opened in another cgroup") }
	rig.Equal(t, "with its own listener", named(), false)

	listener := w.a.Host.Listen(81)
	file, err := listener.(interface{ File() (*os.File, error) }).File()
	rig.Check(t, err)
	defer file.Close()
	activated := exec.Command("sleep", "600")
	activated.ExtraFiles = []*os.File{file}
	w.a.Spawn(activated)
	rig.Eventually(t, "status names the inherited listener", named)
}

func TestArrivalsAreOnlyCountedInObserveMode(t *testing.T) {
	w := newGatewayWorld(t, "mode: observe")
	rig.Equal(t, "admitted", w.gateway.Admitted(2, w.front.URL, w.spent()), 2)
	w.agent.AwaitMetric(2, "egress_guard_requests_total", "decision=would_refuse")
}

func TestArrivalsAcrossAnUpgradeAStallAndACrash(t *testing.T) {
	w := newGatewayWorld(t, "onAgentDown: deny")
	id := w.sentOn()
	rig.Equal(t, "before the upgrade", w.gateway.Admitted(1, w.front.URL, id), 1)
	pooled := w.gateway.Open(w.front.Addr)
	pooled.Get("/", rig.Untraced)
	w.agent = w.agent.Upgrade()
	rig.Equal(t, "after the upgrade", w.gateway.Admitted(10, w.front.URL, id), arrivalBudget-1)
	rig.Refused(t, pooled.Get("/", id))

	w.agent.Kill()
	rig.Equal(t, "with no agent", w.gateway.Admitted(5, w.front.URL, id), 5)

	w.agent = w.node.Start()
	id = w.spent()
	rig.Refused(t, w.gateway.Get(w.front.URL, id))
	rig.Equal(t, "the pooled connection keeps its name", strings.Contains(w.node.CLI("status", "--json"), "example.com"), true)

	w.agent.Freeze()
	rig.Equal(t, "with a stalled agent", w.gateway.Admitted(2, w.front.URL, id), 2)
}

func TestJunkAndFloodsTurnNoBudgetOff(t *testing.T) {
	w := newGatewayWorld(t)
	other := w.a.Sibling("/fn/other")
	rig.Equal(t, "the other function is guarded", other.Admitted(1, w.front.URL, rig.Untraced), 1)
	sink := func(f *rig.Function, port int) string {
		listener := f.Listen(port)
		go func() {
			for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
				go func() {
					defer conn.Close()
					_, _ = io.Copy(io.Discard, conn)
				}()
			}
		}()
		return f.Host.Addr(port)
	}
	own, others := sink(w.a, 82), sink(other, 83)
	spent := w.spent()

	for range 100 {
		_, err := io.WriteString(w.gateway.Dial(own), "GET /"+strings.Repeat("x", 60_000))
		rig.Check(t, err)
	}
	for _, address := range []string{own, others} {
		for _, text := range []string{"\x00junk", tracedHead(rig.NewTrace(), ""), "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"} {
			conn, block := w.gateway.Dial(address), strings.Repeat(text, 1000)
			go func() {
				for range rig.Scale(200, 10) {
					if _, err := io.WriteString(conn, block); err != nil {
						return
					}
				}
			}()
		}
	}
	rig.Equal(t, "admitted of a spent trace", w.gateway.Admitted(20, w.front.URL, spent), 0)
	rig.Equal(t, "admitted of a new loop", w.gateway.Admitted(10, w.front.URL, w.sentOn()), arrivalBudget)
	rig.Equal(t, "admitted untraced", w.gateway.Admitted(20, w.front.URL, rig.Untraced), 20)

	visitOverTLS(t, w.gateway, other, swallowBody, spent)
	rig.Equal(t, "status says who ends TLS", strings.Contains(w.node.CLI("status"), "ends TLS itself"), true)
}
