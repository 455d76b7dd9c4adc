package inject

import "slices"

const (
	// maxQueued bounds the bytes that wait in an Outbox.
	maxQueued = 4 << 20
	// maxSpare is how many empty batches an Outbox keeps.
	maxSpare = 4
)

// An Outbox has a line of batches for each owner, and sends them in rounds. Sending costs
// several times as much as deciding, so this is what keeps one owner's packet from waiting
// behind a thousand of another's. Each owner's packets stay in order. The zero value is empty.
type Outbox struct {
	round   []*line
	byOwner map[uint32]*line
	queued  int // the bytes of all batches but the last of each line
	spare   []*line
}

type line struct {
	owner uint32
	full  []*Batch
	last  *Batch
}

// For returns the batch that takes an owner's next packet.
func (o *Outbox) For(owner uint32) *Batch {
	for o.queued > maxQueued {
		o.SendRound()
	}
	l := o.byOwner[owner]
	if l == nil {
		l = o.open(owner)
	} else if l.last.Full() {
		o.queued += len(l.last.buffer)
		l.full, l.last = append(l.full, l.last), new(Batch)
	}
	return l.last
}

func (o *Outbox) open(owner uint32) (l *line) {
	if n := len(o.spare) - 1; n >= 0 {
		l, o.spare = o.spare[n], o.spare[:n]
	} else {
		l = &line{last: new(Batch)}
	}
	if o.byOwner == nil {
		o.byOwner = map[uint32]*line{}
	}
	l.owner, o.byOwner[owner], o.round = owner, l, append(o.round, l)
	return l
}

// Empty reports whether all has been sent.
func (o *Outbox) Empty() bool { return len(o.round) == 0 }

// SendRound sends the oldest batch of each owner.
func (o *Outbox) SendRound() {
	o.round = slices.DeleteFunc(o.round, func(l *line) (emptied bool) {
		if len(l.full) > 0 {
			o.queued -= len(l.full[0].buffer)
			l.full[0].Flush()
			l.full = slices.Delete(l.full, 0, 1)
			return false
		}
		l.last.Flush()
		delete(o.byOwner, l.owner)
		if len(o.spare) < maxSpare {
			o.spare = append(o.spare, l)
		}
		return true
	})
}
