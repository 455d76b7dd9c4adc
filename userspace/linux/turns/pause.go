package turns

import (
	"encoding/binary"
	"os"
	"runtime"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// bell is an eventfd in the runtime's poller, or nil if none could be made.
var bell = func() syscall.RawConn {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil
	}
	raw, _ := os.NewFile(uintptr(fd), "bell").SyscallConn() // fails only for a nil file
	return raw
}()

// Pause lets the goroutines run whose sockets have become ready. It is for a loop that
// its own input could keep busy. [runtime.Gosched] does not do that: while any goroutine
// can run, the runtime looks at the sockets only every 10 ms.
func Pause() {
	if bell == nil {
		runtime.Gosched()
		return
	}
	rung := false
	_ = bell.Read(func(fd uintptr) (done bool) { // it is never closed, and has no deadline
		if rung {
			return true
		}
		rung = true
		_, err := unix.Write(int(fd), binary.NativeEndian.AppendUint64(nil, 1))
		return err != nil
	})
}

// breathInterval is how long work in the background may keep the sockets waiting.
const breathInterval = 500 * time.Microsecond

var (
	epoch      = time.Now()
	lastBreath atomic.Int64 // since epoch
)

// Breathe is for each step of a long job, such as a reload. It pauses now and then, so that
// requests do not wait for the job even if all CPUs are busy.
func Breathe() {
	if now := int64(time.Since(epoch)); now-lastBreath.Load() >= int64(breathInterval) {
		lastBreath.Store(now)
		Pause()
	}
}
