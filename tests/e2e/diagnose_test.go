package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"egress-guard/tests/rig"
	"egress-guard/userspace/admin"
	"egress-guard/userspace/cli/view"
)

// wantShown looks for each of wants in text. Any run of white space is one space.
func wantShown(t *testing.T, text string, wants ...string) {
	t.Helper()
	for _, want := range wants {
		if !strings.Contains(strings.Join(strings.Fields(text), " "), want) {
			t.Errorf("no %q in:\n%s", want, text)
		}
	}
}

// passOn makes f answer each request by calling url on the same trace.
func passOn(f *rig.Function, port int, url string) {
	client := f.Client()
	f.Serve(port, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		reply, err := rig.Fetch(client, url, rig.Trace(r.Header.Get("Traceparent")[3:35]))
		if err != nil {
			reply.Status = http.StatusBadGateway
		}
		w.WriteHeader(reply.Status)
	}))
}

func traceReport(t *testing.T, node *rig.Node, id rig.Trace) (report admin.Trace) {
	t.Helper()
	rig.Check(t, json.Unmarshal([]byte(node.CLI("trace", "--json", string(id))), &report))
	return report
}

func TestFromARefusalToItsLoop(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	for _, name := range []string{"checkout", "billing", "stock"} {
		node.Policy(name+".yaml", rig.Policy(name, "/fn/"+name, "local: 12, global: 5"))
	}
	checkout, billing, stock := node.Container("/fn/checkout"), node.Container("/fn/billing"), node.Container("/fn/stock")
	visitor := node.Function("/visitor")
	agent := node.Start()
	passOn(checkout, 80, "http://"+billing.Host.Addr(80)+"/hook/s3cret-path?key=s3cret-query")
	passOn(billing, 80, "http://"+stock.Host.Addr6(8080)+"/")
	passOn(stock, 8080, "http://"+checkout.Host.Addr(80)+"/")

	id := rig.NewTrace()
	rig.Equal(t, "status", visitor.Get("http://"+checkout.Host.Addr(80), id).Status, http.StatusTooManyRequests)

	const loop = "checkout → billing → stock → checkout, 4 times"
	agent.AwaitOutput(loop)
	wantShown(t, agent.Logs(), fmt.Sprintf("trace_id=%s chain=%q shape=cycle", id, loop))
	shown := node.CLI("trace", id.Parent())
	wantShown(t, shown, "Chain: "+loop, "Shape: cycle", "Stopped: at checkout →", "local budget of 12", "Resets: in", "checkout 5 1 billing", "s3cret-path")
	rig.Equal(t, "inferred", traceReport(t, node, id).Inferred, false)
	if strings.Contains(agent.Logs(), "s3cret") || strings.Contains(shown, "s3cret-query") {
		t.Errorf("a secret was kept:\n%s", shown)
	}

	wantShown(t, node.CLI("status"), "checkout enforcing 4 1 0 0", "checkout local 12 13 1", "eth0 (")
	top := node.CLI("top", "--interval", "100ms")
	wantShown(t, top, "checkout enforcing 0.0 0.0 5 1 13/12 local", string(id)+" 13/12 "+loop)
	rig.Equal(t, "escape codes when piped", strings.Contains(top, "\x1b"), false)
	var frame view.Top
	rig.Check(t, json.Unmarshal([]byte(node.CLI("top", "--json", "--interval", "100ms")), &frame))
	rig.Equal(t, "the first function", frame.Functions[0].Function, "checkout")

	for arg, says := range map[string]string{string(rig.NewTrace()): "no record of trace", "nonsense": "egress-guard top"} {
		result := node.TryCLI("trace", arg)
		rig.Equal(t, "exit code", result.Code, 1)
		wantShown(t, result.Stderr, says)
	}
}

func TestTraceTellsACycleFromAFanOut(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	node.Policy("all.yaml", rig.Policy("", "/fn/*", "local: 10, global: 5"))
	database := node.Remote().Serve(8000, nil)
	a, b, self := node.Function("/fn/a"), node.Function("/fn/b"), node.Function("/fn/self")
	node.Start()
	passOn(b, 8000, database.URL)
	passOn(self, 8001, "http://127.0.0.1:8001")

	// The callers take turns as they do in a loop, but nothing leads back to a.
	fanOut, cycle := rig.NewTrace(), rig.NewTrace()
	rig.Equal(t, "admitted", a.Admitted(6, "http://127.0.0.1:8000", fanOut), 5)
	report := traceReport(t, node, fanOut)
	rig.Equal(t, "shape", report.Shape, admin.FanOut)
	rig.Equal(t, "summary", report.Summary, "/fn/a → /fn/b → "+database.Addr+", 6 times")

	a.Get("http://127.0.0.1:8001", cycle)
	rig.Equal(t, "summary", traceReport(t, node, cycle).Summary, "/fn/self → /fn/self, 10 times")
}

func TestAFunctionsTextCannotReachTheTerminal(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	node.Policy("all.yaml", rig.Policy("", "/fn/*", "local: 0, global: 0"))
	api := node.Remote().Serve(80, nil)
	f := node.Function("/fn/\x1b[2J\rforged")
	agent := node.Start()

	id := rig.NewTrace()
	fmt.Fprintf(f.Dial(api.Addr), "GET /\u009b2J%%0Aforged HTTP/1.1\r\nHost: \u009b2J\r\ntraceparent: %s\r\n\r\n", id.Parent())
	agent.AwaitOutput("request refused")
	for _, text := range []string{
		agent.Logs(), node.CLI("status"), node.CLI("status", "--json"), node.CLI("trace", string(id)), node.CLI("top", "--interval", "100ms"),
	} {
		if !strings.Contains(text, `\rforged`) || strings.ContainsAny(text, "\x1b\r\u009b") {
			t.Errorf("shown: %q", text)
		}
	}
}

func TestCommandsSayThatNoAgentRuns(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	for _, args := range [][]string{{"status"}, {"top"}, {"trace", string(rig.NewTrace())}} {
		result := node.TryCLI(args...)
		rig.Equal(t, "exit code", result.Code, 1)
		wantShown(t, result.Stderr, "no agent runs")
	}
}

func TestTheAgentWarnsOfARuleThatCannotWork(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	node.Policy("a.yaml", "cgroup: /fn/a\nrules: [{matches: '^/api', ttl: 1, budget: {local: 1, global: 1}}]")
	agent := node.Start()
	agent.AwaitOutput("a.yaml:2: this rule matches no URL")
	node.Policy("b.yaml", "cgroup: /fn/b\nrules: [{matches: '^https://a/b', ttl: 1, budget: {local: 1, global: 1}}]")
	agent.AwaitOutput("b.yaml:2: this rule can only match inside HTTPS")
	rig.Equal(t, "warnings of a.yaml", strings.Count(agent.Logs(), "a.yaml:2"), 1)
}
