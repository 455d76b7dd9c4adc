package e2e

import (
	"crypto/tls"
	"net/http"
	"syscall"
	"testing"

	"egress-guard/tests/pki"
	"egress-guard/tests/rig"
)

func TestOlderConnectionsAreAdopted(t *testing.T) {
	t.Parallel()
	w := newUnguardedWiretap(t)
	address := w.remote.Addr(wiretapPort)
	// A loop spins on the connection, and meets no budget.
	spin := func(f *rig.Function) (client, server *wireEnd) {
		client, server = wire(t, f, address, w.listener)
		for trace, i := rig.NewTrace(), 0; i < 3; i++ {
			client.call(server, trace)
		}
		return client, server
	}
	wantUnguardedConnections := func(function string, want int) {
		t.Helper()
		rig.Await(t, "unguarded connections of "+function, func() int { return attachmentOf(t, w.node, function).UnguardedConnections }, want)
	}

	t.Log("connections older than the agent")
	client, server := spin(w.function)
	doubted, doubtedServer := spin(w.function)
	uploading, uploadServer := w.connect()
	firstHalf, secondHalf := halves(framing(sized).request(decoys(1000)))
	uploading.say(uploadServer, firstHalf+"GET")
	issuer := pki.New(t)
	secure, https := w.remote.ServeHTTPS(443, issuer.Issue("unread.test"), nil), w.function.Client()
	https.Transport.(*http.Transport).TLSClientConfig = &tls.Config{ServerName: "unread.test", RootCAs: issuer.Pool}
	wantHTTPS := func() {
		t.Helper()
		for range 3 {
			_, err := rig.Fetch(https, secure.URL, rig.Untraced)
			rig.Check(t, err)
		}
	}
	wantHTTPS()
	visitor, echo := wire(t, w.node.Function("/visitor"), w.function.Host.Addr(7), w.function.Listen(7))
	w.node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	w.agent = w.node.Start()
	wantUnguardedConnections("a", 4)

	client.wantCharged(server)
	w.wantRequests(3, 1)
	wantUnguardedConnections("a", 3)

	t.Log("an upload that was half way goes on, and the next request is charged")
	uploading.say(uploadServer, secondHalf[len("GET"):])
	uploadServer.say(uploading, plainOK)
	uploading.wantCharged(uploadServer)
	w.wantRequests(6, 2)

	t.Log("a response may be under way at the first request, so its refusal is a reset")
	doubted.send(tracedGet(w.spentTrace()))
	doubted.wantEnd(syscall.ECONNRESET)
	wantNothingArrived(t, doubtedServer)
	w.wantRequests(8, 3)

	t.Log("TLS cannot be read, and stays listed")
	wantHTTPS()
	wantUnguardedConnections("a", 1)

	t.Log("what the function sends as a server is no request, whatever it looks like")
	lateVisitor, lateEcho := wire(t, w.node.Function("/visitor"), w.function.Host.Addr6(8), w.function.Listen(8))
	for range 3 {
		visitor.say(echo, plainGet)
		echo.say(visitor, plainGet)
		lateVisitor.say(lateEcho, plainGet)
		lateEcho.say(lateVisitor, plainGet)
	}
	w.wantRequests(8, 3)

	t.Log("a connection older than its policy, in a namespace that the agent was not in")
	client, server = spin(w.node.Container("/fn/b"))
	w.node.Policy("b.yaml", rig.Policy("b", "/fn/b", twoEach))
	w.agent.AwaitMetric(2, "egress_guard_policies")
	rig.Eventually(t, "the namespace is prepared", func() bool { return attachmentOf(t, w.node, "b").interfaces() != "" })
	client.wantCharged(server)
	wantUnguardedConnections("b", 0)

	t.Log("a connection made while no agent ran")
	w.agent.Kill()
	client, server = spin(w.function)
	w.agent = w.node.Start()
	client.wantCharged(server)
	w.wantRequests(3, 1)
}
