//go:build outside

package outside

import (
	"fmt"
	"io"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/h2c" //nolint:staticcheck // net/http does not accept the upgrade

	"egress-guard/tests/rig"
)

const noLimits = "local: unlimited, global: unlimited"

var grpcInteropCases = []string{
	"empty_unary", "large_unary", "client_streaming", "server_streaming", "ping_pong", "empty_stream",
	"timeout_on_sleeping_server", "cancel_after_begin", "cancel_after_first_response", "status_code_and_message",
	"special_status_message", "custom_metadata", "unimplemented_method", "unimplemented_service",
}

// grpcWorld is gRPC's interop server, and a guarded function to call it.
type grpcWorld struct {
	t        *testing.T
	agent    *rig.Agent
	function *rig.Function
	client   []string
}

func withEachGRPCTransport(t *testing.T, rule string, test func(*testing.T, *grpcWorld)) {
	t.Parallel()
	for _, protocol := range []string{"http2", "https2"} {
		t.Run(protocol, func(t *testing.T) {
			t.Parallel()
			node := rig.NewNode(t)
			remote, https := node.Remote(), node.Inspect("grpc.test")
			node.Policy("a.yaml", "key: a\ncgroup: /fn/a\nrules: ["+rule+"]\n"+https.Line)
			w := &grpcWorld{t: t, agent: node.Start(https.Flags...), function: node.Function("/fn/a")}
			w.client = []string{"grpc-interop-client", "-server_host", remote.IP.String()}
			server := []string{"grpc-interop-server"}
			if protocol == "https2" {
				certFile, keyFile := https.Files(https.Issue("grpc.test"))
				server = append(server, "-use_tls", "-tls_cert_file", certFile, "-tls_key_file", keyFile)
				w.client = append(w.client, "-use_tls", "-use_test_ca", "-ca_file", https.CAFile, "-server_host_override", "grpc.test")
			}
			remote.Spawn(cleanCommand(t, []string{"GRPC_GO_LOG_SEVERITY_LEVEL=info"}, server...)).AwaitOutput("listening")
			test(t, w)
			rig.Equal(t, "connections were read", w.agent.Metric("egress_guard_connections_total", "protocol="+protocol) > 0, true)
		})
	}
}

func (w *grpcWorld) run(testCase string, flags ...string) rig.Result {
	return w.function.Spawn(cleanCommand(w.t, nil, slices.Concat(w.client, flags, []string{"-test_case", testCase})...)).Wait()
}

func TestGRPCInterop(t *testing.T) {
	withEachGRPCTransport(t, `{matches: ".*", ttl: 60, budget: {`+noLimits+`}}`, func(t *testing.T, w *grpcWorld) {
		for _, testCase := range grpcInteropCases {
			var result rig.Result
			// cancel_after_begin cancels a call and then finishes it. If the server's answer
			// outruns the client's own cancellation, that run has tested nothing.
			rig.Eventually(t, "the client cancels before it is answered", func() bool {
				result = w.run(testCase)
				return testCase != "cancel_after_begin" || !strings.Contains(result.Stderr, "got error code 0,")
			})
			if result.Code != 0 {
				t.Errorf("%s: %s", testCase, result.Stderr)
			}
		}
	})
}

func TestGRPCDoesNotRetryASpentTrace(t *testing.T) {
	const retry = `{"methodConfig": [{"name": [{}], "retryPolicy": {"maxAttempts": 3, "initialBackoff": "0.01s", "maxBackoff": "0.01s",
		"backoffMultiplier": 1, "retryableStatusCodes": ["RESOURCE_EXHAUSTED", "UNAVAILABLE"]}}]}`
	withEachGRPCTransport(t, `{matches: ".*", ttl: 100ms, budget: {local: 0, global: 0}}`, func(t *testing.T, w *grpcWorld) {
		refused := 0
		wantExhausted := func(testCase string, attempts int, flags ...string) {
			t.Helper()
			result := w.run(testCase, append(flags, "-service_config_json", retry)...)
			if !strings.Contains(result.Stderr, "code = ResourceExhausted desc = Rate limit exceeded") {
				t.Errorf("%s: %s", testCase, result.Stderr)
			}
			refused += attempts
			rig.Equal(t, "refused after "+testCase, w.agent.Requests("a", "refused"), refused)
		}
		traced := "-additional_metadata=traceparent:" + rig.NewTrace().Parent()
		wantExhausted("empty_unary", 1, traced)
		wantExhausted("large_unary", 1, traced)
		wantExhausted("server_streaming", 1, traced)
		wantExhausted("empty_unary", 3) // untraced: told to wait, so the policy above does retry
	})
}

func TestH2spec(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	remote := node.Remote()
	https := node.Inspect(remote.IP.String())
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", noLimits, https.Line))
	agent := node.Start(https.Flags...)
	remote.ServeHTTPS(443, https.Issue(remote.IP.String()), http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		io.Copy(io.Discard, r.Body)
		io.WriteString(w, "long enough to test flow control with")
	}), "h2")

	cmd := cleanCommand(t, []string{"SSL_CERT_FILE=" + https.CAFile}, "h2spec", "--tls", "--host", remote.IP.String(), "--port", "443")
	report := node.Function("/fn/a").Spawn(cmd).WaitFor(4 * rig.Patience).Stdout

	score := regexp.MustCompile(`145 tests, (\d+) passed.*`).FindStringSubmatch(report)
	if score == nil {
		t.Fatal("h2spec did not finish")
	}
	_, failures, _ := strings.Cut(report, "Failures:")
	t.Log(score[0], failures)
	if passed, _ := strconv.Atoi(score[1]); passed < 140 {
		t.Errorf("%d tests passed, want at least 140", passed)
	}
	rig.Equal(t, "connections were read", agent.Metric("egress_guard_connections_total", "protocol=https2") >= 140, true)
}

func TestStreamsAfterAnH2CUpgradeAreCharged(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", "local: 2, global: 2"))
	agent := node.Start()
	api := node.Remote().Serve(80, h2c.NewHandler(tellUploadSize, new(http2.Server))) //nolint:staticcheck // as above
	f := node.Function("/fn/a")

	// Both offer the upgrade with their first request. nghttp has the strictest HPACK.
	wantReadableRefusals(t, programClient("UNUSED", "java", "testdata/https/Client.java"), f, "", api.URL)
	report := f.Run("nghttp", "--upgrade", "--header-table-size=0", "--null-out", "--stat", api.URL+"/1", api.URL+"/2", api.URL+"/3")
	for path, status := range map[int]int{1: 200, 2: 200, 3: 429} {
		if !regexp.MustCompile(fmt.Sprintf(` %d +\d+ /%d\n`, status, path)).MatchString(report) {
			t.Errorf("want %d for /%d:\n%s", status, path, report)
		}
	}
	rig.Equal(t, "allowed", agent.Requests("a", "allowed"), 5)
	rig.Equal(t, "upgraded connections", agent.Metric("egress_guard_connections_total", "protocol=http2"), 2)
}
