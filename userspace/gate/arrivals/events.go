package arrivals

import (
	"context"
	"time"

	"egress-guard/loader"
	"egress-guard/userspace/linux/turns"
)

const (
	// drainInterval is how long a request that is not held can lie in the ring.
	drainInterval = 200 * time.Millisecond
	// expireInterval is how often memory is given back.
	expireInterval = 10 * time.Second
)

// follow reads the ring whenever the kernel asks. If that fails, keepUp still does.
func (o *Observer) follow(ctx context.Context) {
	err := o.kernel.Follow(ctx, func() error {
		for more := true; more && ctx.Err() == nil; {
			o.mu.Lock()
			o.read()
			more = !o.outbox.Empty()
			o.mu.Unlock()
			turns.Breathe()
		}
		return nil
	})
	if err != nil {
		o.logger.Error("arrivals are read late", "error", err)
	}
}

// keepUp reads the events that are in no hurry, and frees what has run out.
func (o *Observer) keepUp(ctx context.Context) {
	ticker := time.NewTicker(drainInterval)
	defer ticker.Stop()
	for expired := time.Now(); ; {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		o.mu.Lock()
		now := o.drain()
		if now.Sub(expired) >= expireInterval {
			for _, f := range o.functions {
				f.ledger.expire(now)
			}
			expired = now
		}
		changes := o.changedFallbacks(now)
		o.mu.Unlock()
		o.logFallbacks(changes)
	}
}

// drain brings all ledgers up to the present, which it returns. It needs mu.
func (o *Observer) drain() time.Time {
	if !o.closed {
		o.read()
		o.kernel.Rouse()
		o.leaveRestToReader()
	}
	return o.now
}

// leaveRestToReader has the ring's reader send what still waits in the outbox.
func (o *Observer) leaveRestToReader() {
	if !o.outbox.Empty() {
		o.kernel.Wake()
	}
}

func (o *Observer) read() {
	o.now = time.Now()
	sends := o.kernel.Sends()
	if lost, err := o.kernel.Drain(&o.visitor); lost || err != nil {
		for _, f := range o.functions {
			f.raise(doubt{reasonLost, wholeFunction})
		}
	}
	o.outbox.SendRound()
	// While a decision is open, a retransmission must not get past it.
	o.kernel.Settle(sends, o.charges && (o.waits > 0 || o.charging.Guard.ExpectsUnreadCalls()))
}

func (o *Observer) onRequest(function uint32, s *loader.InboundSegment) {
	if f := o.numbered[function]; f != nil {
		before := f.ledger.weight
		f.ledger.observe(s, o.now)
		o.noteGrowth(f.ledger.weight - before)
	}
}

func (o *Observer) onResponse(function uint32, s *loader.InboundSegment) {
	if f := o.numbered[function]; f != nil {
		f.ledger.observeResponse(s, o.now)
	}
}
