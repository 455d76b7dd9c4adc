package loader

import (
	"errors"
	"fmt"

	"github.com/cilium/ebpf"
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
	if err := a.objects.Dialogues.Lookup(int32(fd), &d); err != nil && !errors.Is(err, ebpf.ErrKeyNotExist) {
		return Dialogue{}, fmt.Errorf("look up a connection's server name: %w", err)
	}
	return Dialogue{
		Known: d.Speech != arrivalsSpeechSPEECH_UNKNOWN, TLS: d.Speech == arrivalsSpeechSPEECH_TLS,
		ServerName: string(d.Name[:min(int(d.NameLength), len(d.Name))]), Tunnelled: d.Tunnelled,
	}, nil
}
