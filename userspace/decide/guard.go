// Package decide makes one [Decision] for each request. It joins a function's
// policy to the limiter, and derives the metrics, the statistics and the refusal
// log from each decision. It knows nothing of sockets or of HTTP's framing.
//
// The agent makes one [Caller] for each cgroup that connections come from, and
// binds it to whatever the policies select there. The gate or the proxy asks the Caller
// about each request. A function's metric series and statistics exist for as
// long as some Caller is bound to it; its counts are the limiter's, and outlive
// both reloads and callers.
//
// A call over TLS that is not inspected cannot be read as it leaves, but a
// gateway delivers it in plain HTTP. So the Guard is also told of the requests
// that reach each function ([Caller.Arrive]) and of each function's unread sends
// ([Caller.SentUnread]). Once a function has received a trace and then sent
// unread, further arrivals of that trace are charged to it.
package decide

import (
	"log/slog"
	"sync"
	"sync/atomic"

	"egress-guard/userspace/decide/callgraph"
	"egress-guard/userspace/limiter"
	"egress-guard/userspace/linux/memory"
	"egress-guard/userspace/wire/trace"
)

// Limiter is a [limiter.Table], or a shared store in front of one.
type Limiter interface {
	limiter.Limiter
	Room(limiter.Charge) (room int64, untouched bool)
	Len() int
	Cap() int
	OnClose(func(limiter.ClosedWindow))
}

// Received knows the traces that reached a function in inbound requests.
type Received interface {
	// Lookup reports whether id reached the function, of which cgroup is a part.
	// It is also true when that cannot be told. It may block briefly.
	Lookup(function, cgroup string, id trace.ID) bool
}

// Options configure a Guard. Only Limiter is required.
type Options struct {
	Limiter Limiter
	// Remote says that Limiter may wait for another machine.
	Remote bool
	Logger *slog.Logger
	// Memory bounds what all functions together make the agent hold.
	Memory *memory.Pool
	// OnRequest is told of each outbound request that is decided. It must not block.
	OnRequest func()
	// OnRefusal is told of each refusal, or would-be refusal, that is logged:
	// the first of a budget in its window. It must not block, and is not told
	// of those by a [Block].
	OnRefusal func(cgroup string, d Decision)
	// Received serves policies with "traces: received".
	Received Received
	// Served serves those with "traces: inherited", and concurrent budgets on unread connections.
	Served Served
	// Listens helps to tell which function answers a trace's calls. No request
	// waits for it.
	Listens callgraph.Listens
}

// A Guard decides the requests of all functions. It is a prometheus.Collector.
type Guard struct {
	options   Options
	chains    *callgraph.Recorder
	backlog   backlog
	sightings *sightings
	blocks    atomic.Pointer[map[string]*blockInForce] // nil if there is none
	waiting   waitingRoom

	// The limiter calls windowClosed with its own lock held, and that takes mu. So the
	// limiter must never be called with mu held.
	mu        sync.RWMutex
	functions map[string]*function
}

// New returns a Guard with no callers.
func New(options Options) *Guard {
	if options.Logger == nil {
		options.Logger = slog.New(slog.DiscardHandler)
	}
	if options.Memory == nil {
		options.Memory = memory.NewPool()
	}
	g := &Guard{options: options, chains: callgraph.New(options.Listens), sightings: newSightings(), functions: make(map[string]*function)}
	g.waiting.lines = make(map[lineKey]*line)
	g.backlog.log = g.writeRefusal
	options.Limiter.OnClose(g.windowClosed)
	return g
}

// acquire returns the named function, which exists until it is released.
func (g *Guard) acquire(name string) *function {
	g.mu.Lock()
	defer g.mu.Unlock()
	f := g.functions[name]
	if f == nil {
		f = newFunction(name)
		g.functions[name] = f
	}
	f.callers++
	return f
}

func (g *Guard) release(f *function) {
	g.mu.Lock()
	defer g.mu.Unlock()
	f.callers--
	if f.callers == 0 {
		delete(g.functions, f.name)
	}
}

func (g *Guard) windowClosed(w limiter.ClosedWindow) {
	g.mu.RLock()
	f := g.functions[w.Function]
	g.mu.RUnlock()
	if f != nil {
		f.budgets[w.Budget].observe(w.Demand, w.Limit)
	}
}
