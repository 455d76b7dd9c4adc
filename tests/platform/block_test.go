//go:build platform

package platform

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"egress-guard/tests/pki"
	"egress-guard/tests/rig"
)

const blockedMetric = "egress_guard_blocked"

func TestBlockEndsAnUntracedLoopOnAPooledConnection(t *testing.T) {
	p := Start(t, Config{
		Policy:    rig.Policy("", Cgroup("*"), budgets, "skip: {ports: [7001]}"),
		Functions: pair(Deno, false),
	})
	node, a, b := p.Nodes[0], p.instance("a"), p.instance("b")
	remote := p.network.Remote()
	guarded, skipped := remote.ServeTCP(7000, echo), remote.ServeTCP(7001, echo)

	for _, older := range []bool{false, true} {
		t.Run(fmt.Sprint("older than the agent: ", older), func(t *testing.T) {
			if older {
				p.Agents[0].Stop()
			}
			own, spared, neighbours := talk(t, a.container.Dial(guarded)), talk(t, a.container.Dial(skipped)), talk(t, b.container.Dial(guarded))
			wait := p.For(t).Begin(Loop{Through: ab, Shape: Background, Over: HTTPS, Hops: 1e6})
			if older {
				p.Agents[0] = node.Start()
			}
			// No budget sees these calls, so the loop runs on past them all.
			hops := func() int { return strings.Count(a.process.Stdout(), "\n") }
			before := hops()
			rig.Eventually(t, "the loop outruns its budgets", func() bool { return hops() > before+global })

			began := time.Now()
			wantText(t, node.CLI("block", Cgroup("a")), "Blocked /fn/a until", "Cut 2 connections")
			t.Logf("block returned after %v", time.Since(began))
			atReturn := hops()
			loop := wait()
			if len(loop.Failed()) != 1 || loop.Failed()[0].Caller != "a" {
				t.Errorf("want one call of a to fail and end the loop: %v", loop)
			}
			// One call may have been answered before the cut, one was cut, and one is refused.
			if more := hops() - atReturn; more > 3 {
				t.Errorf("a went round %d more times after block had returned", more)
			}
			wantReset(t, own)
			talk(t, spared)
			talk(t, neighbours)

			node.CLI("unblock", Cgroup("a"))
			for _, conn := range []net.Conn{spared, neighbours} {
				rig.Check(t, conn.Close())
			}
		})
		if t.Failed() {
			return
		}
	}
}

func TestOrdersLastAndReachEveryNode(t *testing.T) {
	network := rig.NewNetwork(t)
	p := &Platform{t: t, network: network}
	flags := []string{"--store", p.startStore(), "--store-timeout", "30s"}
	server := network.Remote()
	server.Serve(80, nil)
	url := "http://" + server.Addr(80) + "/"

	first, second := network.Node(), network.Node()
	here, there, neighbour := first.Function("/fn/cart"), second.Function("/fn/cart"), second.Function("/fn/cart2")
	for _, node := range []*rig.Node{first, second} {
		node.Policy(policyFile, rig.Policy("", "/fn/*", "local: 2, global: 3"))
	}
	agent, other := first.Start(flags...), second.Start(flags...)
	wantBlocked := func(f *rig.Function) {
		t.Helper()
		rig.Equal(t, "budget", rig.Refused(t, f.Get(url, rig.NewTrace())).Budget, "blocked")
	}

	wantText(t, first.TryCLI("block", "/fn/crt").Stderr, `did you mean "/fn/cart"?`)
	wantText(t, first.CLI("__complete", "block", "/f"), "/fn/cart\n")

	relayed := there.Open(server.Addr(80)).Relay()
	open := talk(t, there.Dial(server.ServeTCP(7000, echo)))
	began := time.Now()
	wantText(t, first.CLI("block", "/fn/cart"), "other nodes follow")
	wantReset(t, open)
	t.Logf("the block reached the second node after %v", time.Since(began))
	if err := relayed.AwaitEnd(); errors.Is(err, io.EOF) {
		t.Error("the relayed connection was closed, and not cut")
	}
	rig.Await(t, "relays", other.Relays, 0)
	wantBlocked(there)
	rig.Equal(t, "the neighbour's calls", neighbour.Admitted(1, url, rig.NewTrace()), 1)
	rig.Equal(t, "blocked functions", other.Metric(blockedMetric), 1)
	rig.Equal(t, "refusals", other.Metric("egress_guard_over_budget_total", "budget=blocked"), 1)
	wantText(t, second.CLI("status"), "BLOCKED", "until 'egress-guard unblock'")
	other.AwaitOutput("function blocked")

	agent = agent.Upgrade()
	wantBlocked(here)
	// With no store to ask, only the state directory can tell of the block.
	agent.Kill()
	agent = first.Start("--store", "redis://"+server.Addr(1))
	wantBlocked(here)
	wantText(t, first.CLI("unblock", "/fn/cart"), "Unblocked /fn/cart", "this node alone")
	rig.Equal(t, "calls after unblock", here.Admitted(1, url, rig.NewTrace()), 1)
	wantBlocked(there)
	agent.Stop() // the store has yet to hear of the unblock
	agent = first.Start(flags...)
	other.AwaitMetric(0, blockedMetric)

	wantText(t, second.CLI("block", "/fn/cart", "--for", "1h"), "from now")
	agent.AwaitMetric(1, blockedMetric)
	second.CLI("block", "/fn/cart", "--for", "1s")
	agent.AwaitMetric(0, blockedMetric)
	other.AwaitMetric(0, blockedMetric)

	// All is spent on the second node, and reset from the first.
	freed, kept := rig.NewTrace(), rig.NewTrace()
	rig.Equal(t, "calls of a trace", there.Admitted(3, url, freed)+there.Admitted(3, url, kept), 4)
	rig.Equal(t, "untraced calls", there.Admitted(4, url, rig.Untraced)+neighbour.Admitted(4, url, rig.Untraced), 6)
	reset := func(subject string, f *rig.Function, trace rig.Trace, budget int) {
		t.Helper()
		began := time.Now()
		wantText(t, first.CLI("reset", subject), "Reset the")
		rig.Eventually(t, "a call passes", func() bool { return f.Get(url, trace).Status == http.StatusOK })
		t.Logf("the reset reached the second node after %v", time.Since(began))
		rig.Equal(t, "further calls", f.Admitted(budget, url, trace), budget-1)
	}
	reset(string(freed), there, freed, 2)
	rig.Equal(t, "untraced calls after a trace's reset", there.Admitted(1, url, rig.Untraced), 0)
	reset("/fn/cart", there, rig.Untraced, 3)
	rig.Equal(t, "calls of another trace", there.Admitted(1, url, kept), 0)
	rig.Equal(t, "calls of another function", neighbour.Admitted(1, url, rig.Untraced), 0)
}

