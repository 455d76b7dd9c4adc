package stream

import (
	"cmp"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// maxUnsent bounds what the kernel queues for a far end that is not reading.
	// That memory is the agent's, and would otherwise grow to megabytes a socket.
	maxUnsent = 128 << 10

	// provenReader is how much a far end must have taken for that bound to be lifted.
	provenReader = 16 << 20
	// likelyReader is how much it must have taken for the other socket's receive buffer to grow.
	likelyReader = 512 << 10
)

var longAgo = time.Unix(1, 0)

// errWouldBlock is a temporary net.Error, which crypto/tls resumes from.
var errWouldBlock error = unix.EAGAIN

// socket is one of a connection's two TCP sockets. It makes its own system
// calls: they never block, so the scheduler need not be told of them.
type socket struct {
	*net.TCPConn
	raw  syscall.RawConn
	pair *Pair
	peer *socket

	broken   atomic.Bool // a write has failed
	wasReset atomic.Bool // that write got the reset, so a read would see only the end of the stream
	closed   atomic.Bool

	layers      atomic.Int32 // of TLS
	carriedMuch atomic.Bool  // a measureStep has been written

	// Only the reading goroutine uses these.
	fd        uintptr
	polling   bool // a pump has locked fd, and Read must not block
	dry       bool // there is nothing to read until the poller says so
	oneRecord bool // the last read was one whole record of TLS
	lent      bool // a poller reports the end of the stream, so a short read leaves it dry
	reads     int  // by the current pump
	wanted    wanted
	tryFunc   func(uintptr) bool // s.try, bound once

	wakeMu  sync.Mutex
	pumping bool
	woken   bool
	recall  func() // ends the pump's loan, if it has one

	writeMu  sync.Mutex
	unsent   []byte
	writeErr error
	written  uint64
	stall    stall
	cork     cork

	sendFunc, sendOnceFunc func(uintptr) bool // s.send and s.sendOnce, bound once
}

// wanted is a read that may have to wait, and its result.
type wanted struct {
	into []byte
	n    int
	err  error
}

func (s *socket) init(pair *Pair, tcp *net.TCPConn, peer *socket) {
	s.TCPConn, s.pair, s.peer = tcp, pair, peer
	s.tryFunc, s.sendFunc, s.sendOnceFunc = s.try, s.send, s.sendOnce
	s.raw, _ = tcp.SyscallConn() // fails only for a nil connection
	s.letReceiveBufferGrow(false)
}

// Read blocks as usual, except under a pump, where it returns errWouldBlock.
func (s *socket) Read(p []byte) (n int, err error) {
	if s.polling {
		n, err = s.recvPolled(p)
	} else {
		if s.pair.line != nil {
			s.pair.turn.End()
			defer s.pair.takeTurn()
		}
		n, err = s.awaitBytes(p)
	}
	if s.wasReset.Load() && errors.Is(err, io.EOF) {
		err = unix.ECONNRESET
	}
	return n, err
}

// awaitBytes is net.TCPConn.Read without its call to the scheduler, which keeps the
// runtime's monitor awake.
func (s *socket) awaitBytes(p []byte) (int, error) {
	if len(p) == 0 {
		return 0, nil
	}
	s.wanted = wanted{into: p}
	err := s.raw.Read(s.tryFunc)
	got := s.wanted
	s.wanted = wanted{}
	return got.n, cmp.Or(err, got.err)
}

func (s *socket) try(fd uintptr) (done bool) {
	s.wanted.n, s.wanted.err = recv(fd, s.wanted.into)
	return !errors.Is(s.wanted.err, errWouldBlock)
}

func recv(fd uintptr, p []byte) (int, error) {
	n, _, errno := unix.RawSyscall6(unix.SYS_RECVFROM, fd, uintptr(unsafe.Pointer(&p[0])), uintptr(len(p)), 0, 0, 0)
	switch {
	case errno != 0:
		return 0, errno
	case n == 0:
		return 0, io.EOF
	}
	return int(n), nil
}

func (s *socket) recvPolled(p []byte) (int, error) {
	if s.dry {
		return 0, errWouldBlock
	}
	n, err := recv(s.fd, p)
	if err != nil {
		return 0, err
	}
	s.reads++
	s.dry, s.oneRecord = n < len(p) && s.lent, isOneRecord(p[:n])
	return n, nil
}

// isOneRecord reports whether p is a record of TLS data, with nothing before or after it.
// That ciphertext happens to look so has a chance of one in 2^40.
func isOneRecord(p []byte) bool {
	const start, header = "\x17\x03\x03", 5
	return len(p) > header && string(p[:len(start)]) == start && len(p) == header+int(binary.BigEndian.Uint16(p[len(start):]))
}

// Write writes all of p. While it has to wait for the far end, the buffer
// behind p counts against the allowance.
func (s *socket) Write(p []byte) (int, error) {
	if s.pair.line != nil {
		s.pair.turn.End()
		defer s.pair.takeTurn()
	}
	s.writeMu.Lock()
	defer s.writeMu.Unlock()
	if s.cork.keep(p) {
		return len(p), nil
	}
	if err := s.sendOwed(s.sendFunc); err != nil {
		return 0, err
	}
	return s.write(p, s.sendFunc)
}

