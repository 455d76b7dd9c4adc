// Package gate lets a function's requests out once they have been charged.
//
// The function talks to the real server. The kernel holds each segment that goes
// past what has been allowed, and puts it in a ring. One goroutine reads the ring,
// runs each connection's state machine (package direct), and sends the segments on
// in batches. Where a connection needs more than that, the gate takes it over with
// two repaired sockets and hands those to the proxy. A row of plain refusals needs no
// sockets: the gate answers those itself, and takes over when anything else comes.
//
// The ring's reader never waits. Whatever may take time is an errand with a
// goroutine of its own: a decision by the shared store, a namespace to prepare, a
// takeover. An errand takes the gate's lock to report back.
//
// A connection's state is in its slot in the kernel, and the gate keeps nothing of
// one that is idle. So whichever agent reads the ring next goes on with them all. Only a
// connection that has had an answer or a takeover belongs to one agent.
package gate

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"egress-guard/loader"
	"egress-guard/userspace/decide"
	"egress-guard/userspace/functions"
	"egress-guard/userspace/gate/namespaces"
	"egress-guard/userspace/gate/pulse"
	"egress-guard/userspace/linux/inject"
	"egress-guard/userspace/logs"
	"egress-guard/userspace/proxy"
)

// The limits, as the metrics name them.
const (
	limitConnections = "connections"
	limitDescriptors = "descriptors"
)

// Options configure a Gate.
type Options struct {
	Datapath *loader.Datapath
	State    loader.State
	Roster   *functions.Roster
	Guard    *decide.Guard
	// Serve relays a connection, and closes both sockets before it returns.
	Serve  func(client, upstream *net.TCPConn, dst netip.AddrPort, caller *decide.Caller, from proxy.Resume)
	Logger *slog.Logger

	KeepAlive    time.Duration // of relayed connections: idle time before, and between, TCP's probes
	StallTimeout time.Duration // how long the kernel waits for a gate that makes no progress
}

// Gate is safe for concurrent use.
type Gate struct {
	Options
	namespaces *namespaces.Set
	relays     *relays
	warnings   *logs.Throttle
	nobody     *decide.Caller // for a connection whose cgroup is no function's any more
	rescan     chan struct{}
	missed     missedSockets

	pulse       *pulse.Pulse
	stopPulse   context.CancelFunc
	started     atomic.Bool
	stopReading context.CancelFunc
	reading     sync.WaitGroup
	errands     sync.WaitGroup
	yield       sync.Once

	// mu is held to read the ring, and to use a slot or anything below.
	mu          lock
	records     *loader.Records
	lines       lines
	reads       bool                   // the ring and the slots are this agent's
	unanswering int                    // calls of StopAnswering that are in force
	busy        map[uint32]*connection // by slot
	awaiting    map[uint32]awaiting    // by slot, of those that are not busy
	spare       *connection            // reused for each record of a connection that is not busy
	sender      sender                 // of the last record in this round
	detours     map[source]*detour
	waiting     map[uint64]int // first packets that are being admitted, by cgroup
	batch       inject.Batch
	url         []byte
	frame       [2 << 10]byte // for an answer
}

// New prepares the agent's own namespace, and all in which a function runs. It
// changes no traffic, and until [Gate.Own] it removes nothing from any.
func New(options Options) (_ *Gate, err error) {
	g := &Gate{
		Options: options, warnings: logs.NewThrottle(1.0/60, 3), nobody: options.Guard.NewCaller(""),
		rescan: make(chan struct{}, 1), stopPulse: func() {}, stopReading: func() {},
		busy: map[uint32]*connection{}, awaiting: map[uint32]awaiting{},
		detours: map[source]*detour{}, waiting: map[uint64]int{},
	}
	g.lines = lines{handle: g.handle, functionOf: func(cgroup uint64) string {
		id, _ := g.Roster.Lookup(cgroup)
		return id.Function
	}}
	if g.namespaces, err = namespaces.New(namespaces.Options{Datapath: g.Datapath, State: g.State, Logger: g.Logger}); err != nil {
		return nil, err
	}
	if g.relays, err = newRelays(g.Datapath, g.namespaces); err == nil {
		g.records, err = g.Datapath.OpenRecords(g.lines.add)
	}
	if err != nil {
		g.namespaces.Close()
		return nil, err
	}
	g.namespaces.ScanAndPrepare(g.Roster.Functions())
	if err := g.startPulse(); err != nil {
		g.Close()
		return nil, err
	}
	return g, nil
}

