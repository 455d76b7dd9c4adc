package arrivals

import (
	"cmp"
	"net/netip"

	"egress-guard/userspace/wire/hello"
)

// TLSServer returns whom the socket with this descriptor talks HTTPS to, or "" if it
// does not. That is not known of a connection whose start was not seen.
func (o *Observer) TLSServer(fd int, peer netip.AddrPort) (name string, port uint16, known bool, err error) {
	dialogue, err := o.kernel.Dialogue(fd)
	if err != nil || !dialogue.TLS {
		return "", 0, dialogue.Known, err
	}
	name, port = hello.HostName(dialogue.ServerName), peer.Port()
	if dialogue.Tunnelled && name != "" {
		port = httpsPort
	}
	return cmp.Or(name, peer.Addr().String()), port, true, nil
}
