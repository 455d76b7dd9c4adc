package stream

import (
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// A connection is measured once it has carried another measureStep, or has to
	// wait, and from then on for as long as the kernel queues anything for it.
	measureStep  = 8 << 10
	measureDelay = 50 * time.Millisecond

	// recordBuffer is what crypto/tls keeps for good once it has read large records.
	recordBuffer = 40 << 10

	// lockReceiveBuffer is SOCK_RCVBUF_LOCK, from linux/socket.h.
	lockReceiveBuffer = 2
)

// A gauge tells the allowance of the memory that a connection takes without asking:
// its sockets' queues, which the kernel charges to the agent, and the buffers of TLS.
type gauge struct {
	due atomic.Bool // a measurement is scheduled

	mu       sync.Mutex
	reported int
	closed   bool
}

func (p *Pair) measureSoon() {
	if !p.gauge.due.Swap(true) {
		time.AfterFunc(measureDelay, func() { p.measure(measureDelay) })
	}
}

func (p *Pair) measure(delay time.Duration) {
	g := &p.gauge
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		return
	}
	g.due.Store(false)
	queued := p.client.queued() + p.upstream.queued()
	size := queued + p.client.recordBuffers() + p.upstream.recordBuffers()
	if size != g.reported {
		p.allowance.Occupied(size - g.reported)
		g.reported, delay = size, measureDelay
	} else {
		delay = min(2*delay, StallTime)
	}
	if queued > 0 && !g.due.Swap(true) {
		time.AfterFunc(delay, func() { p.measure(delay) })
	}
}

func (p *Pair) closeGauge() {
	g := &p.gauge
	g.mu.Lock()
	defer g.mu.Unlock()
	g.closed = true
	if g.reported > 0 {
		p.allowance.Occupied(-g.reported)
		g.reported = 0
	}
}

// queued returns the memory that the kernel's two queues take, or 0 for a closed socket.
func (s *socket) queued() int {
	var info [unix.SK_MEMINFO_VARS]uint32
	_ = s.raw.Control(func(fd uintptr) {
		size := uint32(unsafe.Sizeof(info))
		_, _, _ = unix.RawSyscall6(unix.SYS_GETSOCKOPT, fd, unix.SOL_SOCKET, unix.SO_MEMINFO,
			uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	})
	return int(info[unix.SK_MEMINFO_RMEM_ALLOC]) + int(info[unix.SK_MEMINFO_WMEM_QUEUED])
}

func (s *socket) recordBuffers() int {
	if !s.peer.carriedMuch.Load() {
		return 0
	}
	return int(s.layers.Load()) * recordBuffer
}

// letReceiveBufferGrow says whether the kernel may tune the buffer to the sender's speed.
// It would grow to a megabyte before anything showed that the bytes are not being read.
func (s *socket) letReceiveBufferGrow(grow bool) {
	locks := lockReceiveBuffer
	if grow {
		locks = 0
	}
	_ = s.raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_BUF_LOCK, locks) })
}
