package e2e

import (
	"fmt"
	"io"
	"os"
	"testing"

	"golang.org/x/sys/unix"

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

// A socket has its flow in a seat until it is closed, unless another socket has that seat.
func TestAConnectionIsGuardedToItsLastByteWhereverItsFlowIs(t *testing.T) {
	t.Parallel()
	w := newWiretap(t)
	rig.Eventually(t, "a socket has a seat", func() bool {
		client, server := w.connect()
		defer closeEach([]*wireEnd{client, server})
		return w.agent.TakenSeats() > 0
	})
	sendOnClose := func(e *wireEnd, text string) {
		raw, err := e.SyscallConn()
		rig.Check(t, err)
		rig.Check(t, raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_TCP, unix.TCP_CORK, 1) }))
		rig.Check(t, err)
		e.send(text)
		e.Close()
	}
	spent := w.spentTrace()

	for _, prepare := range []func(){func() {}, w.agent.TakeAllSeats} {
		prepare()
		t.Log("a request that leaves after the close is charged")
		client, server := w.connect()
		sendOnClose(client, tracedGet(spent))
		if got, err := io.ReadAll(server); len(got) > 0 || os.IsTimeout(err) {
			t.Errorf("the server got %q and %v, want only the end", got, err)
		}

		t.Log("a body that leaves after the close is not taken for a request")
		client, server = w.connect()
		body := tracedGet(spent)
		client.say(server, tracedRequest("POST", rig.NewTrace(), fmt.Sprintf("Content-Length: %d\r\n", len(body))))
		server.say(client, "HTTP/1.1 100 Continue\r\n\r\n")
		sendOnClose(client, body)
		server.want(body)

		t.Log("a relay carries what leaves after the close")
		client, server = w.connectRelayed()
		last := tracedGet(rig.NewTrace())
		sendOnClose(client, last)
		server.want(last)
		server.wantEnd(io.EOF)
	}
	w.wantRequests(2+2*5, 2*2)
}
