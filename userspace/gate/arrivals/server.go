package arrivals

import (
	"cmp"
	"net/netip"

	"egress-guard/userspace/wire/hello"
)

// TLSServer returns whom the socket with this descriptor talks HTTPS to, or "" if it
// does not. A connection whose start was not seen is known by its peer's address alone.
func (o *Observer) TLSServer(fd int, peer netip.AddrPort) (name string, port uint16, err error) {
	dialogue, err := o.kernel.Dialogue(fd)
	presumed := !dialogue.Known && peer.Port() == httpsPort
	if err != nil || !dialogue.TLS && !presumed {
		return "", 0, err
	}
	name, port = hello.HostName(dialogue.ServerName), peer.Port()
	if dialogue.Tunnelled && name != "" {
		port = httpsPort
	}
	return cmp.Or(name, peer.Addr().String()), port, nil
}
