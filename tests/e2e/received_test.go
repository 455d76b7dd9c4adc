package e2e

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/sync/errgroup"

	"egress-guard/tests/rig"
)

const fallbackMetric = "egress_guard_inbound_fallback"

// receivedPolicy gives the function "a" in /fn/a the option.
func receivedPolicy(budget string) string {
	return rig.Policy("a", "/fn/a", budget, "traces: received")
}

// callWithTrace returns a handler that makes one call with the id that next gives
// for the inbound one, and answers with that call's status and body.
func callWithTrace(client *http.Client, url string, next func(inbound rig.Trace) rig.Trace) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		inbound := rig.Untraced
		if parts := strings.Split(r.Header.Get("Traceparent"), "-"); len(parts) == 4 {
			inbound = rig.Trace(parts[1])
		}
		reply, err := rig.Fetch(client, url, next(inbound))
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadGateway)
			return
		}
		w.WriteHeader(reply.Status)
		_, _ = io.WriteString(w, reply.Body)
	})
}

func keepTrace(id rig.Trace) rig.Trace { return id }

func TestReceivedStopsALoopWhateverItDoesWithItsContext(t *testing.T) {
	t.Parallel()
	const local, global, giveUp = 7, 5, 30
	for name, c := range map[string]struct {
		next   func(rig.Trace) rig.Trace
		hops   int
		budget string
		madeUp bool
	}{
		"propagates": {keepTrace, local, "local", false},
		"drops":      {func(rig.Trace) rig.Trace { return rig.Untraced }, global, "global", false},
		"invents":    {func(rig.Trace) rig.Trace { return rig.NewTrace() }, global, "global", true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			node := rig.NewNode(t)
			node.Policy("a.yaml", receivedPolicy(fmt.Sprintf("local: %d, global: %d", local, global)))
			a, visitor := node.Container("/fn/a"), node.Function("/visitor")
			agent := node.Start()

			var served atomic.Int64
			callItself := callWithTrace(a.Client(), "http://127.0.0.1:80", c.next)
			server := a.Serve(80, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if served.Add(1) < giveUp {
					callItself.ServeHTTP(w, r)
				}
			}))

			reply := visitor.Get(server.URL, rig.NewTrace())
			rig.Equal(t, "status", reply.Status, http.StatusTooManyRequests)
			rig.Equal(t, "hops", server.Requests()-1, c.hops)
			rig.Equal(t, "the refusal names "+c.budget, strings.Contains(reply.Body, `"budget":"`+c.budget+`"`), true)
			rig.Equal(t, "the refusal says made up", strings.Contains(reply.Body, "made up"), c.madeUp)
			rig.Equal(t, "fallbacks", agent.Metric(fallbackMetric), 0)
		})
	}
}

// relayWorld starts a function that passes each request's trace on to an API.
func relayWorld(t *testing.T, budget string) (node *rig.Node, agent *rig.Agent, a *rig.Function, front, api *rig.Server) {
	t.Helper()
	node = rig.NewNode(t)
	api = node.Remote().Serve(80, nil)
	node.Policy("a.yaml", receivedPolicy(budget))
	a = node.Container("/fn/a")
	agent = node.Start()
	return node, agent, a, a.Serve(80, callWithTrace(a.Client(), api.URL, keepTrace)), api
}

// visitWhile sends requests with distinct traces, so many at a time, for as
// long as more says so. Each must end in 200.
func visitWhile(visitor *rig.Function, url string, atOnce int, more func() bool) *errgroup.Group {
	var group errgroup.Group
	for range atOnce {
		client := visitor.Client()
		group.Go(func() error {
			for more() {
				reply, err := rig.Fetch(client, url, rig.NewTrace())
				if err != nil {
					return err
				}
				if reply.Status != http.StatusOK {
					return fmt.Errorf("status %d: %s", reply.Status, reply.Body)
				}
			}
			return nil
		})
	}
	return &group
}

func TestReceivedNeverThrottlesABusyFunction(t *testing.T) {
	t.Parallel()
	node, agent, a, front, api := relayWorld(t, "local: 1, global: 1")
	count := rig.Scale(100_000, 1_000)

	var sent atomic.Int64
	rig.Check(t, visitWhile(node.Function("/visitor"), front.URL, 64, func() bool { return sent.Add(1) <= int64(count) }).Wait())

	rig.Equal(t, "calls that reached the API", api.Requests(), count)
	rig.Equal(t, "ids remembered", agent.Metric("egress_guard_inbound_traces"), count)
	// Neither a fallback nor the untraced budget let any of them through.
	rig.Equal(t, "fallbacks", agent.Metric(fallbackMetric), 0)
	rig.Equal(t, "made-up ids admitted", a.Admitted(1, api.URL, rig.NewTrace())+a.Admitted(1, api.URL, rig.NewTrace()), 1)
}

