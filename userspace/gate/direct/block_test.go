package direct

import (
	"testing"

	"egress-guard/userspace/wire/packet"
)

func (*story) Blocked() bool { return false }

// A blockedHost is that of a blocked function.
type blockedHost struct{ *story }

func (blockedHost) Blocked() bool { return true }

func (h blockedHost) Release(s packet.Segment) { h.t.Errorf("%q was released", s.Payload()) }

func TestABlockedFunctionSendsNoOtherProtocol(t *testing.T) {
	s := begin(t, Start)
	s.Sent(blockedHost{s}, parse(frame(s.sent, s.heard, 0, []byte{0, 1, 2, 3}, false), 0), s.now())
	s.expect(Doomed, 0)
}
