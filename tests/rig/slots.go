package rig

import (
	"encoding/binary"
	"errors"
	"os"
	"slices"
	"syscall"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"egress-guard/loader"
)

// UsedSlots returns how many slots belong to a socket. Unlike the metric of open
// connections, it also counts those of functions that have gone.
func (a *Agent) UsedSlots() int {
	a.t.Helper()
	return len(a.modes())
}

// Answers reports whether the gate answers on a function's connection, with no relay.
func (a *Agent) Answers(conn syscall.Conn) bool {
	a.t.Helper()
	raw, err := conn.SyscallConn()
	Check(a.t, err)
	var cookie uint64
	Check(a.t, raw.Control(func(fd uintptr) { cookie, err = unix.GetsockoptUint64(int(fd), unix.SOL_SOCKET, unix.SO_COOKIE) }))
	Check(a.t, err)
	return a.modes()[cookie] == loader.Answered
}

// modes returns the mode of each slot in use, by its socket's cookie.
func (a *Agent) modes() map[uint64]loader.Mode {
	a.t.Helper()
	slots := a.openMap("slots")
	defer slots.Close()
	size := int(slots.ValueSize())
	memory, err := unix.Mmap(slots.FD(), 0, int(slots.MaxEntries())*size, unix.PROT_READ, unix.MAP_SHARED)
	Check(a.t, err)
	defer unix.Munmap(memory)
	const modeAt = 40 // see loader/testdata/pinned.txt
	modes := map[uint64]loader.Mode{}
	for slot := range slices.Chunk(memory, size) {
		// A slot begins with its socket's cookie, which is 0 while it is free.
		if cookie := binary.NativeEndian.Uint64(slot); cookie != 0 {
			modes[cookie] = loader.Mode(binary.NativeEndian.Uint32(slot[modeAt:]))
		}
	}
	return modes
}

// Relays returns how many relayed connections the kernel knows.
func (a *Agent) Relays() int {
	a.t.Helper()
	relays := a.openMap("relays")
	defer relays.Close()
	return countKeys(relays)
}

func (a *Agent) openMap(name string) *ebpf.Map {
	a.t.Helper()
	for _, id := range a.Maps() {
		m, err := ebpf.NewMapFromID(id)
		if errors.Is(err, os.ErrNotExist) {
			continue
		}
		Check(a.t, err)
		info, err := m.Info()
		Check(a.t, err)
		if info.Name == name {
			return m
		}
		Check(a.t, m.Close())
	}
	a.t.Fatalf("the agent holds no map named %s", name)
	return nil
}

func countKeys(m *ebpf.Map) (count int) {
	for key, _ := m.NextKeyBytes(nil); key != nil; key, _ = m.NextKeyBytes(key) {
		count++
	}
	return count
}