// write needs writeMu.
func (s *socket) write(p []byte, send func(fd uintptr) bool) (int, error) {
	s.unsent, s.writeErr = p, nil
	err := s.raw.Write(send)
	s.endStall()
	n := len(p) - len(s.unsent)
	s.unsent = nil
	if s.writeErr != nil {
		err = s.writeErr
	}
	return n, err
}

func (s *socket) send(fd uintptr) (done bool) {
	for len(s.unsent) > 0 {
		n, _, errno := unix.RawSyscall6(unix.SYS_SENDTO, fd,
			uintptr(unsafe.Pointer(&s.unsent[0])), uintptr(len(s.unsent)), unix.MSG_NOSIGNAL, 0, 0)
		switch errno {
		case 0:
			s.unsent = s.unsent[n:]
			s.wrote(fd, n)
		case unix.EAGAIN:
			s.writeErr = s.beginStall(bufferSize)
			return s.writeErr != nil
		default:
			s.writeErr = s.writeFailed(errno)
			return true
		}
	}
	return true
}

func (s *socket) sendOnce(fd uintptr) (done bool) {
	s.send(fd)
	return true
}

// wrote counts n bytes as written, and tunes the socket as the total grows. maxUnsent
// applies only in between: a short connection saves the system call, and a long transfer
// saves the extra wake-ups.
func (s *socket) wrote(fd, n uintptr) {
	before := s.written
	s.written += uint64(n)
	if before/measureStep == s.written/measureStep {
		return
	}
	s.carriedMuch.Store(true)
	s.pair.measureSoon()
	if before < likelyReader && s.written >= likelyReader {
		s.peer.letReceiveBufferGrow(true)
	}
	switch {
	case before < bufferSize && s.written >= bufferSize:
		_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, maxUnsent)
	case before < provenReader && s.written >= provenReader:
		_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, 0) // the system's default
	}
}

func (s *socket) writeFailed(errno unix.Errno) error {
	if errno != unix.EPIPE {
		s.wasReset.Store(true)
	}
	s.broken.Store(true)
	return errno
}

// whenWritable calls try each time that the socket may have room, until it returns true.
func (s *socket) whenWritable(try func(fd uintptr) bool) error {
	s.writeMu.Lock()
	defer s.writeMu.Unlock()
	if err := s.sendOwed(s.sendFunc); err != nil {
		return err
	}
	defer s.endStall()
	return s.raw.Write(func(fd uintptr) bool {
		done := try(fd)
		if !done {
			_ = s.beginStall(0)
		}
		return done
	})
}

// awaitRoom waits until a write would make progress, or fail.
func (s *socket) awaitRoom() error {
	return s.whenWritable(func(fd uintptr) bool { return poll(fd, unix.POLLOUT) != 0 })
}

// failed reports whether the socket was closed here, reset, or timed out.
func (s *socket) failed() bool {
	failed := true
	_ = s.raw.Control(func(fd uintptr) { failed = s.broken.Load() || poll(fd, 0)&unix.POLLERR != 0 })
	return failed
}

// poll returns the events that hold for fd now.
func poll(fd uintptr, events int16) int16 {
	p := unix.PollFd{Fd: int32(fd), Events: events}
	var now unix.Timespec
	_, _, _ = unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&p)), 1, uintptr(unsafe.Pointer(&now)), 0, 0, 0)
	return p.Revents
}

// flush waits until the kernel has sent all that was written, the socket is
// dead, or the deadline has passed. The zero time is no deadline.
func (s *socket) flush(deadline time.Time) {
	for pause := time.Millisecond; deadline.IsZero() || time.Now().Before(deadline); pause = min(2*pause, StallTime/10) {
		queued, owes := false, s.cork.owes.Load() && s.cork.lost.Load() == nil
		_ = s.raw.Control(func(fd uintptr) {
			info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
			queued = err == nil && info.State != unix.BPF_TCP_CLOSE && (owes || info.Notsent_bytes > 0)
		})
		if !queued {
			return
		}
		time.Sleep(pause)
	}
}

// Close closes in good order, whatever SO_LINGER the socket came with.
func (s *socket) Close() error {
	if s.closed.Swap(true) {
		return nil
	}
	s.wake()
	_ = s.SetLinger(-1)
	return s.TCPConn.Close()
}

func (s *socket) reset() {
	if !s.closed.Swap(true) {
		s.wake()
		_ = s.SetLinger(0)
		_ = s.TCPConn.Close()
	}
}

// wake has the socket's pump, if it has one, consult its consumer again.
func (s *socket) wake() {
	s.wakeMu.Lock()
	defer s.wakeMu.Unlock()
	if s.pumping && !s.woken {
		s.woken = true
		_ = s.SetReadDeadline(longAgo)
	}
	if s.recall != nil {
		s.recall()
	}
}

// setRecall says how to end the pump's loan, and does so if the pump has been woken already.
func (s *socket) setRecall(recall func()) {
	s.wakeMu.Lock()
	defer s.wakeMu.Unlock()
	s.recall = recall
	if recall != nil && (s.woken || s.closed.Load()) {
		recall()
	}
}

// setPumping says whether wake has anyone to wake, and takes back the last wake.
func (s *socket) setPumping(pumping bool) {
	s.wakeMu.Lock()
	defer s.wakeMu.Unlock()
	if s.woken || !s.pumping {
		_ = s.SetReadDeadline(time.Time{})
	}
	s.pumping, s.woken = pumping, false
}
