//go:build outside

package outside

import (
	"bytes"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"egress-guard/tests/pki"
	"egress-guard/tests/rig"
)

const bigUpload = 20 << 20

// cleanCommand returns a command that inherits no proxy and no trust settings.
func cleanCommand(t *testing.T, env []string, args ...string) *exec.Cmd {
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Env = append([]string{"PATH=" + os.Getenv("PATH"), "HOME=" + t.TempDir(), "DENO_NO_UPDATE_CHECK=1", "DO_NOT_TRACK=1"}, env...)
	return cmd
}

// A call is one POST, in the form that the programs in testdata/https take.
func httpsCall(url string, trace rig.Trace, size int) string {
	return fmt.Sprintf("%s,%s,%d", url, trace.Parent(), size)
}

// An httpsClient makes calls as a function that trusts caFile in the way that
// docs/https.md gives. It returns "STATUS BODY" or "error" for each.
type httpsClient func(t *testing.T, f *rig.Function, caFile string, calls ...string) []string

func programClient(trustVariable string, command ...string) httpsClient {
	return func(t *testing.T, f *rig.Function, caFile string, calls ...string) []string {
		cmd := cleanCommand(t, []string{trustVariable + "=" + caFile}, slices.Concat(command, calls)...)
		return strings.Split(strings.TrimSpace(f.Spawn(cmd).WaitFor(4*rig.Patience).Stdout), "\n")
	}
}

func javaClient(t *testing.T, f *rig.Function, caFile string, calls ...string) []string {
	store := filepath.Join(t.TempDir(), "cacerts")
	f.Run("keytool", "-importcert", "-noprompt", "-alias", "egress-guard", "-file", caFile, "-keystore", store, "-storepass", "changeit")
	options := "-Djavax.net.ssl.trustStore=" + store + " -Djavax.net.ssl.trustStorePassword=changeit"
	return programClient("JAVA_TOOL_OPTIONS", "java", "testdata/https/Client.java")(t, f, options, calls...)
}

func goClient(t *testing.T, f *rig.Function, caFile string, calls ...string) (lines []string) {
	clients := make(map[string]*http.Client)
	for _, call := range calls {
		parts := strings.Split(call, ",")
		url, name := parts[0], ""
		if strings.Contains(url, "localhost") { // the rig dials addresses only
			url, name = strings.Replace(url, "localhost", "127.0.0.1", 1), "localhost"
		}
		if clients[name] == nil {
			clients[name] = f.Client()
			transport := clients[name].Transport.(*http.Transport)
			transport.TLSClientConfig, transport.ForceAttemptHTTP2 = &tls.Config{RootCAs: pki.Pool(t, caFile), ServerName: name}, true
		}
		size, _ := strconv.Atoi(parts[2])
		request, _ := http.NewRequest(http.MethodPost, url, bytes.NewReader(make([]byte, size)))
		request.Header.Set("traceparent", parts[1])
		response, err := clients[name].Do(request)
		if err != nil {
			t.Log(err)
			lines = append(lines, "error")
			continue
		}
		body, _ := io.ReadAll(response.Body)
		response.Body.Close()
		lines = append(lines, fmt.Sprint(response.StatusCode, " ", strings.TrimSpace(string(body))))
	}
	return lines
}

var httpsClients = map[string]httpsClient{
	"node fetch": programClient("NODE_EXTRA_CA_CERTS", "node", "testdata/https/client.mjs", "fetch"),
	"node https": programClient("NODE_EXTRA_CA_CERTS", "node", "testdata/https/client.mjs", "https"),
	"deno":       programClient("DENO_CERT", "deno", "run", "-A", "testdata/https/client.mjs", "fetch"),
	"bun":        programClient("NODE_EXTRA_CA_CERTS", "bun", "testdata/https/client.mjs", "fetch"),
	"python":     programClient("REQUESTS_CA_BUNDLE", "/usr/bin/python3", "testdata/https/client.py"), // Debian's has requests
	"curl":       programClient("CURL_CA_BUNDLE", "bash", "testdata/https/client.sh"),
	"java":       javaClient,
	"go":         goClient,
}

func withEachHTTPSClient(t *testing.T, test func(*testing.T, httpsClient)) {
	t.Parallel()
	for name, client := range httpsClients {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, client)
		})
	}
}

// isBun tells the one client that rejects a CA's constraints on IP addresses, and
// with them every certificate for an address.
func isBun(t *testing.T) bool { return strings.HasSuffix(t.Name(), "/bun") }

var tellUploadSize = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
	n, _ := io.Copy(io.Discard, r.Body)
	fmt.Fprint(w, n)
})

// wantReadableRefusals has a client spend a budget of two at each URL, and go on.
func wantReadableRefusals(t *testing.T, client httpsClient, f *rig.Function, caFile string, urls ...string) {
	t.Helper()
	var calls, want []string
	for _, url := range urls {
		trace := rig.NewTrace()
		refused := "429 RateLimitError " + string(trace)
		calls = append(calls, httpsCall(url, trace, 1), httpsCall(url, trace, bigUpload),
			httpsCall(url, trace, bigUpload), httpsCall(url, trace, 1), httpsCall(url, rig.NewTrace(), 2))
		want = append(want, "200 1", fmt.Sprint("200 ", bigUpload), refused, refused, "200 2")
	}
	got := client(t, f, caFile, calls...)
	for i, line := range got {
		var problem struct{ Name, TraceID string }
		if body, ok := strings.CutPrefix(line, "429 "); ok && json.Unmarshal([]byte(body), &problem) == nil {
			got[i] = "429 " + problem.Name + " " + problem.TraceID
		}
	}
	if !slices.Equal(got, want) {
		t.Errorf("calls to %v:\n got %q\nwant %q", urls, got, want)
	}
}

