package e2e

import (
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"egress-guard/tests/rig"
)

// callOnward makes f serve a function that calls the next one's port on every
// request, and passes the answer back. The hops left are in the path, so that
// a loop ends even if the guard fails to end it.
func callOnward(f *rig.Function, port int, next string, trace func(*http.Request) rig.Trace) *rig.Server {
	return f.Serve(port, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		left, _ := strconv.Atoi(r.URL.Path[1:])
		if left == 0 {
			return
		}
		reply, err := f.TryGet(fmt.Sprintf("http://%s/%d", next, left-1), trace(r))
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadGateway)
			return
		}
		w.WriteHeader(reply.Status)
		io.WriteString(w, reply.Body)
	}))
}

func passTraceOn(r *http.Request) rig.Trace {
	_, rest, _ := strings.Cut(r.Header.Get("traceparent"), "-")
	id, _, _ := strings.Cut(rest, "-")
	return rig.Trace(id)
}

func TestALoopOfTwoFunctionsEndsAtLocal(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", "local: 9, global: 100"))
	node.Policy("b.yaml", rig.Policy("b", "/fn/b", "local: 9, global: 100"))
	agent := node.Start()
	a, b, visitor := node.Function("/fn/a"), node.Container("/fn/b"), node.Function("/visitor")
	serverA := callOnward(a, 80, b.Host.Addr(80), passTraceOn)
	serverB := callOnward(b, 80, a.Host.Addr(80), passTraceOn)

	trace := rig.NewTrace()
	refusal := rig.Refused(t, visitor.Get(serverA.URL+"/50", trace))

	rig.Equal(t, "calls from a to b", serverB.Requests(), 5)
	rig.Equal(t, "calls from b to a, and the visit", serverA.Requests(), 4+1)
	rig.Equal(t, "function", refusal.Function, "b")
	rig.Equal(t, "trace", refusal.TraceID, string(trace))
	rig.Equal(t, "a allowed", agent.Requests("a", "allowed"), 5)
	rig.Equal(t, "b allowed", agent.Requests("b", "allowed"), 4)
	rig.Equal(t, "b refused", agent.Requests("b", "refused"), 1)
}

func TestUntracedSelfCallsOfSeveralProcessesEndAtGlobal(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", "local: 100, global: 17"))
	node.Start()
	visitor := node.Function("/visitor")
	workers := []*rig.Function{node.Function("/fn/a"), node.Function("/fn/a"), node.Container("/fn/a/worker")}

	var servers []*rig.Server
	for i, worker := range workers {
		servers = append(servers, callOnward(worker, 8000+i, rig.Addr(localhost, 8000+i), passTraceOn))
	}
	replies := make([]rig.Reply, len(servers))
	var visits sync.WaitGroup
	for i, server := range servers {
		visits.Go(func() { replies[i], _ = visitor.TryGet(server.URL+"/50", rig.Untraced) })
	}
	visits.Wait()

	calls := -len(servers) // the visits are not the function's
	for i, server := range servers {
		calls += server.Requests()
		rig.Equal(t, "budget", rig.Refused(t, replies[i]).Budget, "global")
	}
	rig.Equal(t, "self-calls", calls, 17)
}

func TestConcurrentTracesDoNotMix(t *testing.T) {
	t.Parallel()
	const budget, racers = 10, 4
	node := rig.NewNode(t)
	var mu sync.Mutex
	arrived := map[rig.Trace]int{}
	api := node.Remote().Serve(80, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		mu.Lock()
		defer mu.Unlock()
		arrived[passTraceOn(r)]++
	}))
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", "local: 10, global: 0"))
	node.Start()
	client := node.Function("/fn/a").Client()

	traces := make([]rig.Trace, rig.Scale(16, 4))
	var calls sync.WaitGroup
	for i := range traces {
		traces[i] = rig.NewTrace()
		for range racers {
			calls.Go(func() {
				for range budget {
					if _, err := rig.Fetch(client, api.URL, traces[i]); err != nil {
						t.Error(err)
					}
				}
			})
		}
	}
	calls.Wait()

	mu.Lock()
	defer mu.Unlock()
	for _, trace := range traces {
		rig.Equal(t, "requests of "+string(trace), arrived[trace], budget)
	}
}

func TestTheRefusalSaysWhyAndForHowLong(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("checkout", "/fn/a", "local: 2, global: 5"))
	agent := node.Start()
	session, trace := node.Function("/fn/a").Open(api.Addr), rig.NewTrace()

	var reply rig.Reply
	for range 6 {
		reply = session.Get("/pay?card=top-secret", trace)
	}

	refusal := rig.Refused(t, reply)
	wait := refusal.RetryAfterMs
	if wait <= 0 || wait > 3600_000 {
		t.Errorf("retryAfterMs is %d, outside the window", wait)
	}
	rig.Equal(t, "body", refusal, rig.Refusal{
		Title: "Too Many Requests", Status: 429, Name: "RateLimitError",
		Detail:       fmt.Sprintf("Rate limit exceeded for trace %s. Retry after %dms.", trace, wait),
		RetryAfterMs: wait, Budget: "local", Limit: 2, Function: "checkout", TraceID: string(trace),
	})
	for name, want := range map[string]string{
		"Content-Type":  "application/problem+json",
		"Retry-After":   strconv.Itoa((wait + 999) / 1000),
		"Cache-Control": "no-store",
		"Proxy-Status":  "egress-guard; error=http_request_error",
	} {
		rig.Equal(t, name, reply.Header.Get(name), want)
	}

	// One trace is spent; another follows on the same connection.
	rig.Equal(t, "another trace", session.Get("/", rig.NewTrace()).Status, http.StatusOK)
	rig.Equal(t, "requests upstream", api.Requests(), 3)

	metrics, err := agent.Fetch("/metrics")
	rig.Check(t, err)
	agent.Stop()
	rig.Equal(t, "trace id in metrics", strings.Contains(metrics.Body, string(trace)), false)
	rig.Equal(t, "query in logs", strings.Contains(agent.Logs(), "top-secret"), false)
	logged := 0
	for line := range strings.Lines(agent.Logs()) {
		if strings.Contains(line, string(trace)) && strings.Contains(line, "checkout") {
			logged++
		}
	}
	rig.Equal(t, "log lines for four refusals", logged, 1)
}

