package e2e

import (
	"bufio"
	"io"
	"net"
	"net/http"
	"testing"

	"egress-guard/tests/rig"
)

func TestAPlaceComesBackHoweverADirectCallEnds(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	remote := node.Remote()
	api, slow := remote.Serve(80, nil), remote.Listen(81)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", "local: 5, global: 1000000, concurrent: 1"))
	agent := node.Start()
	a := node.Function("/fn/a")

	send := func(conn net.Conn, text string) {
		_, err := io.WriteString(conn, text)
		rig.Check(t, err)
	}
	const request = "GET / HTTP/1.1\r\nHost: slow\r\n\r\n"
	// wait makes a call that takes the only place, and returns both ends of its connection.
	wait := func() (client, server *net.TCPConn) {
		client = a.Dial(remote.Addr(81))
		send(client, request)
		accepted, err := slow.Accept()
		rig.Check(t, err)
		t.Cleanup(func() { _ = accepted.Close() })
		_, err = http.ReadRequest(bufio.NewReader(accepted))
		rig.Check(t, err)

		reply := a.Get(api.URL, rig.Untraced)
		rig.Equal(t, "budget", rig.Refused(t, reply).Budget, "concurrent")
		rig.Equal(t, "Retry-After", reply.Header.Get("Retry-After"), "1")
		return client, accepted.(*net.TCPConn)
	}

	for _, c := range []struct {
		name string
		end  func(client, server *net.TCPConn)
	}{
		{"a head", func(_, server *net.TCPConn) { send(server, "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n") }},
		{"bytes that are no response", func(_, server *net.TCPConn) { send(server, "nonsense\r\n") }},
		{"the function's close", func(client, _ *net.TCPConn) { _ = client.Close() }},
		{"the server's close", func(_, server *net.TCPConn) { _ = server.Close() }},
		{"the server's reset", func(_, server *net.TCPConn) { _, _ = server.SetLinger(0), server.Close() }},
		{"a takeover and a head", func(client, server *net.TCPConn) {
			refused := agent.Requests("a", "refused")
			send(client, request)
			agent.AwaitMetric(refused+1, "egress_guard_requests_total", "decision=refused")
			rig.Refused(t, a.Get(api.URL, rig.Untraced))
			send(server, "HTTP/1.1 204 No Content\r\n\r\n")
		}},
	} {
		c.end(wait())
		rig.Eventually(t, "a place after "+c.name, func() bool { return a.Get(api.URL, rig.Untraced).Status == http.StatusOK })
	}
	rig.Equal(t, "peak", agent.Metric("egress_guard_budget_peak_requests", "budget=concurrent"), 2)

	t.Log("A call that has had its answer is never in the way of the next, on either kind of connection.")
	direct, relayed := a.Open(remote.Addr(80)), a.Open(remote.Addr(80)).Relay()
	for range rig.Scale(200, 20) {
		rig.Equal(t, "direct", direct.Get("/", rig.Untraced).Status, http.StatusOK)
		rig.Equal(t, "relayed", relayed.Get("/", rig.Untraced).Status, http.StatusOK)
	}

	t.Log("A successor begins with every place free.")
	wait()
	agent.Upgrade()
	rig.Equal(t, "after an upgrade", a.Get(api.URL, rig.Untraced).Status, http.StatusOK)
}
