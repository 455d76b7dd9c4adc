package upgrade

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"

	"golang.org/x/sys/unix"
)

var errHidden = errors.New("the other agent's process cannot be seen from here")

// openPeer returns a handle on the process at the other end, or nil. Unlike its id,
// that can never come to mean another process.
func openPeer(conn *net.UnixConn) (process *os.File) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil
	}
	_ = raw.Control(func(fd uintptr) {
		peer, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
		if err != nil {
			return
		}
		if pidfd, err := unix.PidfdOpen(int(peer.Pid), 0); err == nil {
			process = os.NewFile(uintptr(pidfd), "agent")
		}
	})
	return process
}

// Kill ends the predecessor's process, even if that is stopped or frozen.
func (p *Predecessor) Kill() error { return kill(p.process) }

func kill(process *os.File) error {
	if process == nil {
		return errHidden
	}
	if err := unix.PidfdSendSignal(int(process.Fd()), unix.SIGKILL, nil, 0); err != nil && !errors.Is(err, unix.ESRCH) {
		return fmt.Errorf("kill the other agent: %w", err)
	}
	return nil
}

// AwaitDeath returns nil once the predecessor's process has ended.
func (p *Predecessor) AwaitDeath(ctx context.Context) error {
	if p.process == nil {
		return errHidden
	}
	const pollMillis = 100
	for {
		ended, _ := unix.Poll([]unix.PollFd{{Fd: int32(p.process.Fd()), Events: unix.POLLIN}}, pollMillis)
		if ended > 0 {
			return nil
		}
		if err := ctx.Err(); err != nil {
			return fmt.Errorf("the running agent does not end: %w", err)
		}
	}
}
