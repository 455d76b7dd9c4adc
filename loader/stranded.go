package loader

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
	"sync/atomic"
	"unsafe"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"egress-guard/userspace/linux/netns"
	"egress-guard/userspace/linux/sockets"
)

// ResetStranded resets the connections on which an agent has spoken in the server's place,
// and which are not relayed. No agent may run. The programs reset such a connection
// when it is next used, but once they are gone it would hang.
func (s State) ResetStranded() error {
	stranded, err := s.stranded()
	if err != nil {
		return fmt.Errorf("read the slots: %w", err)
	}
	found, err := netns.Find(slices.Collect(maps.Keys(stranded)))
	errs := []error{err}
	for cookie, ns := range found {
		errs = append(errs, ns.Do(func() error {
			all, err := sockets.TCP(sockets.Connected)
			left := sockets.Destroy(slices.DeleteFunc(all, func(s sockets.Socket) bool { return !stranded[cookie][s.Cookie] }))
			for _, s := range left {
				err = errors.Join(err, fmt.Errorf("this kernel cannot reset the connection from %s to %s; restart its client", s.Local, s.Remote))
			}
			return err
		}), ns.Close())
	}
	return errors.Join(errs...)
}

// stranded returns the cookies of those connections' sockets, by namespace.
func (s State) stranded() (map[uint64]map[uint64]bool, error) {
	slots, err := ebpf.LoadPinnedMap(filepath.Join(s.pins(), gateMapSlots), nil)
	if err != nil {
		return nil, ignore(err, fs.ErrNotExist)
	}
	defer slots.Close()
	memory, err := mapShared(slots)
	if err != nil {
		return nil, err
	}
	defer func() { _ = unix.Munmap(memory) }()

	stranded := map[uint64]map[uint64]bool{}
	all := unsafe.Slice((*gateSlot)(unsafe.Pointer(&memory[0])), uintptr(len(memory))/unsafe.Sizeof(gateSlot{}))
	for i := range all {
		slot := Slot{&all[i]}
		cutOff := slot.Mode() == Answered || slot.Mode() == Doomed && atomic.LoadUint64(&slot.raw.Passed)&frozen != 0
		if socket, ns := slot.Socket(), slot.raw.Netns; socket != 0 && cutOff {
			if stranded[ns] == nil {
				stranded[ns] = map[uint64]bool{}
			}
			stranded[ns][socket] = true
		}
	}
	return stranded, nil
}
