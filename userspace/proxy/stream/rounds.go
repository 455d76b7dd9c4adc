package stream

import (
	"context"
	"os"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// When many connections are ready at once, it is cheaper for one goroutine to take their
// turns in a row than to wake each pump's own. So a busy pump lends its turns out, and waits.
// A round takes the turns of the pumps that are ready, and then sends what they wrote.
// Whatever is unusual recalls the pump, and its own goroutine deals with that.

const (
	// readsBeforeLending spares short connections the cost of a loan.
	readsBeforeLending = 32
	// A pump is recalled once it has been the only one ready so often in a row.
	maxLoneTurns = 4
	// maxLoan bounds how long a Close waits if it bypasses [socket.Close].
	maxLoan = time.Second

	pumpsPerRound = 64
)

// A loan is a pump whose turns are taken in rounds.
type loan struct {
	*pump
	fd     int32
	recall func()
	lone   int // turns in a row; belongs to the poller

	mu    sync.Mutex // held for each turn
	ended bool
}

// A poller starts rounds. It has an epoll set of its own, because Go's tells only goroutines.
type poller struct {
	fd int

	mu    sync.Mutex
	loans map[int32]*loan // by descriptor
}

// thePoller lasts as long as the process. It is nil if none could be made, which costs speed only.
var thePoller = sync.OnceValue(func() *poller {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil
	}
	_ = unix.SetNonblock(fd, true) // has os.NewFile hand it to Go's poller
	raw, _ := os.NewFile(uintptr(fd), "rounds").SyscallConn()
	w := &poller{fd: fd, loans: make(map[int32]*loan)}
	go func() { _ = raw.Read(w.startRounds) }()
	return w
})

// Prepare opens the one descriptor that all pumps share. They would do so when they are first
// busy, which is also when none may be left.
func Prepare() { thePoller() }

// lend has the pump's turns taken in rounds, until one of them ends as [pump.turn] would, or
// the pump is recalled. The caller has locked the socket, so its descriptor stays open.
func (p *pump) lend() {
	ctx, recall := context.WithTimeout(context.Background(), p.src.sock.pair.maxLoan)
	defer recall()
	sock, l := p.src.sock, &loan{pump: p, fd: int32(p.src.sock.fd), recall: recall}
	l.lone = maxLoneTurns - 1 // it has been in no crowd yet
	before := sock.reads
	sock.setRecall(recall)
	defer sock.setRecall(nil)

	sock.lent = true
	if w := thePoller(); w != nil && w.add(l) {
		<-ctx.Done()
		w.remove(l)
	}
	err := p.dst.sock.settle()
	l.mu.Lock()
	l.ended = true
	l.mu.Unlock()
	sock.lent = false

	if err != nil {
		p.err = err
	}
	if sock.reads-before < readsBeforeLending {
		sock.reads = 0 // it was not worth it
	}
}

func (w *poller) add(l *loan) bool {
	// Besides the end of the stream, urgent data makes a read stop short of what is there.
	event := unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLRDHUP | unix.EPOLLPRI | unix.EPOLLET, Fd: l.fd}
	w.mu.Lock()
	defer w.mu.Unlock()
	if unix.EpollCtl(w.fd, unix.EPOLL_CTL_ADD, int(l.fd), &event) != nil {
		return false
	}
	w.loans[l.fd] = l
	return true
}

func (w *poller) remove(l *loan) {
	w.mu.Lock()
	defer w.mu.Unlock()
	_ = unix.EpollCtl(w.fd, unix.EPOLL_CTL_DEL, int(l.fd), nil) // it is there, and still open
	delete(w.loans, l.fd)
}

// startRounds runs each time that some loan's socket is ready.
func (w *poller) startRounds(uintptr) (done bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	var events [pumpsPerRound]unix.EpollEvent
	// The bound keeps a flood from holding the lock. What comes meanwhile wakes this again.
	for left := len(w.loans); left > 0; left -= len(events) {
		n := ready(w.fd, events[:])
		w.startRound(events[:n])
		if n < len(events) {
			break
		}
	}
	return false
}

func (w *poller) startRound(events []unix.EpollEvent) {
	loans := make([]*loan, 0, 2*len(events))
	for _, event := range events {
		l := w.loans[event.Fd]
		if l.lone++; len(events) > 1 {
			l.lone = 0
		}
		if event.Events != unix.EPOLLIN || l.lone >= maxLoneTurns {
			l.recall()
			continue
		}
		l.dst.sock.cork.on.Store(true)
		loans = append(loans, l)
	}
	if len(loans) > 0 {
		go (&round{steps: append(loans, loans...)}).work()
	}
}

// A round has two steps for each loan: first come all the turns, and then all the sending.
type round struct {
	steps []*loan
	taken atomic.Int32
}

// work takes steps until none is left. A turn may have to wait, for a store or a slow reader,
// so another goroutine always stands by. That one also brings in a CPU that is idle.
func (r *round) work() {
	for first := true; ; first = false {
		step := int(r.taken.Add(1)) - 1
		if step >= len(r.steps) {
			return
		}
		l := r.steps[step]
		r.steps[step] = nil // or a turn that waits would keep the others' connections in memory
		if step < len(r.steps)/2 {
			if first {
				go r.work()
			}
			l.takeTurn()
		} else if !l.dst.sock.uncork() {
			l.recall()
		}
	}
}

func (l *loan) takeTurn() {
	if !l.mu.TryLock() { // its last turn still runs, and may miss these bytes
		l.recall()
		return
	}
	defer l.mu.Unlock()
	if !l.ended && l.turn(uintptr(l.fd)) {
		l.ended = true
		l.recall()
	}
}

// ready returns how many events an epoll set has now. It makes the system call itself, because
// that never blocks.
func ready(epoll int, events []unix.EpollEvent) int {
	n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(epoll), uintptr(unsafe.Pointer(&events[0])), uintptr(len(events)), 0, 0, 0)
	if errno != 0 { // with no timeout, not even a signal makes it fail
		return 0
	}
	return int(n)
}
