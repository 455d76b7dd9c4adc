package stream

import (
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	pipeSize = 1 << 20

	// maxPipes bounds the descriptors and kernel memory in pipes. When all are in
	// use, bytes are copied instead.
	maxPipes = 32

	pipeIdleTime = time.Second
)

// splice moves up to limit bytes from src, whose pump must be the caller, to dst
// without copying them. It returns 0 and no error if it could not: an ordinary
// read will tell why.
func splice(dst, src *socket, limit int64) (int64, error) {
	p, ok := pipes.get()
	if !ok {
		return 0, nil
	}
	n, errno := rawSplice(src.fd, p.w, uintptr(min(limit, pipeSize)))
	if n == 0 {
		pipes.put(p)
		if errno == 0 || errno == unix.EAGAIN {
			return 0, nil
		}
		return 0, errno
	}

	left := n
	err := dst.whenWritable(func(fd uintptr) bool {
		for errno = 0; left > 0 && errno == 0; {
			var sent uintptr
			sent, errno = rawSplice(p.r, fd, left)
			left -= sent
			dst.wrote(fd, sent)
		}
		return errno != unix.EAGAIN
	})
	if left == 0 {
		pipes.put(p)
		return int64(n), nil
	}
	pipes.discard(p)
	if err == nil {
		err = dst.writeFailed(errno)
	}
	return int64(n), err
}

func rawSplice(from, to, limit uintptr) (uintptr, unix.Errno) {
	for {
		n, _, errno := unix.RawSyscall6(unix.SYS_SPLICE, from, 0, to, 0, limit, unix.SPLICE_F_MOVE|unix.SPLICE_F_NONBLOCK)
		if errno == 0 {
			return n, 0
		}
		if errno != unix.EINTR {
			return 0, errno
		}
	}
}

type pipe struct{ r, w uintptr }

// pipePool lends empty pipes, and closes those that lie unused.
type pipePool struct {
	mu       sync.Mutex
	idle     []pipe
	open     int
	sweeping bool
}

var pipes pipePool

func (pp *pipePool) get() (pipe, bool) {
	pp.mu.Lock()
	defer pp.mu.Unlock()
	if last := len(pp.idle) - 1; last >= 0 {
		p := pp.idle[last]
		pp.idle = pp.idle[:last]
		return p, true
	}
	var fds [2]int
	if pp.open == maxPipes || unix.Pipe2(fds[:], unix.O_CLOEXEC|unix.O_NONBLOCK) != nil {
		return pipe{}, false
	}
	pp.open++
	p := pipe{uintptr(fds[0]), uintptr(fds[1])}
	_, _ = unix.FcntlInt(p.w, unix.F_SETPIPE_SZ, pipeSize) // the default size works too
	return p, true
}

func (pp *pipePool) put(p pipe) {
	pp.mu.Lock()
	defer pp.mu.Unlock()
	pp.idle = append(pp.idle, p)
	if !pp.sweeping {
		pp.sweeping = true
		time.AfterFunc(pipeIdleTime, pp.sweep)
	}
}

func (pp *pipePool) sweep() {
	pp.mu.Lock()
	idle := pp.idle
	pp.idle, pp.sweeping = nil, false
	pp.mu.Unlock()
	for _, p := range idle {
		pp.discard(p)
	}
}

func (pp *pipePool) discard(p pipe) {
	_ = unix.Close(int(p.r))
	_ = unix.Close(int(p.w))
	pp.mu.Lock()
	defer pp.mu.Unlock()
	pp.open--
}