func TestAPolicyChangeReachesUnreadConnections(t *testing.T) {
	network := rig.NewNetwork(t)
	node, server, issuer := network.Node(), network.Remote(), pki.New(t)
	config := &tls.Config{Certificates: []tls.Certificate{issuer.Issue("shut.test", "read.test", "other.test")}}
	address := server.ServeTCP(443, func(conn *net.TCPConn) {
		secure := tls.Server(conn, config)
		_, _ = io.Copy(secure, secure)
	})
	function := node.Container("/fn/a")
	policy := func(mode string, global int, more string) string {
		return fmt.Sprintf("cgroup: /fn/a\nmode: %s\nrules: [{matches: 'shut', ttl: 60, budget: {local: 5, global: %d}}]\n%s", mode, global, more)
	}
	node.Policy(policyFile, policy("enforce", 5, ""))
	agent := node.Start("--ca-dir", node.Inspect("read.test").CADir)
	dial := func(name string) net.Conn {
		return talk(t, tls.Client(held(t, function, function.Dial(address)), &tls.Config{ServerName: name, RootCAs: issuer.Pool}))
	}
	shut, read, other := dial("shut.test"), dial("read.test"), dial("other.test")
	p := &Platform{t: t, Nodes: []*rig.Node{node}, Agents: []*rig.Agent{agent.Upgrade()}}
	const inspect = "tls: {inspect: [read.test]}"

	p.SetPolicy(policy("observe", 0, inspect))
	talk(t, shut)
	talk(t, read)

	p.SetPolicy(policy("enforce", 0, ""))
	wantReset(t, shut)
	talk(t, read)

	p.SetPolicy(policy("enforce", 0, inspect))
	wantReset(t, read)
	talk(t, other)
}

// held has a process of the function keep a socket open, as its own would. The rig
// passes sockets to the test, where the agent does not look for them.
func held(t *testing.T, f *rig.Function, conn *net.TCPConn) net.Conn {
	t.Helper()
	file, err := conn.File()
	rig.Check(t, err)
	defer file.Close()
	holder := exec.Command("sleep", "600")
	holder.ExtraFiles = []*os.File{file}
	f.Spawn(holder)
	rig.Check(t, syscall.SetNonblock(int(file.Fd()), true))
	return conn
}

func echo(conn *net.TCPConn) { _, _ = io.Copy(conn, conn) }

// talk checks that a connection to echo works, with bytes that are not HTTP.
func talk(t *testing.T, conn net.Conn) net.Conn {
	t.Helper()
	rig.Check(t, conn.SetDeadline(time.Now().Add(rig.Patience)))
	_, err := conn.Write([]byte{0, 1, 2, 3})
	rig.Check(t, err)
	_, err = io.ReadFull(conn, make([]byte, 4))
	rig.Check(t, err)
	return conn
}

// wantReset checks that an idle connection is cut.
func wantReset(t *testing.T, conn net.Conn) {
	t.Helper()
	if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, syscall.ECONNABORTED) && !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("want the connection to be cut, got %v", err)
	}
}

func wantText(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("want %q in:\n%s", part, text)
		}
	}
}
