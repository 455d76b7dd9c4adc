package rig

import (
	"math/rand/v2"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"egress-guard/userspace/cli/sandbox"
)

// Faults is what a tunnel does to the packets of each direction.
type Faults struct {
	// Seed decides the fate of the first packet, the second, and so on.
	Seed uint64
	// Delay is half the round trip.
	Delay time.Duration
	// These are shares of the packets, from 0 to 1. A reordered packet, and the
	// copy of a duplicated one, come up to one more Delay late.
	Loss, Reordering, Duplication float64
}

// Tunnel is a link between two tun devices, which have no link header. The test's
// process carries its packets, so it needs no netem in the kernel.
type Tunnel struct {
	// Near and Far are the addresses of its two ends: IPv4, then IPv6.
	Near, Far [2]netip.Addr
	// These count the packets of both directions.
	Lost, Reordered, Duplicated atomic.Int64

	faults Faults
	paused sync.RWMutex
}

// tunnelQueue is how many packets may wait in a device, and again on their way.
// It is so large that a burst loses none.
const tunnelQueue = 1 << 14

// Tunnel joins the host to another. Each host can have one tunnel.
func (h *Host) Tunnel(far *Host, faults Faults) *Tunnel {
	h.t.Helper()
	tunnel := &Tunnel{
		Near:   [2]netip.Addr{netip.MustParseAddr("10.201.0.1"), netip.MustParseAddr("fd00:201::1")},
		Far:    [2]netip.Addr{netip.MustParseAddr("10.201.0.2"), netip.MustParseAddr("fd00:201::2")},
		faults: faults,
	}
	nearDevice, farDevice := h.openTun(tunnel.Near), far.openTun(tunnel.Far)
	go tunnel.carry(nearDevice, farDevice, rand.New(rand.NewPCG(faults.Seed, 0)))
	go tunnel.carry(farDevice, nearDevice, rand.New(rand.NewPCG(faults.Seed, 1)))
	return tunnel
}

// Pause keeps all packets back until resume is first called.
func (t *Tunnel) Pause() (resume func()) {
	t.paused.Lock()
	return sync.OnceFunc(t.paused.Unlock)
}

func (h *Host) openTun(ips [2]netip.Addr) *os.File {
	h.t.Helper()
	tun := &netlink.Tuntap{
		LinkAttrs: netlink.LinkAttrs{Name: "tun0"},
		Mode:      netlink.TUNTAP_MODE_TUN, Flags: netlink.TUNTAP_NO_PI, Queues: 1, NonPersist: true,
	}
	Check(h.t, h.Do(func() error { return h.Netlink.LinkAdd(tun) }))
	h.t.Cleanup(func() { _ = tun.Fds[0].Close() })
	Check(h.t, h.Netlink.LinkSetTxQLen(tun, tunnelQueue))
	Check(h.t, h.Netlink.LinkSetUp(tun))
	for _, ip := range ips {
		prefix := netip.PrefixFrom(ip, ip.BitLen()-8)
		Check(h.t, h.Netlink.AddrAdd(tun, &netlink.Addr{IPNet: sandbox.IPNet(prefix), Flags: unix.IFA_F_NODAD}))
		Eventually(h.t, "the address is local", func() bool {
			routes, err := h.Netlink.RouteGet(ip.AsSlice())
			return err == nil && routes[0].Type == unix.RTN_LOCAL
		})
	}
	return tun.Fds[0]
}

type delayedPacket struct {
	data []byte
	due  time.Time
}

// carry moves the packets of one direction until its device is closed.
func (t *Tunnel) carry(from, to *os.File, random *rand.Rand) {
	// Timers that are due together fire in any order, so packets that must keep
	// theirs go through a queue.
	inOrder := make(chan delayedPacket, tunnelQueue)
	defer close(inOrder)
	go func() {
		for packet := range inOrder {
			time.Sleep(time.Until(packet.due))
			_, _ = to.Write(packet.data)
		}
	}()
	sendLate := func(data []byte) {
		extra := time.Duration(random.Float64() * float64(t.faults.Delay))
		time.AfterFunc(t.faults.Delay+extra, func() { _, _ = to.Write(data) })
	}

	buffer := make([]byte, 1<<16)
	for {
		size, err := from.Read(buffer)
		if err != nil {
			return
		}
		t.paused.RLock()
		data := slices.Clone(buffer[:size])
		t.paused.RUnlock()
		if random.Float64() < t.faults.Loss {
			t.Lost.Add(1)
			continue
		}
		if random.Float64() < t.faults.Duplication {
			t.Duplicated.Add(1)
			sendLate(data)
		}
		if random.Float64() < t.faults.Reordering {
			t.Reordered.Add(1)
			sendLate(data)
			continue
		}
		inOrder <- delayedPacket{data, time.Now().Add(t.faults.Delay)}
	}
}
