package e2e

import (
	"io"
	"os"
	"testing"

	"egress-guard/tests/rig"
)

func TestSlotsAreFreedHoweverAConnectionEnds(t *testing.T) {
	t.Parallel()
	w := newWiretap(t)
	kinds := []func() (client, server *wireEnd){
		func() (client, server *wireEnd) { return w.connect() },
		func() (client, server *wireEnd) { return w.connectRelayed() },
		func() (client, server *wireEnd) {
			client, server = w.connect()
			client.call(server, rig.NewTrace())
			return client, server
		},
		func() (client, server *wireEnd) {
			client, server = w.connect(rig.MPTCP())
			client.call(server, rig.NewTrace())
			return client, server
		},
		func() (client, server *wireEnd) {
			client, server = w.connect()
			client.say(server, "\x00not HTTP")
			return client, server
		},
	}
	abort := func(e *wireEnd) {
		rig.Check(t, e.SetLinger(0))
		e.Close()
	}
	// The other end closes once it has read all that there is.
	follow := func(e *wireEnd) {
		if _, err := io.Copy(io.Discard, e); os.IsTimeout(err) {
			t.Fatal("the end of a connection was not passed on")
		}
		e.Close()
	}
	endings := []func(client, server *wireEnd){
		func(client, server *wireEnd) { client.Close(); follow(server) },
		func(client, server *wireEnd) { server.Close(); follow(client) },
		func(client, server *wireEnd) { abort(client); follow(server) },
		func(client, server *wireEnd) { abort(server); follow(client) },
		func(client, server *wireEnd) { // with a request that the agent has yet to release
			request := framing(chunked).request(decoys(5000))
			client.send(request)
			client.Close()
			server.want(request)
			follow(server)
		},
		func(client, server *wireEnd) { // inside a head
			client.send("GET / HTTP/1.1\r\nHo")
			client.Close()
			follow(server)
		},
	}

	wantOpen := func(when string, count int) {
		t.Helper()
		rig.Await(t, "open connections "+when, w.agent.OpenConnections, count)
		rig.Await(t, "slots in use "+when, w.agent.UsedSlots, count)
	}

	var ends []func()
	for _, open := range kinds {
		for _, end := range endings {
			client, server := open()
			ends = append(ends, func() { end(client, server) })
		}
	}
	wantOpen("at first", len(ends))
	for i, end := range ends {
		t.Logf("kind %d, ending %d", i/len(endings), i%len(endings))
		end()
	}
	wantOpen("after each ending", 0)

	// These end while no agent runs, all but the last.
	var open []*wireEnd
	for _, kind := range kinds {
		client, server := kind()
		open = append(open, client, server)
	}
	w.agent.Kill()
	closeEach(open[:len(open)-2])
	w.agent = w.node.Start()
	wantOpen("after a crash", 1)
	closeEach(open)
	wantOpen("at last", 0)
	rig.Await(t, "relays", w.agent.Relays, 0)
	rig.Await(t, "seats taken", w.agent.TakenSeats, 0)
}
