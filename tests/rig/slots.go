package rig

import (
	"encoding/binary"
	"errors"
	"os"
	"syscall"
	"unsafe"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"egress-guard/loader"
)

// UsedSlots returns how many slots belong to a socket. Unlike the metric of open
// connections, it also counts those of functions that have gone.
func (a *Agent) UsedSlots() (used int) {
	a.t.Helper()
	a.eachCookie("slots", func(cookie *uint64) {
		if *cookie != 0 {
			used++
		}
	})
	return used
}

// TakenSeats returns how many sockets have their flow in a seat: see bpf/flow.h.
func (a *Agent) TakenSeats() (taken int) {
	a.t.Helper()
	const left = 1 << 63
	a.eachCookie("seats", func(cookie *uint64) {
		if *cookie != 0 && *cookie&left == 0 {
			taken++
		}
	})
	return taken
}

// TakeAllSeats gives them to a socket that does not exist.
func (a *Agent) TakeAllSeats() {
	a.t.Helper()
	a.eachCookie("seats", func(cookie *uint64) { *cookie = 1 << 62 })
}

// eachCookie visits the first word of each value of an array, in the kernel's own memory.
func (a *Agent) eachCookie(name string, visit func(*uint64)) {
	a.t.Helper()
	array := a.openMap(name)
	defer array.Close()
	size := int(array.ValueSize())
	memory, err := unix.Mmap(array.FD(), 0, int(array.MaxEntries())*size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	Check(a.t, err)
	defer unix.Munmap(memory)
	for at := 0; at < len(memory); at += size {
		visit((*uint64)(unsafe.Pointer(&memory[at])))
	}
}

// Answers reports whether the gate answers on a function's connection, with no relay. It looks
// only at the socket's first choice of slot, which nearly every socket gets.
func (a *Agent) Answers(conn syscall.Conn) bool {
	a.t.Helper()
	raw, err := conn.SyscallConn()
	Check(a.t, err)
	var cookie uint64
	Check(a.t, raw.Control(func(fd uintptr) { cookie, err = unix.GetsockoptUint64(int(fd), unix.SOL_SOCKET, unix.SO_COOKIE) }))
	Check(a.t, err)
	slots := a.openMap("slots")
	defer slots.Close()
	slot, err := slots.LookupBytes(uint32(cookie) % slots.MaxEntries())
	Check(a.t, err)
	const modeAt = 40 // see loader/testdata/pinned.txt
	return binary.NativeEndian.Uint64(slot) == cookie && loader.Mode(binary.NativeEndian.Uint32(slot[modeAt:])) == loader.Answered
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
