package stream

import (
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// readsBeforeWatching spares short connections the cost of being watched.
const readsBeforeWatching = 8

// hangupWatcher halves the reads of a busy connection.
//
// Go's poller is edge-triggered, so the usual way is to read until EAGAIN. A
// short read shows just as well that no data is left, but not that the
// connection has ended or failed: if that came with the data, there will be no
// further edge. The watcher has a second epoll set that reports only such
// events, and puts the socket back on the usual way.
//
// A nil watcher watches nothing, which costs speed only.
type hangupWatcher struct {
	fd int

	mu      sync.Mutex
	sockets map[int32]*socket
}

// hangups returns the one watcher, which lasts as long as the process.
var hangups = sync.OnceValue(func() *hangupWatcher {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil
	}
	_ = unix.SetNonblock(fd, true) // has os.NewFile hand it to Go's poller
	raw, _ := os.NewFile(uintptr(fd), "hangups").SyscallConn()
	w := &hangupWatcher{fd: fd, sockets: make(map[int32]*socket)}
	go func() { _ = raw.Read(w.report) }()
	return w
})

// watch is called by the pump of s, which must call forget before it ends.
func (w *hangupWatcher) watch(s *socket) {
	if w == nil {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	// Urgent data also ends a read early.
	event := unix.EpollEvent{Events: unix.EPOLLRDHUP | unix.EPOLLPRI | unix.EPOLLONESHOT, Fd: int32(s.fd)}
	err := unix.EpollCtl(w.fd, unix.EPOLL_CTL_ADD, int(s.fd), &event)
	if err == unix.EEXIST {
		err = unix.EpollCtl(w.fd, unix.EPOLL_CTL_MOD, int(s.fd), &event)
	}
	if err == nil {
		w.sockets[event.Fd] = s
		s.watched.Store(true)
	}
}

// forget leaves the epoll entry, which goes when the socket is closed.
func (w *hangupWatcher) forget(s *socket) {
	if !s.watched.Swap(false) {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.sockets[int32(s.fd)] == s { // if s is closed, its number may be another's
		delete(w.sockets, int32(s.fd))
	}
}

func (w *hangupWatcher) report(uintptr) (done bool) {
	var events [64]unix.EpollEvent
	for {
		n, err := unix.EpollWait(w.fd, events[:], 0)
		if n <= 0 && err != unix.EINTR {
			return false
		}
		w.mu.Lock()
		for _, event := range events[:max(n, 0)] {
			if s := w.sockets[event.Fd]; s != nil {
				delete(w.sockets, event.Fd)
				s.watched.Store(false)
				s.wake()
			}
		}
		w.mu.Unlock()
	}
}