func TestClientsReadTheRefusalOverHTTPS(t *testing.T) {
	withEachHTTPSClient(t, func(t *testing.T, client httpsClient) {
		node := rig.NewNode(t)
		remote, f := node.Remote(), node.Function("/fn/a")
		https := node.Inspect("localhost", remote.IP.String())
		node.Policy("a.yaml", rig.Policy("a", "/fn/a", "local: 2, global: 0", https.Line))
		agent := node.Start(https.Flags...)
		cert := https.Issue("localhost", remote.IP.String())
		node.ServeHTTPS(443, cert, tellUploadSize, "h2", "http/1.1")
		http1 := remote.ServeHTTPS(443, cert, tellUploadSize, "http/1.1").URL
		if isBun(t) {
			node.ServeHTTPS(8443, cert, tellUploadSize, "http/1.1")
			http1 = "https://localhost:8443/"
		}

		wantReadableRefusals(t, client, f, https.CAFile, "https://localhost/", http1)

		rig.Equal(t, "allowed", agent.Requests("a", "allowed"), 6)
		rig.Equal(t, "refused", agent.Requests("a", "refused"), 4)
	})
}

func TestAClientThatDoesNotTrustTheCAIsNamedInTheLog(t *testing.T) {
	withEachHTTPSClient(t, func(t *testing.T, client httpsClient) {
		node := rig.NewNode(t)
		https := node.Inspect("localhost")
		node.Policy("a.yaml", rig.Policy("a", "/fn/a", "local: 2, global: 0", https.Line))
		agent := node.Start(https.Flags...)
		node.ServeHTTPS(443, https.Issue("localhost"), nil, "h2", "http/1.1")

		got := client(t, node.Function("/fn/a"), https.File, httpsCall("https://localhost/", rig.NewTrace(), 1))

		rig.Equal(t, "the call", strings.Join(got, "\n"), "error")
		agent.AwaitOutput("does not trust the guard's CA")
	})
}

// Whoever has the key signs what they like. It is the clients that must refuse.
func TestClientsHoldTheCAToItsHosts(t *testing.T) {
	withEachHTTPSClient(t, func(t *testing.T, client httpsClient) {
		node := rig.NewNode(t)
		forName, forAddress := node.Inspect("localhost"), node.Inspect("127.0.0.1")
		var calls []string
		for _, https := range []*rig.Inspection{forName, forAddress} {
			for _, host := range []string{"localhost", "127.0.0.1"} {
				port := 8000 + len(calls)
				node.ServeHTTPS(port, pki.Load(t, filepath.Join(https.CADir, "ca.key")).Issue(host), tellUploadSize)
				calls = append(calls, httpsCall(fmt.Sprintf("https://%s:%d/", host, port), rig.NewTrace(), 1))
			}
		}
		f := node.Function("/fn/a")
		rig.Equal(t, "a CA for a name", strings.Join(client(t, f, forName.CAFile, calls[:2]...), ", "), "200 1, error")
		want := "error, 200 1"
		if isBun(t) {
			want = "error, error"
		}
		rig.Equal(t, "a CA for an address", strings.Join(client(t, f, forAddress.CAFile, calls[2:]...), ", "), want)
	})
}

func TestDenoFunctionsLoopOverHTTPSUntilTheBudget(t *testing.T) {
	t.Parallel()
	const budget = 9
	node := rig.NewNode(t)
	a, b := node.Container("/fn/a"), node.Container("/fn/b")
	hosts := []string{a.Host.IP.String(), b.Host.IP.String()}
	https := node.Inspect(hosts...)
	node.Policy("all.yaml", rig.Policy("", "/fn/*", fmt.Sprintf("local: %d, global: 0", budget), https.Line, "skip: {ports: [4318]}"))
	agent := node.Start(https.Flags...)
	collector := node.Remote().Serve(4318, http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	certFile, keyFile := https.Files(https.Issue(hosts...))
	for f, peer := range map[*rig.Function]*rig.Function{a: b, b: a} {
		env := []string{"OTEL_DENO=true", "OTEL_EXPORTER_OTLP_ENDPOINT=" + collector.URL, "DENO_CERT=" + https.CAFile}
		f.Spawn(cleanCommand(t, env, "deno", "run", "-A", "testdata/https/hop.ts", "https://"+peer.Host.Addr(8443), certFile, keyFile)).AwaitOutput("listening")
	}
	visitor := node.Function("/visitor").Client()
	visitor.Transport.(*http.Transport).TLSClientConfig = &tls.Config{RootCAs: https.Pool}

	for _, trace := range []rig.Trace{rig.Untraced, rig.NewTrace()} { // Deno starts a trace, or joins one
		reply, err := rig.Fetch(visitor, "https://"+a.Host.Addr(8443)+"/40", trace)
		rig.Check(t, err)
		statuses, problem, _ := strings.Cut(reply.Body, "{")
		rig.Equal(t, "statuses", statuses, strings.Repeat("200 ", budget)+"429 ")
		rig.Equal(t, "the refusal names the trace", strings.Contains(problem, `"traceId":"`+string(trace)), true)
	}
	rig.Equal(t, "allowed", agent.Metric("egress_guard_requests_total", "decision=allowed"), 2*budget)
	rig.Equal(t, "HTTP/2 was used", agent.Metric("egress_guard_connections_total", "protocol=https2") > 0, true)
}
