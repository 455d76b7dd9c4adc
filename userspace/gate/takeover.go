package gate

import (
	"errors"
	"math/rand/v2"
	"net"
	"net/netip"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"egress-guard/loader"
	"egress-guard/userspace/functions"
	"egress-guard/userspace/gate/direct"
	"egress-guard/userspace/linux/conntrack"
	"egress-guard/userspace/linux/inject"
	"egress-guard/userspace/linux/repair"
	"egress-guard/userspace/proxy"
	"egress-guard/userspace/wire/packet"
)

const (
	keepAliveProbes = 9
	timestampsSize  = 12
	// ipv6MSS fits in the smallest packet that IPv6 lets a path carry.
	ipv6MSS = 1220

	// Each end ignores a segment whose timestamp is older than one that it has seen, and it
	// may have seen a newer one than the agent has. So the agent's sockets start with their
	// clocks ahead. The server's clock needs the larger lead, because the server may have
	// been silent for a long time, while the function has just sent.
	serverClockLead   = 1 << 24
	functionClockLead = 1 << 12
)

var errLetGo = errors.New("the kernel has let go of the connection")

// takeOver puts the proxy in the middle of a frozen connection. It releases lease,
// which is nil unless the gate has answered there.
func (g *Gate) takeOver(c *connection, lease *functions.Lease, t direct.Takeover, r *loader.Record) {
	if lease == nil {
		lease = g.identify(r.Cgroup)
	}
	if lease == nil {
		mode := loader.Lost // no policy selects it any more, so it may pass
		if t.Resume.Decided != nil {
			mode = loader.Doomed // what was refused must not pass
		}
		g.abandon(c, mode)
		return
	}
	if !lease.Caller.Occupy(proxy.RelayCost) {
		lease.Release()
		g.abandon(c, loader.Doomed)
		return
	}
	relay, err := g.openRelay(c, lease, &t, r)
	if err != nil {
		lease.Caller.Vacate(proxy.RelayCost)
		if errors.Is(err, errNoDescriptors) {
			lease.Caller.CountLimit(limitDescriptors)
		} else if !errors.Is(err, errLetGo) {
			g.warn(lease.Function, "reset a connection that could not be taken over", err)
		}
		lease.Release()
		g.abandon(c, loader.Doomed)
		return
	}

	g.mu.Lock()
	taken := !c.stale() && c.slot.EndHolding(loader.Relayed)
	if taken {
		function, server := c.Backlog()
		for _, s := range function {
			g.batch.Transmit(c.sockets, &s) // TC now turns it round
		}
		for _, s := range server {
			g.toUpstream(c.sockets, s)
		}
		g.batch.Flush()
		c.Keep(0)
		g.endStandingIn(c)
		t.Resume.Places, t.Resume.CatchUp = c.Places.Take(), g.catchUp
	}
	g.mu.Unlock()

	g.relays.serving.Go(func() {
		if taken { // otherwise the function has gone, and closing the sockets resets the server
			g.Serve(relay.client, relay.upstream, r.Asked(), lease.Caller, t.Resume)
		}
		g.relays.end(relay)
		lease.Caller.Vacate(proxy.RelayCost)
		lease.Release()
		g.mu.Lock()
		defer g.mu.Unlock()
		g.forget(c)
	})
}

// abandon gives a frozen connection a mode other than Relayed.
func (g *Gate) abandon(c *connection, mode loader.Mode) {
	g.mu.Lock()
	defer g.mu.Unlock()
	switch {
	case c.stale() || !c.slot.EndHolding(mode):
	case mode == loader.Doomed:
		c.Abort(c)
	default:
		function, _ := c.Backlog()
		for _, s := range function {
			g.batch.Transmit(c.sockets, &s)
		}
	}
	g.batch.Flush()
	g.forget(c)
}

// toUpstream sends a withheld segment of the server's over lo, where TC gives it to
// the upstream socket.
func (g *Gate) toUpstream(sockets *inject.Sockets, s packet.Segment) {
	s.Way = packet.Way{}
	g.batch.Route(sockets, &s)
}

