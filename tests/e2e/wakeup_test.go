package e2e

import (
	"encoding/binary"
	"testing"

	"github.com/cilium/ebpf"

	"egress-guard/tests/rig"
)

// The kernel clears a flag when it wakes the ring's reader. If a timer of the
// agent's empties the ring just then, epoll drops the wake-up. The test leaves the
// flag as that does. Unless the agent sets it again, nothing ever wakes the reader.
func TestTheRingsReaderSurvivesALostWakeUp(t *testing.T) {
	t.Parallel()
	w := newWiretap(t)
	globals := mapOfAgent(t, w.agent, "globals")
	value := make([]byte, globals.ValueSize())
	asleep := func() bool {
		rig.Check(t, globals.Lookup(uint32(0), value))
		return binary.NativeEndian.Uint32(value) != 0
	}
	rig.Eventually(t, "the reader sleeps", asleep)

	binary.NativeEndian.PutUint32(value, 0)
	rig.Check(t, globals.Put(uint32(0), value))

	rig.Eventually(t, "the reader asks to be woken again", asleep)
	client, server := w.connect()
	client.wantCharged(server)
}

func mapOfAgent(t *testing.T, agent *rig.Agent, name string) *ebpf.Map {
	t.Helper()
	for _, id := range agent.Maps() {
		m, err := ebpf.NewMapFromID(id)
		rig.Check(t, err)
		t.Cleanup(func() { m.Close() })
		info, err := m.Info()
		rig.Check(t, err)
		if info.Name == name {
			return m
		}
	}
	t.Fatalf("the agent has no map %q", name)
	return nil
}
