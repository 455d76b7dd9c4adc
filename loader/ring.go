package loader

import (
	"context"
	"errors"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/ringbuf"
	"golang.org/x/sys/unix"
)

// A ring reads a BPF ring buffer, and waits for it in the runtime's poller.
//
// A [ringbuf.Reader] would wait in a system call, with its lock held. That
// keeps other readers out, and the goroutines that the last record started do
// not run until the scheduler notices. So here the Reader never waits.
//
// follow may run beside drain, and rouse beside anything. No other two methods may.
type ring struct {
	reader *ringbuf.Reader
	record ringbuf.Record

	file   *os.File // a second descriptor of the map
	poller syscall.RawConn
}

// longAgo is a deadline that has always passed.
var longAgo = time.Unix(1, 0)

func openRing(m *ebpf.Map) (*ring, error) {
	file, err := pollable(m.FD())
	if err != nil {
		return nil, err
	}
	poller, err := file.SyscallConn()
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	reader, err := ringbuf.NewReader(m)
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	reader.SetDeadline(longAgo)
	return &ring{reader: reader, file: file, poller: poller}, nil
}

func pollable(fd int) (*os.File, error) {
	dup, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	if err := unix.SetNonblock(dup, true); err != nil {
		return nil, errors.Join(err, unix.Close(dup))
	}
	return os.NewFile(uintptr(dup), "ring"), nil
}

func (r *ring) close() error { return errors.Join(r.file.Close(), r.reader.Close()) }

// drain visits every record that was written before the call, and does not
// block. A sample is valid only during its visit.
func (r *ring) drain(visit func(sample []byte)) error {
	// Counting down keeps a flood from holding the caller here.
	for left := r.reader.AvailableBytes(); left > 0; {
		if err := r.reader.ReadInto(&r.record); err != nil {
			return ignore(err, os.ErrDeadlineExceeded) // the ring is empty
		}
		padded := (len(r.record.RawSample) + 7) &^ 7
		left -= unix.BPF_RINGBUF_HDR_SZ + padded
		visit(r.record.RawSample)
	}
	return nil
}

// follow calls read whenever there may be records, until ctx ends. Before each
// wait it sets asleep, which tells the kernel's programs to wake it.
func (r *ring) follow(ctx context.Context, asleep *uint32, read func() error) error {
	defer context.AfterFunc(ctx, r.rouse)()

	var readErr error
	readAll := func(uintptr) (done bool) {
		for readErr == nil && ctx.Err() == nil {
			readErr = read()
			// A record from before the flag was set has woken nobody.
			atomic.StoreUint32(asleep, 1)
			if r.reader.AvailableBytes() == 0 {
				break
			}
			atomic.StoreUint32(asleep, 0)
		}
		return readErr != nil || ctx.Err() != nil
	}
	for ctx.Err() == nil {
		if err := r.file.SetReadDeadline(time.Time{}); err != nil {
			return err
		}
		if err := errors.Join(ignore(r.poller.Read(readAll), os.ErrDeadlineExceeded), readErr); err != nil {
			return err
		}
	}
	return nil
}

// rouse has follow look at the ring, and set its flag again.
func (r *ring) rouse() { _ = r.file.SetReadDeadline(longAgo) }
