package loader

import (
	"fmt"
	"sync/atomic"
	"time"
	"unsafe"
)

// A Heartbeat tells the programs that the agent is worth waiting for. Until the
// first beat, and once the last has run out, they act as onAgentDown says.
type Heartbeat struct {
	until *uint64   // the kernel's own memory, in its own time
	boot  time.Time // when that time was 0
}

// Heartbeat returns the heartbeat of these programs, which is valid until Close.
func (d *Datapath) Heartbeat() (*Heartbeat, error) {
	now := time.Now() // taken first, so that a delay here makes no beat run out early
	var uptime uint64
	if _, err := d.objects.ReadClock.Run(nil); err != nil {
		return nil, fmt.Errorf("read the kernel's clock: %w", err)
	}
	if err := d.objects.KernelTime.Get(&uptime); err != nil {
		return nil, err
	}
	memory, err := mapShared(d.objects.Heartbeat)
	if err != nil {
		return nil, fmt.Errorf("map the heartbeat: %w", err)
	}
	d.mapped = append(d.mapped, memory)
	return &Heartbeat{until: (*uint64)(unsafe.Pointer(&memory[0])), boot: now.Add(-time.Duration(uptime))}, nil
}

// Beat has the agent count as alive until a time. It makes no system call, after
// which its goroutine could have to queue behind all others.
func (h *Heartbeat) Beat(until time.Time) { atomic.StoreUint64(h.until, uint64(until.Sub(h.boot))) }
