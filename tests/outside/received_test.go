//go:build outside

package outside

import (
	"net/http"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"

	"egress-guard/tests/rig"
)

// denoWorld runs testdata/received/function.ts with OpenTelemetry on, as a
// function with `local: 7` and `global: 5`.
type denoWorld struct {
	*testing.T
	node       *rig.Node
	a, visitor *rig.Function
}

func newDenoWorld(t *testing.T, traces string) denoWorld {
	t.Parallel()
	node := rig.NewNode(t)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", "local: 7, global: 5", "traces: "+traces, "skip: {ports: [4318]}"))
	w := denoWorld{t, node, node.Container("/fn/a"), node.Function("/visitor")}
	node.Start()
	return w
}

func (w denoWorld) start(server, callee string) {
	collector := w.node.Remote().Serve(4318, http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	cmd := exec.Command("deno", "run", "--allow-net", "--allow-env", "testdata/received/function.ts", server, callee)
	cmd.Env = []string{
		"PATH=" + os.Getenv("PATH"), "DENO_DIR=" + w.TempDir(), "DENO_NO_UPDATE_CHECK=1",
		"OTEL_DENO=true", "OTEL_EXPORTER_OTLP_ENDPOINT=" + collector.URL,
	}
	w.a.Spawn(cmd).AwaitOutput("listening")
}

// call returns the statuses of the function's calls, and the refusal if any.
func (w denoWorld) call(hops string, id rig.Trace) (statuses, problem string) {
	statuses, problem, _ = strings.Cut(w.visitor.Get("http://"+w.a.Host.Addr(8080)+"/"+hops, id).Body, "{")
	return statuses, problem
}

func TestDenoLoopThatLosesItsContextStopsAtGlobal(t *testing.T) {
	w := newDenoWorld(t, "received")
	w.start("node", "http://127.0.0.1:8080")
	statuses, problem := w.call("40", rig.NewTrace())
	rig.Equal(t, "statuses", statuses, strings.Repeat("200 ", 5)+"429 ")
	rig.Equal(t, "the refusal names global", strings.Contains(problem, `"budget":"global"`), true)
	rig.Equal(t, "the refusal says made up", strings.Contains(problem, "made up"), true)
}

// Without the option the same loop runs on, which is why there is one.
func TestDenoLoopThatLosesItsContextEscapesAny(t *testing.T) {
	w := newDenoWorld(t, "any")
	w.start("node", "http://127.0.0.1:8080")
	statuses, _ := w.call("40", rig.NewTrace())
	rig.Equal(t, "statuses", statuses, strings.Repeat("200 ", 40))
}

func TestDenoServeIsChargedByWhatItReceived(t *testing.T) {
	w := newDenoWorld(t, "received")
	var parents sync.Map
	api := w.node.Remote().Serve(80, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		parents.Store(r.Header.Get("Traceparent"), true)
	}))
	w.start("serve", api.URL)

	for _, c := range []struct {
		id       rig.Trace
		budget   string
		admitted int
	}{
		{rig.Untraced, "global", 5},
		{rig.NewTrace(), "local", 7},
		{rig.NewTrace(), "local", 7},
	} {
		for range c.admitted {
			statuses, _ := w.call("1", c.id)
			rig.Equal(t, "within "+c.budget, statuses, "200 ")
		}
		_, problem := w.call("1", c.id)
		rig.Equal(t, "the refusal names "+c.budget, strings.Contains(problem, `"budget":"`+c.budget+`"`), true)
	}
	_, bare := parents.Load("")
	rig.Equal(t, "a call had no traceparent", bare, false)
}
