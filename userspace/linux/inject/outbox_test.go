package inject

import (
	"encoding/binary"
	"os"
	"slices"
	"syscall"
	"testing"
	"unsafe"

	"egress-guard/userspace/wire/packet"
)

// A wire stands in for the sockets. It notes the sequence numbers of what is sent.
type wire struct {
	syscall.RawConn
	Outbox
	sockets Sockets
	sent    []uint32
}

func newWire() *wire {
	w := new(wire)
	w.sockets.ipv4.file, w.sockets.ipv4.raw = os.Stdin, w
	return w
}

func (w *wire) Control(send func(fd uintptr)) error {
	send(0)
	return nil
}

func (w *wire) add(t *testing.T, owner, seq uint32, size int) {
	const seqAt = 24
	frame := make([]byte, size)
	frame[0], frame[9], frame[32] = 0x45, syscall.IPPROTO_TCP, 5<<4
	binary.BigEndian.PutUint32(frame[seqAt:], seq)
	segment, err := packet.Parse(frame, 0)
	if err != nil {
		t.Fatal(err)
	}
	b := w.For(owner)
	b.sendFunc = func(uintptr) {
		for _, m := range b.run {
			w.sent = append(w.sent, binary.BigEndian.Uint32(b.buffer[m.from+seqAt:]))
		}
	}
	b.Route(&w.sockets, &segment)
}

func TestOnePacketDoesNotWaitBehindAFlood(t *testing.T) {
	const flood, neighbour = 1000, 5000
	w := newWire()
	var want []uint32
	for seq := range uint32(flood) {
		w.add(t, 1, seq, 100)
		want = append(want, seq)
	}
	w.add(t, 2, neighbour, 100)

	w.SendRound()
	at := slices.Index(w.sent, neighbour)
	if at < 0 || at > flood/10 {
		t.Fatalf("the first round sent %v", w.sent)
	}
	w.SendAll()
	if got := slices.Delete(w.sent, at, at+1); !slices.Equal(got, want) {
		t.Errorf("the flood was sent as %v", got)
	}
}

func TestAFullOutboxSendsRatherThanGrows(t *testing.T) {
	for _, size := range []int{66, 50_000} {
		w, each := newWire(), size+int(unsafe.Sizeof(message{}))
		packets := 4 * maxQueued / each
		for seq := range uint32(packets) {
			w.add(t, seq%2, seq, size)
			if waiting := (int(seq) + 1 - len(w.sent)) * each; waiting > maxQueued+keptBuffer {
				t.Fatalf("%d bytes wait, in packets of %d", waiting, size)
			}
		}
		w.SendAll()
		if len(w.sent) != packets || w.queued != 0 {
			t.Errorf("%d packets of %d were sent, and %d bytes count as queued", len(w.sent), packets, w.queued)
		}
	}
}
