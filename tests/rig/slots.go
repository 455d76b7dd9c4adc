package rig

import (
	"encoding/binary"
	"errors"
	"os"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

// UsedSlots returns how many slots belong to a socket. Unlike the metric of open
// connections, it also counts those of functions that have gone.
func (a *Agent) UsedSlots() (used int) {
	a.t.Helper()
	slots := a.openMap("slots")
	defer slots.Close()
	size := int(slots.ValueSize())
	memory, err := unix.Mmap(slots.FD(), 0, int(slots.MaxEntries())*size, unix.PROT_READ, unix.MAP_SHARED)
	Check(a.t, err)
	defer unix.Munmap(memory)
	// A slot begins with its socket's cookie, which is 0 while it is free.
	for at := 0; at < len(memory); at += size {
		if binary.NativeEndian.Uint64(memory[at:]) != 0 {
			used++
		}
	}
	return used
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