func TestReceivedSurvivesAnUpgrade(t *testing.T) {
	t.Parallel()
	node, agent, a, front, api := relayWorld(t, "local: 5, global: 0")
	visitor := node.Function("/visitor")
	before := rig.NewTrace()
	rig.Equal(t, "before", visitor.Get(front.URL, before).Status, http.StatusOK)

	// An upload is half way, and a steady stream of requests goes on throughout.
	upload := visitor.Dial(a.Serve(81, swallowBody).Addr)
	_, err := io.WriteString(upload, tracedHead(rig.NewTrace(), "Content-Length: 4\r\n")+"{{")
	rig.Check(t, err)
	var done atomic.Bool
	defer done.Store(true)
	steady := a.Serve(82, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		// A new connection for each call: a draining agent closes the idle ones.
		client := &http.Client{Transport: &http.Transport{DialContext: a.DialContext, DisableKeepAlives: true}}
		callWithTrace(client, api.URL, keepTrace).ServeHTTP(w, r)
	}))
	visits := visitWhile(visitor, steady.URL, 2, func() bool { return !done.Load() })
	rig.Eventually(t, "the stream flows", func() bool { return steady.Requests() > 10 })

	agent = agent.Upgrade()
	done.Store(true)
	rig.Check(t, visits.Wait())
	askInParts(t, upload, "}}")

	rig.Equal(t, "background calls of the earlier trace", a.Admitted(10, api.URL, before), 4)
	rig.Equal(t, "calls with a made-up id", a.Admitted(1, api.URL, rig.NewTrace()), 0)
	rig.Equal(t, "fallbacks", agent.Metric(fallbackMetric), 0)
}

func TestReceivedSaysWhyItFallsBack(t *testing.T) {
	t.Parallel()
	node, agent, a, _, api := relayWorld(t, "local: 5, global: 0")
	rig.Equal(t, "admitted before", a.Admitted(1, api.URL, rig.NewTrace()), 0)

	id := rig.NewTrace()
	visitOverTLS(t, node.Function("/visitor"), a, swallowBody, id)
	rig.Equal(t, "admitted after", a.Admitted(10, api.URL, id), 5)
	rig.Equal(t, "metric", agent.Metric(fallbackMetric, "function=a", "reason=tls"), 1)
	for _, status := range []string{node.CLI("status"), node.CLI("status", "--json")} {
		if !strings.Contains(status, "requests arrive over TLS") {
			t.Errorf("status does not give the reason:\n%s", status)
		}
	}
}

func TestReceivedFunctionsComeAndGo(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	node.Policy("all.yaml", rig.Policy("", "/fn/*", "local: 5, global: 0", "traces: received"))
	api, visitor := node.Remote().Serve(80, nil), node.Function("/visitor")
	agent := node.Start()
	openMaps := func() (count int) {
		fds, err := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", agent.PID))
		rig.Check(t, err)
		for _, fd := range fds {
			if target, _ := os.Readlink(fd); target == "anon_inode:bpf-map" {
				count++
			}
		}
		return count
	}
	before := openMaps()

	for i := range 5 {
		f := node.Container(fmt.Sprint("/fn/", i))
		rig.Equal(t, "a made-up id", f.Admitted(1, api.URL, rig.NewTrace()), 0)
		client := f.Client()
		front := f.Serve(80, callWithTrace(client, api.URL, keepTrace))
		rig.Equal(t, "a received id", visitor.Get(front.URL, rig.NewTrace()).Status, http.StatusOK)
		rig.Equal(t, "fallbacks", agent.Metric(fallbackMetric), 0)
		rig.Equal(t, "maps", openMaps(), before)
		client.CloseIdleConnections()
		f.Remove()
	}
	agent.AwaitMetric(0, "egress_guard_inbound_requests_total")
	rig.Await(t, "open maps", openMaps, before)
}

func TestReceivedFollowsAReload(t *testing.T) {
	t.Parallel()
	node, agent, a, front, api := relayWorld(t, "local: 5, global: 0")
	id := rig.NewTrace()
	node.Function("/visitor").Get(front.URL, id)
	rig.Equal(t, "programs", ingressPrograms(t, a.Cgroup), "on_arrival on_tap")

	node.Policy("a.yaml", receivedPolicy("local: 1000000, global: 0"))
	rig.Await(t, "admitted past the old budget", func() int { return a.Admitted(5, api.URL, id) }, 5)
	rig.Equal(t, "a made-up id after an edit", a.Admitted(1, api.URL, rig.NewTrace()), 0)

	node.Policy("a.yaml", rig.Policy("a", "/fn/a", "local: 5, global: 0"))
	rig.Await(t, "a made-up id without the option", func() int { return a.Admitted(1, api.URL, rig.NewTrace()) }, 1)
	rig.Equal(t, "ids without the option", agent.Metric("egress_guard_inbound_traces"), 0)
	rig.Equal(t, "programs without the option", ingressPrograms(t, a.Cgroup), "on_arrival on_tap")

	// The function has been serving unobserved, so its ids cannot be judged yet.
	node.Policy("a.yaml", receivedPolicy("local: 5, global: 0"))
	agent.AwaitMetric(1, fallbackMetric, "reason=earlier_requests")
	rig.Equal(t, "an unknown id with the option back", a.Admitted(1, api.URL, rig.NewTrace()), 1)
}

func TestReceivedBehindASidecarThatEndsTLS(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", receivedPolicy("local: 5, global: 0")+"skip: {ports: [8080]}\n")
	app := node.Container("/fn/a/app")
	sidecar := app.Sibling("/fn/a/sidecar")
	agent := node.Start()
	app.Serve(8080, callWithTrace(app.Client(), api.URL, keepTrace))

	visitOverTLS(t, node.Function("/visitor"), sidecar, callWithTrace(sidecar.Client(), "http://127.0.0.1:8080", keepTrace), rig.NewTrace())
	rig.Equal(t, "calls that reached the API", api.Requests(), 1)
	rig.Equal(t, "calls with a made-up id", app.Admitted(1, api.URL, rig.NewTrace()), 0)
	rig.Equal(t, "fallbacks", agent.Metric(fallbackMetric), 0)
}