// Start begins to read the ring, which no other agent may do any more. If that
// fails, fail is called.
func (g *Gate) Start(fail func(error)) {
	var ctx context.Context
	ctx, g.stopReading = context.WithCancel(context.Background())
	g.mu.Lock()
	g.reads = true
	g.mu.Unlock()
	g.started.Store(true)
	g.reading.Go(func() {
		if err := g.records.Follow(ctx, func() error { return g.readInRounds(ctx) }); err != nil {
			fail(err)
		}
	})
	g.reading.Go(func() { g.sweepSlots(ctx) })
}

// readInRounds deals with records until none is left, or ctx ends.
func (g *Gate) readInRounds(ctx context.Context) (err error) {
	for more := true; more && err == nil && ctx.Err() == nil; {
		g.mu.LockAhead()
		if !g.lines.full() {
			err = g.records.Drain()
		}
		g.serveRound()
		more = !g.lines.empty()
		g.mu.Unlock()
	}
	return err
}

// read deals with all the records that there are now.
func (g *Gate) read() (err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.reads {
		err = g.records.Drain()
		for g.serveRound(); !g.lines.empty(); {
			g.serveRound()
		}
	}
	return err
}

func (g *Gate) serveRound() {
	g.lines.serve()
	g.sender = sender{}
	g.batch.Flush()
	g.pulse.Step()
}

// catchUp reads the ring from a goroutine other than the ring's reader. It ignores errors,
// because the reader meets them too.
func (g *Gate) catchUp() {
	_ = g.read()
	g.records.Rouse()
}

// Yield stops reading the ring, and returns once another agent may. Each request
// that was charged has been sent on by then. TCP repeats the others that were held.
func (g *Gate) Yield() {
	g.yield.Do(func() {
		g.StopAnswering()
		g.stopPulse()
		g.stopReading()
		g.reading.Wait()
		_ = g.read() // spares the last requests their retransmission
		g.mu.Lock()
		g.reads = false
		g.mu.Unlock()

		g.errands.Wait()
		g.mu.Lock()
		defer g.mu.Unlock()
		for _, c := range g.busy {
			if c.slot.Mode() == loader.Holding {
				c.slot.Thaw()
			}
			g.forget(c)
		}
		for index := range g.awaiting {
			g.returnPlaces(index)
		}
	})
}

// Drain waits until the relayed connections have ended and sent all, or ctx ends.
// It must follow Yield.
func (g *Gate) Drain(ctx context.Context) { g.relays.drain(ctx) }

// Close lets go of all namespaces, and restores them if they are this agent's. The
// proxy must have been drained.
func (g *Gate) Close() {
	g.Yield()
	g.relays.serving.Wait()
	_ = g.records.Close()
	g.namespaces.Close()
}

// Sockets returns those that send into a namespace, or nil if it is not prepared.
func (g *Gate) Sockets(netns uint64) *inject.Sockets { return g.namespaces.Sockets(netns) }

// Own says whether this agent is the one that repairs and restores namespaces.
func (g *Gate) Own(own bool) { g.namespaces.Own(own) }

// Reclaim replaces other agents' programs on the interfaces. After an error some may be left.
func (g *Gate) Reclaim() error { return g.namespaces.Reclaim() }

// RestoreLeftovers removes what only other agents had use for. Call it once they have exited.
func (g *Gate) RestoreLeftovers() error {
	return errors.Join(g.relays.adoptLeftovers(), g.namespaces.RestoreLeftovers())
}

func (g *Gate) warn(function, message string, err error) {
	if g.warnings.Allow(function) {
		g.Logger.Warn(message, "function", function, "error", err)
	}
}
