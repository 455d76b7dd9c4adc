package gate

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"egress-guard/loader"
	"egress-guard/userspace/linux/netns"
)

const keepAliveProbes = 9

// port is the agent's sockets for one address family in one namespace.
type port struct {
	ns        *netns.Namespace
	hooks     *loader.Hooks
	keepAlive time.Duration

	listener   *net.TCPListener
	listenerFD int
	raw        *os.File // sends IP packets as they are, marked

	mu       sync.Mutex
	expected map[loader.Tuple]*hold
}

type option struct{ level, name, value int }

func setOptions(fd int, options ...option) error {
	for _, o := range options {
		if err := unix.SetsockoptInt(fd, o.level, o.name, o.value); err != nil {
			return os.NewSyscallError("setsockopt", err)
		}
	}
	return nil
}

// control runs set on a socket that package net has just made.
func control(c syscall.RawConn, set func(fd int) error) (err error) {
	if failed := c.Control(func(fd uintptr) { err = set(int(fd)) }); failed != nil {
		return failed
	}
	return err
}

func (p *port) keepAliveOptions() []option {
	seconds := int(p.keepAlive / time.Second)
	return []option{
		{unix.SOL_SOCKET, unix.SO_KEEPALIVE, 1},
		{unix.SOL_TCP, unix.TCP_KEEPIDLE, seconds},
		{unix.SOL_TCP, unix.TCP_KEEPINTVL, seconds},
		{unix.SOL_TCP, unix.TCP_KEEPCNT, keepAliveProbes},
	}
}

func openPort(ns *netns.Namespace, hooks *loader.Hooks, ipv6 bool, mark uint32, keepAlive time.Duration) (*port, error) {
	p := &port{ns: ns, hooks: hooks, keepAlive: keepAlive, expected: map[loader.Tuple]*hold{}}
	family, network, address, transparent := unix.AF_INET, "tcp4", "127.0.0.1:0", option{unix.SOL_IP, unix.IP_TRANSPARENT, 1}
	if ipv6 {
		family, network, address, transparent = unix.AF_INET6, "tcp6", "[::1]:0", option{unix.SOL_IPV6, unix.IPV6_TRANSPARENT, 1}
	}
	// Accepted sockets inherit these options.
	config := net.ListenConfig{KeepAlive: -1, Control: func(_, _ string, c syscall.RawConn) error {
		return control(c, func(fd int) error {
			p.listenerFD = fd
			// This leg never leaves the host, where pacing, as in BBR, only costs timers.
			_ = unix.SetsockoptString(fd, unix.SOL_TCP, unix.TCP_CONGESTION, "reno")
			// If the agent dies, a cut response must not look complete.
			reset := unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
			return errors.Join(reset, setOptions(fd, append(p.keepAliveOptions(), transparent)...))
		})
	}}
	config.SetMultipathTCP(false) // a sockmap takes no MPTCP socket

	err := ns.Do(func() error {
		fd, err := unix.Socket(family, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, unix.IPPROTO_RAW)
		if err != nil {
			return fmt.Errorf("open a raw socket: %w", err)
		}
		p.raw = os.NewFile(uintptr(fd), "raw")
		if err := setOptions(fd, option{unix.SOL_SOCKET, unix.SO_MARK, int(mark)}); err != nil {
			return err
		}
		listener, err := config.Listen(context.Background(), network, address)
		if err == nil {
			p.listener = listener.(*net.TCPListener)
		}
		return err
	})
	if err != nil {
		_ = p.raw.Close()
		return nil, err
	}
	go p.accept()
	return p, nil
}

func (p *port) close() {
	p.mu.Lock() // so that no Expect names a descriptor that is someone else's by now
	defer p.mu.Unlock()
	p.listenerFD = -1
	_ = p.listener.Close()
	_ = p.raw.Close()
}

