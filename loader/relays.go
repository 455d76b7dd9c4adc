package loader

import (
	"errors"
	"fmt"
	"sync/atomic"
	"unsafe"

	"github.com/cilium/ebpf"

	"egress-guard/userspace/wire/packet"
)

// MaxRelays is how many relays may be open. The kernel's maps have room for these,
// and for those that are closing.
const MaxRelays = 32768

// Relay is a connection that an agent has taken over, as TC has to know it.
type Relay struct {
	Socket, Netns uint64 // the cookies of the function's socket and namespace
	// Dialled and Wire are the function's tuple before and after the namespace's NAT.
	Dialled, Wire Tuple
	// Client and Upstream are the made-up tuples of the agent's sockets that face
	// the function and the server.
	Client, Upstream Tuple

	// Way and Link are those of the function's packets.
	Way  packet.Way
	Link []byte
}

// ends returns each tuple that the relay's packets may have. A real end's may come
// with or without NAT, as connection tracking stops translating what it finds out
// of its window.
func (r *Relay) ends() map[gateEndKey]gateSender {
	ends := make(map[gateEndKey]gateSender, 6)
	for tuple, sender := range map[Tuple]gateSender{
		r.Client: gateSenderSENDER_CLIENT, r.Upstream: gateSenderSENDER_UPSTREAM,
		r.Wire: gateSenderSENDER_FUNCTION, r.Wire.Reversed(): gateSenderSENDER_SERVER,
		r.Dialled: gateSenderSENDER_FUNCTION, r.Dialled.Reversed(): gateSenderSENDER_SERVER,
	} {
		ends[gateEndKey{Netns: r.Netns, Tuple: toTuple(tuple)}] = sender
	}
	return ends
}

// HasRelay reports whether packets with a tuple belong to a relay, which may have closed.
func (d *Datapath) HasRelay(netns uint64, tuple Tuple) bool {
	key, end := gateEndKey{Netns: netns, Tuple: toTuple(tuple)}, gateEnd{}
	return d.objects.Ends.Lookup(unsafe.Pointer(&key), unsafe.Pointer(&end)) == nil
}

// AddRelay brings the server's packets to the upstream socket from now on. The
// function's follow once its slot is Relayed. After an error too, RemoveRelay undoes it.
func (d *Datapath) AddRelay(r *Relay) error {
	value := gateRelay{
		Netns: r.Netns, Dialled: toTuple(r.Dialled), Wire: toTuple(r.Wire), Client: toTuple(r.Client), Upstream: toTuple(r.Upstream),
		Ifindex: uint32(r.Way.Interface), Mark: r.Way.Mark, Priority: r.Way.Priority,
	}
	if len(r.Link) > 0 {
		value.Link.H_dest, value.Link.H_source = [6]byte(r.Link), [6]byte(r.Link[6:])
	}

	d.relaying.Lock()
	defer d.relaying.Unlock()
	for key, sender := range r.ends() {
		end := gateEnd{Socket: r.Socket, Sender: sender}
		if err := d.objects.Ends.Put(unsafe.Pointer(&key), unsafe.Pointer(&end)); err != nil {
			return fmt.Errorf("add a relay: %w", err)
		}
	}
	// The count goes up first. If the agent dies in between it is too high, which does no
	// harm.
	atomic.AddUint32(&d.globals.Relays, 1)
	if err := d.objects.Relays.Put(unsafe.Pointer(&r.Socket), unsafe.Pointer(&value)); err != nil {
		atomic.AddUint32(&d.globals.Relays, ^uint32(0))
		return fmt.Errorf("add a relay: %w", err)
	}
	return nil
}

// RemoveRelay ends a relay whose sockets have nothing more to send or receive.
func (d *Datapath) RemoveRelay(r *Relay) error {
	d.relaying.Lock()
	defer d.relaying.Unlock()
	var errs []error
	for key := range r.ends() {
		// A later connection may have the tuple by now.
		var end gateEnd
		if d.objects.Ends.Lookup(unsafe.Pointer(&key), unsafe.Pointer(&end)) == nil && end.Socket == r.Socket {
			errs = append(errs, ignore(d.objects.Ends.Delete(unsafe.Pointer(&key)), ebpf.ErrKeyNotExist))
		}
	}
	err := d.objects.Relays.Delete(unsafe.Pointer(&r.Socket))
	if err == nil {
		atomic.AddUint32(&d.globals.Relays, ^uint32(0))
	}
	return errors.Join(append(errs, ignore(err, ebpf.ErrKeyNotExist))...)
}

// Relays returns the relays of all agents, dead ones included, without their ways.
func (d *Datapath) Relays() ([]*Relay, error) {
	d.relaying.Lock() // a deletion would start the listing anew
	defer d.relaying.Unlock()
	var (
		relays []*Relay
		socket uint64
		value  gateRelay
	)
	entries := d.objects.Relays.Iterate()
	for entries.Next(&socket, &value) {
		relays = append(relays, &Relay{
			Socket: socket, Netns: value.Netns, Dialled: fromTuple(value.Dialled), Wire: fromTuple(value.Wire),
			Client: fromTuple(value.Client), Upstream: fromTuple(value.Upstream),
		})
	}
	return relays, entries.Err()
}