func policyWithWindow(ttl time.Duration, budget string) string {
	return fmt.Sprintf("key: a\ncgroup: /fn/a\nrules: [{matches: \".*\", ttl: %s, budget: {%s}}]\n", ttl, budget)
}

func TestTheWindowResets(t *testing.T) {
	t.Parallel()
	ttl := rig.Scale(2*time.Second, 5*time.Second)
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", policyWithWindow(ttl, "local: 1, global: 1"))
	node.Start()
	session := node.Function("/fn/a").Open(api.Addr)

	// A stalled machine may miss a window, so each try has a trace of its own.
	var trace rig.Trace
	var opened time.Time
	rig.Eventually(t, "a second request is refused", func() bool {
		trace, opened = rig.NewTrace(), time.Now()
		rig.Equal(t, "first request", session.Get("/", trace).Status, http.StatusOK)
		return session.Get("/", trace).Status == http.StatusTooManyRequests
	})

	// All this asking would keep a window open if refusals extended it.
	rig.Await(t, "status", func() int { return session.Get("/", trace).Status }, http.StatusOK)
	if lasted := time.Since(opened); lasted < ttl-10*time.Millisecond {
		t.Errorf("the window lasted %v, not %v", lasted, ttl)
	}
}

func TestTheSweeperEmptiesTheTable(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", policyWithWindow(time.Second, "local: 1, global: 1"))
	agent := node.Start("--rate-limit-table-cleanup-interval", "1")
	session := node.Function("/fn/a").Open(api.Addr)

	rig.Eventually(t, "the table has entries", func() bool {
		for range 5 {
			session.Get("/", rig.NewTrace())
		}
		return agent.Metric("egress_guard_table_entries") >= 5
	})
	agent.AwaitMetric(0, "egress_guard_table_entries")
}

func TestTotalEndsALoopThatMakesUpTraces(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", "local: 3, global: 3, total: 12"))
	node.Start()
	server := callOnward(node.Function("/fn/a"), 80, node.Addr(80), func(*http.Request) rig.Trace { return rig.NewTrace() })

	refusal := rig.Refused(t, node.Function("/visitor").Get(server.URL+"/50", rig.Untraced))

	rig.Equal(t, "budget", refusal.Budget, "total")
	rig.Equal(t, "calls, and the visit", server.Requests(), 12+1)
}

func TestLifetimeEndsALoopThatObeysRetryAfter(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", policyWithWindow(rig.Scale(3*time.Second, 10*time.Second), "local: 2, global: 2, lifetime: 3"))
	node.Start()
	session, trace := node.Function("/fn/a").Open(api.Addr), rig.NewTrace()

	for range 6 {
		reply := session.Get("/", trace)
		if reply.Status == http.StatusOK {
			continue
		}
		if refusal := rig.Refused(t, reply); refusal.Budget == "lifetime" {
			rig.Equal(t, "requests upstream", api.Requests(), 3)
			rig.Equal(t, "Retry-After", reply.Header.Get("Retry-After"), "")
			rig.Equal(t, "has retryAfterMs", strings.Contains(reply.Body, "retryAfterMs"), false)
			return
		}
		seconds, err := strconv.Atoi(reply.Header.Get("Retry-After"))
		rig.Check(t, err)
		time.Sleep(time.Duration(seconds) * time.Second)
	}
	t.Errorf("the loop goes on after %d requests", api.Requests())
}

func TestObserveModeLetsALongChainThrough(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", "local: 16, global: 16", "mode: observe"))
	node.Policy("b.yaml", rig.Policy("b", "/fn/b", "local: 16, global: 16"))
	agent := node.Start()
	server, trace := callOnward(node.Function("/fn/a"), 80, node.Addr(80), passTraceOn), rig.NewTrace()

	rig.Equal(t, "status", node.Function("/visitor").Get(server.URL+"/40", trace).Status, http.StatusOK)

	rig.Equal(t, "steps, and the visit", server.Requests(), 40+1)
	rig.Equal(t, "allowed", agent.Requests("a", "allowed"), 16)
	rig.Equal(t, "would_refuse", agent.Requests("a", "would_refuse"), 24)
	rig.Equal(t, "left for an enforcing function", node.Function("/fn/b").Admitted(17, server.URL+"/0", trace), 16)
}

func TestTheFirstMatchingRuleDecides(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.json", `{"key": "a", "cgroup": "/fn/a", "rules": [
		{"matches": "/api/health$", "ttl": 3600, "budget": {"local": "unlimited", "global": "unlimited"}},
		{"matches": "^http://10[^/]*/api/", "ttl": 3600, "budget": {"local": 2, "global": 2}}]}`)
	agent := node.Start()
	a := node.Function("/fn/a")

	rig.Equal(t, "unlimited rule", a.Admitted(4, api.URL+"/api/health", rig.Untraced), 4)
	rig.Equal(t, "no rule", a.Admitted(4, api.URL+"/static", rig.Untraced), 4)
	rig.Equal(t, "limited rule", a.Admitted(4, api.URL+"/static/../%61pi/orders", rig.NewTrace()), 2)
	rig.Equal(t, "unmatched", agent.Requests("a", "unmatched"), 4)
}
