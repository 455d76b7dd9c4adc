//go:build bench

package bench

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"egress-guard/tests/rig"
)

// A driver is the client for what wrk cannot do: a fixed rate, chosen trace ids,
// and connections from many functions. It is one epoll loop over bare sockets,
// with one request in flight on each.
type driver struct {
	t     *testing.T
	epoll int
	conns []driverConn
	// idle is a queue, so that every connection takes its turn.
	idle   []int
	events []unix.EpollEvent
	buf    []byte
}

type driverConn struct {
	fd int
	// due is when the request in flight should have left.
	due time.Time
	// answered is set once the response has begun.
	answered bool
}

// endOfResponse is the last byte of the origin's body, and occurs nowhere else.
const endOfResponse = '!'

// timerEvent marks the epoll event of a driver's timer.
const timerEvent = -1

// newDriver spreads count connections over the functions.
func newDriver(t *testing.T, address netip.AddrPort, count int, functions ...*rig.Function) *driver {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	rig.Check(t, err)
	d := &driver{t: t, epoll: epoll, events: make([]unix.EpollEvent, 256), buf: make([]byte, 4096)}
	ctx := rig.Context(t)
	for i := range count {
		conn, err := functions[i%len(functions)].TryDial(ctx, "tcp", address.String())
		rig.Check(t, err)
		fd := detach(t, conn.(*net.TCPConn))
		d.conns, d.idle = append(d.conns, driverConn{fd: fd}), append(d.idle, i)
		d.watch(fd, i)
	}
	return d
}

// detach takes a socket away from Go's poller, which would wake at its every packet.
func detach(t *testing.T, conn *net.TCPConn) (fd int) {
	defer conn.Close()
	raw, err := conn.SyscallConn()
	rig.Check(t, err)
	rig.Check(t, raw.Control(func(original uintptr) { fd, err = unix.FcntlInt(original, unix.F_DUPFD_CLOEXEC, 0) }))
	rig.Check(t, err)
	return fd
}

func (d *driver) watch(fd, event int) {
	rig.Check(d.t, unix.EpollCtl(d.epoll, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(event)}))
}

func (d *driver) close() {
	for _, conn := range d.conns {
		unix.Close(conn.fd)
	}
	unix.Close(d.epoll)
}

// appendRequest appends a request whose trace id is made from a number.
func appendRequest(dst []byte, trace uint64) []byte {
	var id [8]byte
	binary.BigEndian.PutUint64(id[:], trace)
	dst = append(dst, "GET "+requestPath+" HTTP/1.1\r\nHost: "+originName+"\r\ntraceparent: 00-4bf92f3577b34da6"...)
	return append(hex.AppendEncode(dst, id[:]), "-00f067aa0ba902b7-01\r\n\r\n"...)
}

// flood keeps every connection busy while next returns a trace for one more request.
func (d *driver) flood(next func() (trace uint64, ok bool)) throughput {
	began, sent := time.Now(), 0
	for more := true; more || len(d.idle) < len(d.conns); {
		for more && len(d.idle) > 0 {
			var trace uint64
			if trace, more = next(); more {
				d.send(trace, time.Time{})
				sent++
			}
		}
		if len(d.idle) < len(d.conns) {
			d.receive(func(time.Time) {})
		}
	}
	return throughput{sent, float64(sent) / time.Since(began).Seconds()}
}

// floodCount makes count requests, each with a trace of its own.
func (d *driver) floodCount(count int) throughput {
	trace := 0
	return d.flood(func() (uint64, bool) { trace++; return uint64(trace), trace <= count })
}

// floodFor makes requests for the length of one measurement.
func (d *driver) floodFor(trace func() uint64) throughput {
	end := time.Now().Add(time.Duration(*secondsFlag) * time.Second)
	return d.flood(func() (uint64, bool) { return trace(), time.Now().Before(end) })
}

// latencies are sorted.
type latencies []time.Duration

// microseconds returns a quantile, where 1 is the worst.
func (l latencies) microseconds(quantile float64) float64 {
	return float64(l[int(quantile*float64(len(l)-1))]) / float64(time.Microsecond)
}

// pace makes requests on a fixed schedule. Each is timed from when it was due, so
// a stall counts against every request that it delays.
func (d *driver) pace(rate float64, length time.Duration) latencies {
	interval := time.Duration(float64(time.Second) / rate)
	total := int(length / interval)
	timer, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_CLOEXEC|unix.TFD_NONBLOCK)
	rig.Check(d.t, err)
	defer unix.Close(timer)
	d.watch(timer, timerEvent)

	took := make(latencies, 0, total)
	tick, began := unix.NsecToTimespec(int64(interval)), time.Now()
	rig.Check(d.t, unix.TimerfdSettime(timer, 0, &unix.ItimerSpec{Value: tick, Interval: tick}, nil))
	for sent := 0; len(took) < total; {
		if d.receive(func(due time.Time) { took = append(took, time.Since(due)) }) {
			unix.Read(timer, d.buf)
		}
		for due := min(total, int(time.Since(began)/interval)); sent < due && len(d.idle) > 0; {
			sent++
			d.send(1, began.Add(time.Duration(sent)*interval))
		}
		if time.Since(began) > length+rig.Patience {
			d.t.Fatalf("only %d of %d requests were answered", len(took), total)
		}
	}
	slices.Sort(took)
	return took
}

func (d *driver) send(trace uint64, due time.Time) {
	conn := &d.conns[d.idle[0]]
	d.idle = d.idle[1:]
	conn.due, conn.answered = due, false
	request := appendRequest(d.buf[:0], trace)
	if n, err := unix.Write(conn.fd, request); n != len(request) {
		d.t.Fatalf("wrote %d bytes of a request: %v", n, err)
	}
}

// receive waits for events, and calls done for each response that has ended. It
// reports whether the timer has fired.
func (d *driver) receive(done func(due time.Time)) (ticked bool) {
	ready, err := unix.EpollWait(d.epoll, d.events, int(rig.Patience.Milliseconds()))
	if errors.Is(err, unix.EINTR) {
		return false
	}
	if ready <= 0 {
		d.t.Fatalf("no response within %v: %v", rig.Patience, err)
	}
	for _, event := range d.events[:ready] {
		if event.Fd == timerEvent {
			ticked = true
			continue
		}
		conn := &d.conns[event.Fd]
		n, err := unix.Read(conn.fd, d.buf)
		if n <= 0 {
			d.t.Fatalf("a connection ended: %v", err)
		}
		if !conn.answered && !bytes.HasPrefix(d.buf[:n], []byte("HTTP/1.1 200 ")) {
			d.t.Fatalf("wrong answer:\n%s", d.buf[:n])
		}
		conn.answered = true
		if d.buf[n-1] == endOfResponse {
			done(conn.due)
			d.idle = append(d.idle, int(event.Fd))
		}
	}
	return ticked
}
