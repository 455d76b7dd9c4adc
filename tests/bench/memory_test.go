//go:build bench

package bench

import (
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"egress-guard/tests/rig"
)

// The memory row opens many connections, makes one request on each, and leaves
// them idle. What one costs has three parts:
//
//   - The growth of the agent's anonymous resident memory. That leaves out the
//     eBPF maps that the agent has mapped, so nothing is counted twice.
//   - One slot. The slots are allocated at the start, so they show in no growth.
//   - The growth of the kernel's unreclaimable slabs, less what a connection with
//     no agent adds to them. That is socket storage, and whatever else
//     the guard makes the kernel keep. The figure is the whole machine's, so it
//     needs an idle machine and many connections.

// idleGroup is how many connections are opened together, and kept by one process.
const idleGroup = 1000

// mostUnguarded connections are enough to show what one costs with no agent.
const mostUnguarded = 20_000

// pastFirstSweep is the wait before memory is read. The gate's first sweep makes the slots
// resident, and they stay so.
const pastFirstSweep = 3 * time.Second

// idlePorts are several, because a client has too few ports for one destination.
func idlePorts() []uint16 { return []uint16{8101, 8102, 8103, 8104, 8105, 8106, 8107, 8108} }

// idleWorkers is how many processes the origin needs for the guarded connections
// and the unguarded ones, with a third of its descriptors to spare.
func (b *bench) idleWorkers() int { return 1 + (*idleFlag+mostUnguarded)*3/2/b.descriptors }

// memory is steady, so it is measured once.
func (b *bench) memory() []trial {
	origin := b.startServer(b.network.Router, b.cpus.origin, netip.AddrPortFrom(b.origin, idlePorts()[0]),
		"nginx", "-e", "stderr", "-c", b.render("idle.conf"))
	defer origin.Kill()
	node, functions := b.startFunctions(10)
	defer node.agent.Kill()
	functions[0].Get("http://"+b.address(guard, plainService).String(), rig.NewTrace())
	time.Sleep(pastFirstSweep)
	allMaps, slot := b.mapSizes(node.agent.PID)
	b.record("idle memory", guard, float64(node.agent.Memory())/(1<<20))
	b.record("map memory", guard, float64(allMaps)/(1<<20))

	var keepers []*rig.Process
	defer func() {
		for _, keeper := range keepers {
			keeper.Kill()
		}
	}()
	resident := func() int { return b.kibibytes(fmt.Sprintf("/proc/%d/status", node.agent.PID), "RssAnon") << 10 }
	slabs := func() int { return b.kibibytes("/proc/meminfo", "SUnreclaim") << 10 }

	residentBefore, slabsBefore, count := resident(), slabs(), 0
	node.charged(b.t, "allowed", func() int {
		// A binary that relays every connection runs out of descriptors early.
		for count < max(1, *idleFlag) && node.agent.Descriptors() < b.descriptors*7/10 {
			keepers = append(keepers, b.openIdle(len(keepers), functions...))
			count += idleGroup
		}
		return count
	})
	grown, slabsGuarded := resident()-residentBefore, slabs()

	// The first connections stay open, or these would reuse their memory.
	unguarded := min(count, mostUnguarded)
	for range unguarded / idleGroup {
		keepers = append(keepers, b.openIdle(len(keepers), b.unguarded))
	}
	addedSlabs := (slabsGuarded-slabsBefore)/count - (slabs()-slabsGuarded)/unguarded
	if open := node.agent.Metric("egress_guard_open_connections"); open < count {
		b.t.Fatalf("only %d of %d idle connections are still open", open, count)
	}

	b.record("idle connections", guard, float64(count))
	b.record("conn resident", guard, float64(grown/count))
	b.record("conn slot", guard, float64(slot))
	b.record("conn slab", guard, float64(addedSlabs))
	b.record("conn memory", guard, float64(grown/count+slot+addedSlabs))
	return nil
}

// openIdle opens a group of connections, and leaves them with a process that
// does nothing, so that the benchmark needs no descriptors for them.
func (b *bench) openIdle(group int, functions ...*rig.Function) *rig.Process {
	ports := idlePorts()
	d := newDriver(b.t, netip.AddrPortFrom(b.origin, ports[group%len(ports)]), idleGroup, functions...)
	defer d.close()
	d.floodCount(idleGroup)

	keeper := exec.Command("sleep", "1h")
	for _, conn := range d.conns {
		// A reset at the end leaves nothing in TIME-WAIT to slow the other rows.
		rig.Check(b.t, unix.SetsockoptLinger(conn.fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}))
		fd, err := unix.FcntlInt(uintptr(conn.fd), unix.F_DUPFD_CLOEXEC, 0)
		rig.Check(b.t, err)
		// Go's poller would watch a file that does not block, at a cost in the kernel.
		rig.Check(b.t, unix.SetNonblock(fd, false))
		keeper.ExtraFiles = append(keeper.ExtraFiles, os.NewFile(uintptr(fd), "idle connection"))
	}
	process := functions[0].Spawn(keeper)
	for _, file := range keeper.ExtraFiles {
		file.Close()
	}
	return process
}

// mapSizes returns the bytes of all the eBPF maps that a process holds, and of one
// slot. The slots are the entries of the longest array that can be mapped.
func (b *bench) mapSizes(pid int) (all, slot int) {
	files, err := filepath.Glob(fmt.Sprintf("/proc/%d/fdinfo/*", pid))
	rig.Check(b.t, err)
	seen, longest := map[int]bool{}, 1
	for _, file := range files {
		text, _ := os.ReadFile(file) // it may have been closed since
		info := string(text)
		id, isMap := field(info, "map_id")
		if !isMap || seen[id] {
			continue
		}
		seen[id] = true
		size, _ := field(info, "memlock")
		all += size
		flags, _ := field(info, "map_flags")
		if entries, _ := field(info, "max_entries"); flags&unix.BPF_F_MMAPABLE != 0 && entries > longest {
			longest = entries
			slot, _ = field(info, "value_size")
		}
	}
	return all, slot
}

// kibibytes reads a size from a file of /proc.
func (b *bench) kibibytes(path, name string) int {
	text, err := os.ReadFile(path)
	rig.Check(b.t, err)
	value, found := field(string(text), name)
	if !found {
		b.t.Fatalf("%s has no %s", path, name)
	}
	return value
}

// field returns the number on the line "name: number", in decimal or with 0x.
func field(text, name string) (value int, found bool) {
	_, rest, _ := strings.Cut(text, "\n"+name+":")
	_, err := fmt.Sscan(rest, &value)
	return value, err == nil
}