// openRelay makes the two sockets, and brings the server's packets to one of them.
func (g *Gate) openRelay(c *connection, lease *functions.Lease, t *direct.Takeover, r *loader.Record) (_ *relay, err error) {
	relay, err := g.relays.begin(lease.Function, r.Socket, r.Netns)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			g.relays.end(relay)
		}
	}()
	if err := g.namespaces.AllowRelays(relay.namespace); err != nil {
		return nil, err
	}
	relay.Dialled, relay.Way, relay.Link = r.Dialled(), t.Header.Way, t.Header.Link()
	relay.Wire.Src, relay.Wire.Dst = t.Header.Ends()

	client, upstream := g.describeEnds(t, &r.TCP)
	// On lo, the sockets take the addresses of the real ends. An end may be bound to an
	// interface, and then accepts only packets that are routed to that interface's address.
	clientAddr, upstreamAddr := relay.Dialled.Src.Addr(), relay.Wire.Dst.Addr()
	if relay.Way.Interface != loader.LoopbackIndex {
		clientAddr = netip.IPv6Loopback()
		if t.Header.IsIPv4() {
			clientAddr = netip.AddrFrom4([4]byte{127, 0, 0, 1})
		}
		upstreamAddr = clientAddr
	}
	turn := lease.Caller.Line().Take()
	if relay.client, relay.Client, err = g.madeUpSocket(relay, clientAddr, client); err == nil {
		relay.upstream, relay.Upstream, err = g.madeUpSocket(relay, upstreamAddr, upstream)
	}
	turn.End()
	if err != nil {
		return nil, err
	}
	if relay.Way.Interface == loader.LoopbackIndex {
		g.relaxTracking(relay)
	}
	// This leg never leaves the host, where pacing, as in BBR, only costs timers.
	_ = withDescriptor(relay.client, func(fd int) error { return unix.SetsockoptString(fd, unix.SOL_TCP, unix.TCP_CONGESTION, "reno") })

	g.mu.Lock()
	stale := c.stale()
	g.mu.Unlock()
	if stale { // after a stall it may be direct and well, and a relay would reset it
		return nil, errLetGo
	}
	if err := g.relays.connect(relay); err != nil || t.Position == t.AtServer {
		return relay, err
	}
	// The gate has answered. The rest of that must be written before the socket meets its
	// acknowledgement. The probe finds out whether the server has reset the connection meanwhile.
	if _, err := relay.client.Write(t.Unreceived); err != nil {
		return relay, err
	}
	return relay, withDescriptor(relay.upstream, repair.Probe)
}

// relaxTracking is for a relay whose real ends are both on lo. Connection tracking sees the
// packets of both there, and none of the agent's. It would call them invalid once the two
// ends count their bytes differently.
func (g *Gate) relaxTracking(r *relay) {
	err := r.namespace.Handle().Do(func() error { return conntrack.IgnoreWindows(r.Dialled.Src, r.Dialled.Dst) })
	if err != nil && !errors.Is(err, unix.ENOENT) {
		g.warn(r.function, "a firewall may drop a local connection's packets as invalid; load nf_conntrack_netlink", err)
	}
}

