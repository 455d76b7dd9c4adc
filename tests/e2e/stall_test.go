package e2e

import (
	"errors"
	"io"
	"net/http"
	"syscall"
	"testing"
	"time"

	"egress-guard/tests/rig"
)

func TestAStalledAgentCountsAsDownUntilItGoesOn(t *testing.T) {
	t.Parallel()
	timeout := rig.Scale(2*time.Second, 10*time.Second)
	flags := rig.Scale(nil, []string{"--stall-timeout", timeout.String()}) // else the default is tested
	w := newWiretap(t, append(flags, "--tcp-keepalive", "1h")...)
	api := w.remote.Serve(8080, nil)
	w.node.Policy("strict.yaml", rig.Policy("strict", "/strict", twoEach, "onAgentDown: deny"))
	w.agent.AwaitMetric(2, "egress_guard_policies")
	strict := w.node.Container("/strict")
	denied, deniedServer := wire(t, strict, w.remote.Addr(wiretapPort), w.listener)
	denied.call(deniedServer, rig.NewTrace())
	held, heldServer := w.connect()
	upload, uploadServer := w.connect()
	download, downloadServer := w.connect()
	relayed, _ := w.connectRelayed()
	idle, idleServer := w.connectRelayed()
	// A probe would end them, as any packet does.
	rig.Check(t, errors.Join(relayed.SetKeepAlive(false), idle.SetKeepAlive(false)))
	request, response := framing(chunked).request(decoys(3000), decoys(3000)), framing(chunked).response(decoys(3000), decoys(3000))
	upload.say(uploadServer, request[:1000])
	download.say(downloadServer, tracedGet(rig.NewTrace()))
	downloadServer.say(download, response[:1000])
	spent := w.spentTrace()

	began := time.Now()
	w.agent.Suspend()

	// These are held, and their copies are still in the ring when the agent goes on.
	denied.send(tracedGet(rig.NewTrace()))
	upload.send(request[1000:])
	held.call(heldServer, spent)
	if waited := time.Since(began); waited < timeout/4 {
		t.Errorf("a request passed after %v", waited)
	}
	uploadServer.want(request[1000:])
	uploadServer.say(upload, response)
	downloadServer.say(download, response[1000:])
	denied.wantEnd(syscall.ECONNRESET)
	deniedServer.wantEnd(syscall.ECONNRESET)
	wantDialError(t, strict, api.Addr, syscall.ECONNREFUSED)
	wantUnguarded(t, w.function, api.URL)
	relayed.send(tracedGet(rig.NewTrace()))
	relayed.wantEnd(syscall.ECONNRESET)
	born, bornServer := w.connect()
	born.call(bornServer, spent)

	w.agent.Resume()

	w.agent.AwaitMetric(1, "egress_guard_stalls_total")
	w.agent.AwaitOutput("the agent was stalled")
	wantGuarded(t, w.function, api.URL)
	wantGuarded(t, strict, api.URL)
	for client, server := range map[*wireEnd]*wireEnd{
		held: heldServer, upload: uploadServer, download: downloadServer, idle: idleServer, born: bornServer,
	} {
		client.call(server, rig.NewTrace())
		client.wantCharged(server)
		rig.Check(t, client.CloseWrite())
		server.wantEnd(io.EOF)
	}
	health, err := w.agent.Fetch("/healthz")
	rig.Check(t, err)
	rig.Equal(t, "/healthz", health.Status, http.StatusOK)
}
