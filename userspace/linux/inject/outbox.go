package inject

import (
	"slices"
	"sync"
	"unsafe"
)

const (
	// maxQueued bounds the memory of the batches that wait in an Outbox.
	maxQueued = 4 << 20
	// maxSpare keeps a few short packets from being put in a large batch.
	maxSpare = 64 << 10
)

// spareBatches keeps a flood from making garbage, whose collection would delay everyone.
var spareBatches = sync.Pool{New: func() any { return new(queuedBatch) }}

// An Outbox has a line of batches for each owner, and sends them in rounds. Sending costs
// several times as much as deciding, so this is what keeps one owner's packet from waiting
// behind a thousand of another's. Each owner's packets stay in order. The zero value is empty.
type Outbox struct {
	round  []*queuedBatch          // the oldest of each owner
	newest map[uint32]*queuedBatch // by owner
	queued int                     // the memory of all batches but the newest
}

type queuedBatch struct {
	Batch
	owner uint32
	next  *queuedBatch
}

func (b *queuedBatch) memory() int {
	return cap(b.buffer) + cap(b.messages)*int(unsafe.Sizeof(message{})+unsafe.Sizeof(mmsghdr{}))
}

// For returns the batch that takes an owner's next packet.
func (o *Outbox) For(owner uint32) *Batch {
	for o.queued > maxQueued {
		o.SendRound()
	}
	last := o.newest[owner]
	if last != nil && !last.Full() {
		return &last.Batch
	}
	added := spareBatches.Get().(*queuedBatch)
	added.owner, added.next = owner, nil
	if last == nil {
		o.round = append(o.round, added)
	} else {
		last.next, o.queued = added, o.queued+last.memory()
	}
	if o.newest == nil {
		o.newest = map[uint32]*queuedBatch{}
	}
	o.newest[owner] = added
	return &added.Batch
}

// Empty reports whether all has been sent.
func (o *Outbox) Empty() bool { return len(o.round) == 0 }

// SendAll empties the outbox.
func (o *Outbox) SendAll() {
	for !o.Empty() {
		o.SendRound()
	}
}

// SendRound sends the oldest batch of each owner.
func (o *Outbox) SendRound() {
	for i, oldest := range o.round {
		if o.round[i] = oldest.next; oldest.next == nil {
			delete(o.newest, oldest.owner)
		} else {
			o.queued -= oldest.memory()
		}
		oldest.Flush()
		if oldest.memory() <= maxSpare {
			spareBatches.Put(oldest)
		}
	}
	o.round = slices.DeleteFunc(o.round, func(b *queuedBatch) bool { return b == nil })
}