// describeEnds returns the socket that stands in for the server, and the one that
// stands in for the function.
func (g *Gate) describeEnds(t *direct.Takeover, tcp *loader.TCP) (client, upstream repair.End) {
	seconds := int(g.KeepAlive / time.Second)
	options := func(more ...repair.Option) []repair.Option {
		return append(more,
			repair.Option{Level: unix.SOL_SOCKET, Name: unix.SO_MARK, Value: int(g.Datapath.Mark())},
			repair.Option{Level: unix.SOL_TCP, Name: unix.TCP_KEEPIDLE, Value: seconds},
			repair.Option{Level: unix.SOL_TCP, Name: unix.TCP_KEEPINTVL, Value: seconds},
			repair.Option{Level: unix.SOL_TCP, Name: unix.TCP_KEEPCNT, Value: keepAliveProbes},
		)
	}
	mss := tcp.MSS
	_, timestamps := t.Header.Timestamp()
	if timestamps {
		mss += timestampsSize
	}

	client = repair.End{
		SendSeq: t.Server, ReceiveSeq: t.Function, SendWindow: tcp.ReceiveWindow, ReceiveWindow: tcp.SendWindow,
		SendScale: tcp.ReceiveScale, ReceiveScale: tcp.SendScale, MSS: mss, SACK: tcp.SACK,
		Timestamps: timestamps, Clock: tcp.ServerClock + serverClockLead, Options: options(),
	}
	// The server learns of a smaller window with the next request. The function may have
	// filled its own already.
	upstream = repair.End{
		SendSeq: t.AtServer.Function, ReceiveSeq: t.AtServer.Server,
		SendWindow: tcp.SendWindow, ReceiveWindow: min(tcp.ReceiveWindow, repair.MaxWindow),
		SendScale: tcp.SendScale, ReceiveScale: tcp.ReceiveScale, MSS: mss, SACK: tcp.SACK,
		Timestamps: timestamps, Clock: t.Clock + functionClockLead,
	}

	// No ICMP message reaches a made-up tuple, so the upstream socket cannot learn of a
	// narrow path. Routers may cut its IPv4 packets up, and its IPv6 packets fit any.
	timeout := repair.Option{Level: unix.SOL_TCP, Name: unix.TCP_USER_TIMEOUT, Value: int(tcp.UserTimeout)}
	class := int(t.Header.TrafficClass())
	if t.Header.IsIPv4() {
		upstream.Options = options(timeout,
			repair.Option{Level: unix.SOL_IP, Name: unix.IP_TOS, Value: class},
			repair.Option{Level: unix.SOL_IP, Name: unix.IP_MTU_DISCOVER, Value: unix.IP_PMTUDISC_DONT})
		return client, upstream
	}
	upstream.Options = options(timeout, repair.Option{Level: unix.SOL_IPV6, Name: unix.IPV6_TCLASS, Value: class})
	if t.Header.Way.Interface != loader.LoopbackIndex {
		upstream.MSS = min(mss, ipv6MSS)
	}
	return client, upstream
}

// madeUpPorts are the local ports of made-up tuples. IANA has assigned none of them,
// and they take none of the ports that functions connect from.
var madeUpPorts = [...]uint16{4, 6, 8, 10, 12, 14, 15, 16}

// Made-up tuples are numbered in a row. Each agent starts somewhere else, because the
// kernel may still bring packets to the tuples of an earlier agent's closed sockets.
var (
	firstMadeUp = rand.Uint32()
	madeUp      atomic.Uint32
)

// madeUpSocket makes an end's socket with a tuple that no other socket or relay has.
func (g *Gate) madeUpSocket(r *relay, addr netip.Addr, end repair.End) (*net.TCPConn, loader.Tuple, error) {
	// The remote ports are above the local ones, so that no tuple is another's reverse.
	const firstRemote, remotes, tries = 1024, 1<<16 - 1024, 64
	for range tries {
		n := firstMadeUp + madeUp.Add(1)
		end.Local = netip.AddrPortFrom(addr, madeUpPorts[n/remotes%uint32(len(madeUpPorts))])
		end.Remote = netip.AddrPortFrom(addr, uint16(firstRemote+n%remotes))
		if tuple := (loader.Tuple{Src: end.Local, Dst: end.Remote}); !g.Datapath.HasRelay(r.Netns, tuple) {
			if conn, err := repair.Socket(r.namespace.Handle(), end); !errors.Is(err, unix.EADDRNOTAVAIL) {
				return conn, tuple, err
			}
		}
		madeUp.Store(rand.Uint32()) // it has met another agent's, which stand in a row
	}
	return nil, loader.Tuple{}, unix.EADDRNOTAVAIL
}

func withDescriptor(conn *net.TCPConn, use func(fd int) error) (err error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	if failed := raw.Control(func(fd uintptr) { err = use(int(fd)) }); failed != nil {
		return failed
	}
	return err
}
