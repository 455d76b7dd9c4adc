package e2e

import (
	"net/http"
	"testing"

	"egress-guard/tests/rig"
)

func TestWhatIsNotQuiteHTTPPasses(t *testing.T) {
	t.Parallel()
	w := newUnguardedWiretap(t)
	w.node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	w.node.Policy("observed.yaml", rig.Policy("observed", "/fn/observed", twoEach, "mode: observe"))
	w.node.Policy("unmatched.yaml", "key: unmatched\ncgroup: /fn/unmatched\nrules: [{matches: /billing, ttl: 60, budget: {"+twoEach+"}}]")
	w.agent = w.node.Start()
	observed, unmatched := w.function.Sibling("/fn/observed"), w.function.Sibling("/fn/unmatched")
	address := w.remote.Addr(wiretapPort)

	w.run("raw bytes after a 200 are opaque", func(t *testing.T, w *wiretap) {
		for name, connect := range map[string]func() (client, server *wireEnd){
			"enforcing": func() (client, server *wireEnd) { return w.connect() },
			"relayed":   func() (client, server *wireEnd) { return w.connectRelayed() },
			"observing": func() (client, server *wireEnd) { return wire(t, observed, address, w.listener) },
		} {
			for _, first := range []string{"\x01\x00\x00\x00", "ls -l\n", "l"} {
				t.Logf("%s, beginning with %q", name, first)
				client, server := connect()
				opaque := w.agent.Metric("egress_guard_connections_total", "protocol=opaque")

				// This is how Docker attaches to a container.
				client.say(server, tracedRequest("POST", rig.NewTrace(), "Content-Length: 0\r\n"))
				server.say(client, "HTTP/1.1 200 OK\r\nContent-Type: application/vnd.docker.raw-stream\r\n\r\n")
				for _, input := range []string{first, "\x03", "exit\r\n\r\n"} {
					client.say(server, input)
					server.say(client, "$ "+input)
				}

				w.agent.AwaitMetric(opaque+1, "egress_guard_connections_total", "protocol=opaque")
			}
		}
	})

	w.run("only enforcing rejects ambiguous framing", func(t *testing.T, w *wiretap) {
		const ambiguous = "POST / HTTP/1.1\r\nHost: api\r\nContent-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n"
		for _, f := range []*rig.Function{observed, unmatched} {
			client, server := wire(t, f, address, w.listener)
			client.say(server, ambiguous)
			server.say(client, plainOK)
			client.call(server, rig.NewTrace())
		}
		client, _ := w.connect()
		client.send(ambiguous)
		client.wantLast(http.StatusBadRequest)
	})
}
