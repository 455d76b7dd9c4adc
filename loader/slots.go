package loader

import (
	"errors"
	"fmt"
	"iter"
	"sync/atomic"
	"unsafe"

	"github.com/cilium/ebpf"

	"egress-guard/userspace/linux/turns"
	"egress-guard/userspace/wire/packet"
)

const (
	slotCount = 1 << 17 // SLOTS
	frozen    = 1 << 32 // FROZEN
)

// Mode says what the kernel does with a connection's packets.
type Mode uint32

// The modes.
const (
	Holding = Mode(gateModeMODE_HOLD)    // bytes from Next on go to the agent
	Free    = Mode(gateModeMODE_FREE)    // all passes, for good
	Lost    = Mode(gateModeMODE_LOST)    // all passes, until a request lets it be adopted again
	Relayed = Mode(gateModeMODE_RELAYED) // both ends talk to the sockets of a [Relay]
	Doomed  = Mode(gateModeMODE_DOOMED)  // the function's next packet resets it
	// Answered brings all that either end sends to the agent, which has answered in
	// the server's place. It can only become Relayed or Doomed.
	Answered = Mode(gateModeMODE_ANSWERED)
)

// Holds reports whether the kernel brings the function's requests to the ring.
func (m Mode) Holds() bool { return m == Holding || m == Answered }

// AnswerPriority is the priority with which an answer must be sent. TC then has the
// function receive it.
const AnswerPriority = 0x65670002 // PRIORITY_ANSWER

// Origin says where the state of a connection that is Holding can be found.
type Origin uint32

// The origins.
const (
	FromHandshake = Origin(gateOriginORIGIN_HANDSHAKE) // nothing has been said yet
	FromAdoption  = Origin(gateOriginORIGIN_ADOPTION)  // Next is a guess at the start of a request
	FromNotes     = Origin(gateOriginORIGIN_NOTES)
	Torn          = Origin(gateOriginORIGIN_TORN) // nowhere: an agent died while it saved the position
)

// Position is how far a connection has come.
type Position struct {
	Next   uint32    // the function's first byte that may not pass yet
	Wanted uint32    // the server's first byte of which a copy is needed
	Notes  [4]uint64 // for the agent that reads it next
}

// Wishes are what the agent asks of the kernel for one connection. bpf/maps.h
// says what each means.
type Wishes struct{ Copies, Brief, Prompt, Acks, Greeting, Midway, Answered bool }

// Slot is a connection's place in memory that the agent shares with the kernel.
// Only the agent that reads the ring may change it, from one goroutine at a time.
type Slot struct{ raw *gateSlot }

func (d *Datapath) mapMemory() error {
	if d.objects.Slots.MaxEntries() != slotCount {
		return errors.New("the loader and the programs disagree about the number of slots")
	}
	for _, m := range []*ebpf.Map{d.objects.Slots, d.objects.Globals} {
		memory, err := mapShared(m)
		if err != nil {
			return fmt.Errorf("map %s: %w", m, err)
		}
		d.mapped = append(d.mapped, memory)
	}
	d.slots, d.globals = (*[slotCount]gateSlot)(unsafe.Pointer(&d.mapped[0][0])), (*gateGlobals)(unsafe.Pointer(&d.mapped[1][0]))
	return nil
}

// Slot returns the slot with an index that a record has given.
func (d *Datapath) Slot(index uint32) Slot { return Slot{&d.slots[index%slotCount]} }

// Socket returns the cookie of the slot's socket, or 0 if it is free.
func (s Slot) Socket() uint64 { return atomic.LoadUint64(&s.raw.Socket) }

// Mode returns the slot's mode.
func (s Slot) Mode() Mode { return Mode(atomic.LoadUint32((*uint32)(&s.raw.Mode))) }

// EndHolding gives the slot another mode, and reports false if the kernel has
// done that first.
func (s Slot) EndHolding(mode Mode) bool {
	current := (*uint32)(&s.raw.Mode)
	return atomic.CompareAndSwapUint32(current, uint32(Holding), uint32(mode)) ||
		(mode == Relayed || mode == Doomed) && atomic.CompareAndSwapUint32(current, uint32(Answered), uint32(mode))
}

// Origin says what Load's result means.
func (s Slot) Origin() Origin { return Origin(atomic.LoadUint32((*uint32)(&s.raw.Origin))) }

// Load returns the connection's position.
func (s Slot) Load() Position { return Position{s.raw.Next, s.raw.Wanted, s.raw.Notes} }

// Save records the position, and the kernel acts on it at once. Next is written after the
// rest, so no byte passes before the kernel knows what to copy.
func (s Slot) Save(p Position, w Wishes) {
	var wishes gateWish
	for _, wish := range [...]struct {
		asked bool
		bit   gateWish
	}{
		{w.Copies, gateWishWISH_COPIES}, {w.Brief, gateWishWISH_BRIEF}, {w.Prompt, gateWishWISH_PROMPT},
		{w.Acks, gateWishWISH_ACKS}, {w.Greeting, gateWishWISH_GREETING}, {w.Midway, gateWishWISH_MIDWAY},
		{w.Answered, gateWishWISH_ANSWERED},
	} {
		if wish.asked {
			wishes |= wish.bit
		}
	}
	atomic.StoreUint32((*uint32)(&s.raw.Origin), uint32(Torn))
	s.raw.Notes, s.raw.Wanted, s.raw.Wishes = p.Notes, p.Wanted, wishes
	atomic.StoreUint32(&s.raw.Next, p.Next)
	atomic.StoreUint32((*uint32)(&s.raw.Origin), uint32(FromNotes))
}

// Freeze keeps the server's bytes from seq on from the function. It reports false,
// and does nothing, if one of those has been let through.
func (s Slot) Freeze(seq uint32) bool {
	passed := atomic.LoadUint64(&s.raw.Passed)
	return !packet.After(uint32(passed), seq) && atomic.CompareAndSwapUint64(&s.raw.Passed, passed, uint64(seq)|frozen)
}

// Thaw lets the server's bytes through again.
func (s Slot) Thaw() { atomic.AndUint64(&s.raw.Passed, ^uint64(frozen)) }

// Release frees a slot that the kernel has reported Closed.
func (s Slot) Release() { atomic.StoreUint64(&s.raw.Socket, 0) }

// UsedSlots yields the slots that are some socket's, with their indexes.
func (d *Datapath) UsedSlots() iter.Seq2[uint32, Slot] {
	return func(yield func(uint32, Slot) bool) {
		for index := range uint32(slotCount) {
			if index%1024 == 0 {
				turns.Breathe()
			}
			if slot := d.Slot(index); slot.Socket() != 0 && !yield(index, slot) {
				return
			}
		}
	}
}

// Ended reports whether the kernel has finished with the slot. It is also true for a moment
// while the kernel gives the slot to a new connection.
func (s Slot) Ended() bool { return atomic.LoadUint32(&s.raw.Counted) == 0 }

// Watched returns the namespace of a socket whose end the kernel may not notice, or 0.
func (s Slot) Watched() (netns uint64) {
	if atomic.LoadUint32(&s.raw.Watched) == 0 {
		return 0
	}
	return s.raw.Netns
}

// Uncount stops counting a dead slot as open, which must come before its Release.
func (d *Datapath) Uncount(index uint32) error {
	_, err := d.objects.UncountSlot.Run(&ebpf.RunOptions{Context: index})
	return err
}
