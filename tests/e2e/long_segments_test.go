package e2e

import (
	"strings"
	"testing"

	"egress-guard/tests/rig"
)

// On lo, TCP may send two segments of 64 KiB as one packet, which no IP header can
// describe. The upload is too short to crowd the ring.
func TestAChunkedUploadOnLoopbackLosesNoSegment(t *testing.T) {
	t.Parallel()
	w := newWiretap(t)
	client, server := wire(t, w.function, "127.0.0.1:81", w.function.Listen(81))
	body := strings.Repeat("8000\r\n"+strings.Repeat("x", 0x8000)+"\r\n", 24)

	for range rig.Scale(10, 2) { // the window has to grow first
		client.say(server, tracedRequest("POST", rig.NewTrace(), "Transfer-Encoding: chunked\r\n")+body+"0\r\n\r\n")
		server.say(client, plainOK)
	}

	rig.Equal(t, "segments that found the ring full", w.agent.Metric("egress_guard_kernel_decisions_total", "decision=ring_full"), 0)
}
