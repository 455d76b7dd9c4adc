package loader

import (
	"fmt"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

// A Dialogue is what the kernel has seen of a connection that a function has made.
type Dialogue struct {
	// Known is false if the connection is older than the programs, and has not
	// shown since what it speaks.
	Known bool
	TLS   bool
	// ServerName is empty if the ClientHello had none, or was not seen.
	ServerName string
	// Tunnelled says that the TLS runs through a proxy.
	Tunnelled bool
}

// Dialogue returns what is known of the socket with this descriptor.
func (a *Arrivals) Dialogue(fd int) (Dialogue, error) {
	var d arrivalsDialogue
	flow, err := a.flowOf(fd)
	if err == nil && flow.Speech == arrivalsSpeechSPEECH_TLS {
		err = a.objects.Dialogues.Lookup(int32(fd), &d)
	}
	if ignore(err, ebpf.ErrKeyNotExist) != nil {
		return Dialogue{}, fmt.Errorf("look up a connection's server name: %w", err)
	}
	return Dialogue{
		Known: flow.Speech != arrivalsSpeechSPEECH_UNKNOWN, TLS: flow.Speech == arrivalsSpeechSPEECH_TLS,
		ServerName: string(d.Name[:min(int(d.NameLength), len(d.Name))]), Tunnelled: d.Tunnelled,
	}, nil
}

// flowOf does what flow_of does in bpf/flow.h.
func (a *Arrivals) flowOf(fd int) (flow arrivalsFlow, _ error) {
	socket, err := unix.GetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_COOKIE)
	if err != nil {
		return flow, err
	}
	var seat arrivalsSeat
	if err := a.objects.Seats.Lookup(uint32(socket%uint64(a.objects.Seats.MaxEntries())), &seat); err != nil || seat.Holder == socket {
		return seat.Flow, err
	}
	err = a.objects.Sockets.Lookup(int32(fd), &flow)
	return flow, err
}
