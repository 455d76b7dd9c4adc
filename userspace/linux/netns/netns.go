// Package netns holds network namespaces open and runs code inside them.
//
// A socket belongs to the namespace that it was made in, for life. So a thread
// enters a namespace only to make sockets, and they are used from anywhere.
package netns

import (
	"fmt"
	"os"
	"runtime"
	"strconv"
	"sync"

	"golang.org/x/sys/unix"
)

// Namespace is an open network namespace. It keeps the namespace alive until
// it is closed.
type Namespace struct {
	file  *os.File
	inode uint64
}

// The main thread's namespace is what /proc/PID/ns/net shows to everyone else,
// so no goroutine may ever take that thread elsewhere. Locking it during
// initialisation reserves it for the main goroutine.
func init() { runtime.LockOSThread() }

// Own returns the namespace that the process started in. Do not close it.
var Own = sync.OnceValues(func() (*Namespace, error) {
	return Open(procPath("thread-self"))
})

// OpenOwn is like Own, but the caller closes the result.
func OpenOwn() (*Namespace, error) { return Open(procPath("self")) }

// Path returns the path of the namespace that a process or a thread is in.
func Path(pid int) string { return procPath(strconv.Itoa(pid)) }

func procPath(process string) string { return "/proc/" + process + "/ns/net" }

// Open opens the namespace at path, which is a [Path] or a bind mount.
func Open(path string) (*Namespace, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	var stat unix.Stat_t
	if err := unix.Fstat(int(file.Fd()), &stat); err != nil {
		_ = file.Close()
		return nil, fmt.Errorf("stat %s: %w", path, err)
	}
	return &Namespace{file, stat.Ino}, nil
}

// New makes an empty namespace, which ends with its last user.
func New() (*Namespace, error) {
	leave, err := visit(func() error { return unix.Unshare(unix.CLONE_NEWNET) })
	if err != nil {
		return nil, fmt.Errorf("make network namespace: %w", err)
	}
	defer leave()
	return Open(procPath("thread-self"))
}

// Close lets go of the namespace.
func (ns *Namespace) Close() error { return ns.file.Close() }

// FD returns the namespace's descriptor, which is valid until Close.
func (ns *Namespace) FD() int { return int(ns.file.Fd()) }

// Inode is the number that lsns shows. The kernel reuses it once the
// namespace is gone.
func (ns *Namespace) Inode() uint64 { return ns.inode }

// Cookie is the number by which eBPF programs know the namespace. It is never
// reused before a reboot.
func (ns *Namespace) Cookie() (cookie uint64, err error) {
	err = ns.Do(func() error {
		fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		defer unix.Close(fd)
		cookie, err = unix.GetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
		return err
	})
	return cookie, err
}

// Do runs fn inside the namespace. Goroutines that fn starts are not inside,
// but processes are. Calls do not nest. fn occupies a thread, so it should not wait long.
func (ns *Namespace) Do(fn func() error) error {
	if own, err := Own(); err == nil && own.inode == ns.inode {
		return fn()
	}
	leave, err := visit(func() error { return unix.Setns(ns.FD(), unix.CLONE_NEWNET) })
	if err != nil {
		return fmt.Errorf("enter network namespace %d: %w", ns.inode, err)
	}
	defer leave()
	return fn()
}

// visit ties the goroutine to its thread and lets move take that thread to
// another namespace.
func visit(move func() error) (leave func(), err error) {
	own, err := Own()
	if err != nil {
		return nil, err
	}
	runtime.LockOSThread()
	if err := move(); err != nil {
		runtime.UnlockOSThread()
		return nil, err
	}
	return func() {
		// A thread that cannot come back stays locked, and so ends with its
		// goroutine instead of serving others from the wrong namespace.
		if unix.Setns(own.FD(), unix.CLONE_NEWNET) == nil {
			runtime.UnlockOSThread()
		}
	}, nil
}
