package arrivals

import (
	"net"
	"strconv"

	"egress-guard/loader"
	"egress-guard/userspace/decide"
	"egress-guard/userspace/functions"
	"egress-guard/userspace/linux/inject"
	"egress-guard/userspace/wire/header"
	"egress-guard/userspace/wire/hello"
	"egress-guard/userspace/wire/packet"
	"egress-guard/userspace/wire/trace"
)

const (
	// httpsPort is the port that is assumed for the far end of a tunnel. The real one is
	// only in the CONNECT request, which is not read here.
	httpsPort = 443
	// loopbackSegment is a payload that fits in one packet on lo, with any headers.
	loopbackSegment = 65000
)

// Charging is what an Observer needs in order to charge and refuse.
type Charging struct {
	Guard  *decide.Guard
	Roster *functions.Roster
	// Sockets returns those of a namespace, or nil. It must not wait.
	Sockets func(netns uint64) *inject.Sockets
}

// Connect must come before Restore and Start.
func (o *Observer) Connect(c Charging) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.charging = c
}

// Start begins to hold and charge, which no other agent may do any more.
func (o *Observer) Start() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.drain() // what came before was the predecessor's to charge
	o.charges = true
	o.kernel.Act(true)
}

// Yield stops holding and charging, and returns once another agent may. All that
// was held has been sent on or refused by then. The reading goes on.
func (o *Observer) Yield() {
	o.mu.Lock()
	if o.charges {
		o.kernel.Act(false)
		o.drain()
		o.charges = false
	}
	o.mu.Unlock()
	o.errands.Wait()
	o.mu.Lock()
	defer o.mu.Unlock()
	o.outbox.SendAll()
}

func (o *Observer) onSend(function uint32, s loader.Send) {
	f := o.numbered[function]
	if f == nil {
		return
	}
	id, server := f.identify(s.Cgroup), s.Dialled.Dst
	toSidecar := id.Container && (server.Addr().IsLoopback() || server.Addr() == s.Dialled.Src.Addr())
	if id.Caller == nil || toSidecar || !id.Policy.Guards(server) {
		return
	}
	name, port := hello.HostName(string(s.ServerName)), int(server.Port())
	if name == "" {
		name = server.Addr().String()
	} else if s.Tunnelled {
		port = httpsPort
	}
	if !id.Caller.Inspects(name) {
		id.Caller.SentUnread(net.JoinHostPort(name, strconv.Itoa(port)), s.Bytes)
	}
}

// identify returns the zero Identity if nothing is to be charged.
func (f *function) identify(cgroup uint64) functions.Identity {
	if !f.observer.charges {
		return functions.Identity{}
	}
	return f.lookUp(cgroup)
}

// lookUp lets another of the function's cgroups stand in for one that the roster
// does not know yet.
func (f *function) lookUp(cgroup uint64) functions.Identity {
	o := f.observer
	if o.charging.Roster == nil {
		return functions.Identity{}
	}
	id, known := o.charging.Roster.Lookup(cgroup)
	if known {
		return id
	}
	for _, s := range f.cgroups {
		id, known = o.charging.Roster.Lookup(s.id)
		if known {
			break
		}
	}
	return id
}

// otherTrace implements [host]. An agent that does not charge yet still keeps ids.
func (f *function) otherTrace(cgroup uint64, fields header.Fields) trace.ID {
	if caller := f.lookUp(cgroup).Caller; caller != nil {
		return caller.TraceOf(trace.ID{}, fields)
	}
	return trace.ID{}
}

// mayWait implements [host].
func (f *function) mayWait(cgroup uint64, id trace.ID) bool {
	if o := f.observer; !o.charges || !o.charging.Guard.HasStore() {
		return false
	}
	caller := f.lookUp(cgroup).Caller
	return caller != nil && caller.ArrivalMayWait(id)
}

// decide implements [host].
func (f *function) decide(cgroup uint64, a decide.Arrival) decide.Decision {
	if caller := f.identify(cgroup).Caller; caller != nil {
		return caller.Arrive(a)
	}
	return decide.Decision{Outcome: decide.Unmatched}
}

// decideLater implements [host].
func (f *function) decideLater(cgroup uint64, a decide.Arrival, then func(decide.Decision)) {
	o, caller := f.observer, f.identify(cgroup).Caller
	o.waits++
	o.errands.Go(func() {
		d := decide.Decision{Outcome: decide.Unmatched}
		if caller != nil {
			d = caller.Arrive(a)
		}
		o.mu.Lock()
		defer o.mu.Unlock()
		o.waits--
		then(d)
		o.outbox.SendRound()
		o.leaveRestToReader()
	})
}

// order implements [host].
func (f *function) order(flow loader.InboundFlow, order loader.Order) bool {
	return f.observer.kernel.SetOrder(flow, order)
}

// toFunction implements [host].
func (f *function) toFunction(netns uint64, s packet.Segment) {
	if sockets := f.observer.charging.Sockets(netns); sockets != nil {
		s.Way = packet.Way{Interface: loader.LoopbackIndex, Priority: loader.ReleasedPriority, SegmentSize: loopbackSegment}
		f.observer.outbox.For(f.number).Transmit(sockets, &s)
	}
}

// toClient implements [host].
func (f *function) toClient(netns uint64, s packet.Segment) {
	if sockets := f.observer.charging.Sockets(netns); sockets != nil {
		f.observer.outbox.For(f.number).Originate(sockets, &s)
	}
}