// dial connects to where the function dialled, as its socket would have.
func (p *port) dial(ctx context.Context, syn *loader.SYN) (*net.TCPConn, error) {
	if syn.Dialled.Dst == p.listener.Addr().(*net.TCPAddr).AddrPort() {
		return nil, unix.ECONNREFUSED
	}
	network, tos := "tcp4", option{unix.SOL_IP, unix.IP_TOS, syn.TOS}
	if syn.Dialled.Dst.Addr().Is6() {
		network, tos = "tcp6", option{unix.SOL_IPV6, unix.IPV6_TCLASS, syn.TOS}
	}
	options := append(p.keepAliveOptions(), option{unix.SOL_IP, unix.IP_BIND_ADDRESS_NO_PORT, 1})
	for _, o := range []option{tos, {unix.SOL_SOCKET, unix.SO_MARK, syn.Mark}, {unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, syn.BoundInterface}} {
		if o.value != 0 {
			options = append(options, o)
		}
	}

	leave, err := p.ns.Enter()
	if err != nil {
		return nil, err
	}
	defer leave()
	dialer := net.Dialer{KeepAlive: -1, Control: func(_, _ string, c syscall.RawConn) error {
		leave() // the socket exists, and the wait must not occupy a thread
		return control(c, func(fd int) error { return setOptions(fd, options...) })
	}}
	dialer.SetMultipathTCP(false)
	return dialer.DialTCP(ctx, network, netip.AddrPortFrom(syn.Dialled.Src.Addr(), 0), syn.Dialled.Dst)
}

// handshake replays the SYN to the listener, and returns the connection that
// comes of it, or nil if the sender has gone.
func (p *port) handshake(ctx context.Context, h *hold) (client *net.TCPConn, err error) {
	if err := p.expect(h); err != nil {
		return nil, err
	}
	defer func() {
		p.unexpect(h)
		if client == nil && len(h.accepted) > 0 { // at the last moment
			client, err = <-h.accepted, nil
		}
	}()
	timeout := time.NewTimer(handshakeTimeout)
	defer timeout.Stop()
	// A handshake on lo takes microseconds, unless its packets are dropped.
	defer time.AfterFunc(retransmitTimeout/2, p.hooks.Suspect).Stop()

	syn := h.syn
	if len(h.again) > 0 {
		syn = <-h.again // its timestamp gives the sender a true round trip
	}
	for {
		if ctx.Err() != nil {
			return nil, nil
		}
		if err := p.send(replay(syn), syn.Wire.Dst.Addr()); err != nil {
			return nil, err
		}
		select {
		case client = <-h.accepted:
			return client, nil
		case syn = <-h.again:
			timeout.Reset(handshakeTimeout)
		case <-ctx.Done():
		case <-timeout.C:
			return nil, nil
		}
	}
}

func (p *port) expect(h *hold) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.hooks.Expect(h.syn.Wire, p.listenerFD); err != nil {
		return fmt.Errorf("expect a connection: %w", err)
	}
	if stale := p.expected[h.syn.Wire]; stale != nil {
		stale.cancel() // its socket is gone, or the port would not be in use again
	}
	p.expected[h.syn.Wire] = h
	return nil
}

func (p *port) unexpect(h *hold) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.expected[h.syn.Wire] == h {
		p.forget(h.syn.Wire)
	}
}

func (p *port) forget(wire loader.Tuple) {
	delete(p.expected, wire)
	p.hooks.Unexpect(wire)
}

func (p *port) accept() {
	for {
		conn, err := p.listener.AcceptTCP()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil { // out of descriptors: the connection waits in the backlog
			time.Sleep(10 * time.Millisecond)
			continue
		}
		if !p.deliver(conn) {
			_ = conn.Close() // someone has dialled the listener itself
		}
	}
}

func (p *port) deliver(conn *net.TCPConn) bool {
	remote, _ := conn.RemoteAddr().(*net.TCPAddr)
	local, _ := conn.LocalAddr().(*net.TCPAddr)
	wire := loader.Tuple{Src: remote.AddrPort(), Dst: local.AddrPort()}

	p.mu.Lock()
	defer p.mu.Unlock()
	h := p.expected[wire]
	if h != nil {
		p.forget(wire)
		h.accepted <- conn
	}
	return h != nil
}

// send puts a packet on lo, whatever its destination.
func (p *port) send(packet []byte, dst netip.Addr) error {
	var to unix.Sockaddr = &unix.SockaddrInet6{Addr: dst.As16()}
	if dst.Is4() {
		to = &unix.SockaddrInet4{Addr: dst.As4()}
	}
	raw, err := p.raw.SyscallConn()
	if err != nil {
		return err
	}
	return control(raw, func(fd int) error { return os.NewSyscallError("sendto", unix.Sendto(fd, packet, 0, to)) })
}
