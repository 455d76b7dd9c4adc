package e2e

import (
	"errors"
	"io"
	"net"
	"net/http"
	"syscall"
	"testing"
	"time"

	"egress-guard/tests/rig"
)

func TestAfterACrashConnectionsGoDirectAndAreCounted(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn/*", twoEach))
	functions := []*rig.Function{node.Function("/fn/host"), node.Container("/fn/container")}
	agent := node.Start()
	var sessions []*rig.Session
	for _, f := range functions {
		sessions = append(sessions, f.Open(api.Addr).Relay())
	}

	agent.Kill()

	// A clean end could pass for the end of a response.
	for _, session := range sessions {
		if err := session.AwaitEnd(); !errors.Is(err, syscall.ECONNRESET) {
			t.Errorf("a relayed connection ended with %v, want a reset", err)
		}
	}
	functions = append(functions, node.Container("/fn/born-later"))
	for _, f := range functions {
		retransmitted := f.Host.TCPCounter("TCPSynRetrans")
		wantUnguarded(t, f, api.URL)
		wantUnguarded(t, f, api.URL6)
		rig.Equal(t, "retransmitted SYNs", f.Host.TCPCounter("TCPSynRetrans"), retransmitted)
	}
	direct := functions[1].Open(api.Addr)

	agent = node.Start()

	rig.Equal(t, "direct connections", agent.Metric("egress_guard_kernel_decisions_total", "function=a", "decision=direct"), 3*6+1)
	for _, f := range functions {
		wantGuarded(t, f, api.URL)
		wantGuarded(t, f, api.URL6)
	}
	rig.Equal(t, "a connection from in between", direct.Get("/", rig.Untraced).Status, http.StatusOK)
}

func TestASYNHeldAtTheCrashGoesDirect(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	address := node.Remote().ServeTCP(80, func(conn *net.TCPConn) { io.WriteString(conn, "hello") })
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	agent := node.Start(rig.NeverStalls)

	// The SYN is held because the agent has yet to prepare the namespace.
	agent.Freeze()
	a := node.Container("/fn/a")
	socket, err := a.Connect("tcp", address)
	rig.Check(t, err)
	defer socket.Close()
	rig.Equal(t, "sockets connecting", connecting(a.Host), 1)
	agent.Kill()

	rig.Check(t, socket.SetDeadline(time.Now().Add(rig.Patience)))
	greeting, err := io.ReadAll(socket)
	rig.Check(t, err)
	rig.Equal(t, "greeting", string(greeting), "hello")
}

func TestDenyRefusesWhileNoAgentRuns(t *testing.T) {
	t.Parallel()
	for name, end := range map[string]func(*rig.Agent){"crash": (*rig.Agent).Kill, "exit": (*rig.Agent).Stop} {
		t.Run(name, func(t *testing.T) {
			node := rig.NewNode(t)
			remote := node.Remote()
			api, database := remote.Serve(80, nil), remote.Serve(5432, nil)
			node.Policy("strict.yaml", rig.Policy("strict", "/strict/*", twoEach, "onAgentDown: deny"))
			node.Policy("lax.yaml", rig.Policy("lax", "/lax", twoEach))
			strict, lax := node.Container("/strict/old"), node.Function("/lax")
			agent := node.Start()
			wantGuarded(t, strict, api.URL)

			end(agent)

			for _, f := range []*rig.Function{strict, node.Function("/strict/born-later")} {
				wantDialError(t, f, api.Addr, syscall.ECONNREFUSED)
				wantDialError(t, f, api.Addr6, syscall.ECONNREFUSED)
				wantUnguarded(t, f, database.URL)
			}
			wantUnguarded(t, lax, api.URL)
			wantUnguarded(t, node.Function("/other"), api.URL)

			agent = node.Start()
			wantGuarded(t, strict, api.URL)
			rig.Equal(t, "denied", agent.Metric("egress_guard_kernel_decisions_total", "function=strict", "decision=denied"), 4)

			end(agent)
			node.CLI("uninstall")
			wantUnguarded(t, strict, api.URL)
		})
	}
}
