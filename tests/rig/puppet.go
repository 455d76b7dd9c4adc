package rig

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// A puppet is the test binary run again inside a function's cgroup and network
// namespace. On each order it calls socket and connect or listen there, and
// passes the descriptor back without waiting for the handshake.
type puppet struct {
	process *Process
	mu      sync.Mutex
	conn    *net.UnixConn
}

const puppetName = "egress-guard-test-function"

func init() {
	if os.Args[0] == puppetName {
		obey(3)
		os.Exit(0)
	}
}

// order describes a socket.
type order struct {
	Addr, Source netip.AddrPort
	Listen, UDP  bool
	Protocol     int
	User         int
	Device       string
	Sockopts     [][3]int
}

// DialOption changes a socket before it connects.
type DialOption func(*order)

// Sockopt sets an integer socket option.
func Sockopt(level, name, value int) DialOption {
	return func(o *order) { o.Sockopts = append(o.Sockopts, [3]int{level, name, value}) }
}

// FastOpen puts the first write into the SYN, with no cookie needed.
func FastOpen() DialOption {
	return func(o *order) {
		Sockopt(unix.IPPROTO_TCP, unix.TCP_FASTOPEN_CONNECT, 1)(o)
		Sockopt(unix.IPPROTO_TCP, unix.TCP_FASTOPEN_NO_COOKIE, 1)(o)
	}
}

// MPTCP makes a Multipath TCP socket.
func MPTCP() DialOption { return func(o *order) { o.Protocol = unix.IPPROTO_MPTCP } }

// User makes the socket belong to a user, as a firewall sees it.
func User(uid int) DialOption { return func(o *order) { o.User = uid } }

// Device binds the socket to an interface.
func Device(name string) DialOption { return func(o *order) { o.Device = name } }

// Source binds the socket to an address, and to a port unless that is 0.
func Source(ip netip.Addr, port int) DialOption {
	return func(o *order) { o.Source = netip.AddrPortFrom(ip, uint16(port)) }
}

// Connect begins to connect as the function, and returns the socket at once.
func (f *Function) Connect(network, address string, options ...DialOption) (*os.File, error) {
	addr, err := netip.ParseAddrPort(address)
	if err != nil {
		return nil, fmt.Errorf("dial %s: %w", address, err)
	}
	o := order{Addr: addr, UDP: strings.HasPrefix(network, "udp")}
	for _, option := range options {
		option(&o)
	}
	return f.puppet.open(o)
}

func startPuppet(f *Function) *puppet {
	f.t.Helper()
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	Check(f.t, err)
	ours, theirs := os.NewFile(uintptr(fds[0]), "puppet"), os.NewFile(uintptr(fds[1]), "test")
	defer ours.Close()
	defer theirs.Close()
	conn, err := net.FileConn(ours)
	Check(f.t, err)
	p := &puppet{conn: conn.(*net.UnixConn)}
	p.process = f.Spawn(&exec.Cmd{Path: "/proc/self/exe", Args: []string{puppetName}, ExtraFiles: []*os.File{theirs}})
	f.t.Cleanup(p.stop)
	return p
}

func (p *puppet) stop() {
	p.process.Kill()
	_ = p.conn.Close()
}

func (p *puppet) open(o order) (*os.File, error) {
	message, err := json.Marshal(o)
	if err != nil {
		return nil, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if _, err := p.conn.Write(message); err != nil {
		return nil, fmt.Errorf("the function's process is gone: %w", err)
	}
	errno, control := make([]byte, 1), make([]byte, unix.CmsgSpace(4))
	_, size, _, _, err := p.conn.ReadMsgUnix(errno, control)
	if err != nil {
		return nil, fmt.Errorf("the function's process is gone: %w", err)
	}
	if errno[0] != 0 {
		return nil, fmt.Errorf("socket for %s: %w", o.Addr, unix.Errno(errno[0]))
	}
	messages, err := unix.ParseSocketControlMessage(control[:size])
	if err != nil || len(messages) == 0 {
		return nil, errors.Join(errors.New("no descriptor came back: raise ulimit -n"), err)
	}
	fds, err := unix.ParseUnixRights(&messages[0])
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fds[0]), o.Addr.String()), nil
}

// obey answers each order with an errno and, if that is 0, a descriptor.
func obey(test int) {
	message := make([]byte, 4096)
	for {
		size, err := unix.Read(test, message)
		if errors.Is(err, unix.EINTR) {
			continue
		}
		var o order
		if err != nil || json.Unmarshal(message[:size], &o) != nil {
			return
		}
		fd, err := o.socket()
		if err == nil {
			err = o.carryOut(fd)
		}
		var errno unix.Errno
		var rights []byte
		if !errors.As(err, &errno) {
			rights = unix.UnixRights(fd)
		}

		err = unix.Sendmsg(test, []byte{byte(errno)}, rights, nil, 0)
		_ = unix.Close(fd)
		if err != nil {
			return
		}
	}
}

func (o order) socket() (int, error) {
	family, kind := unix.AF_INET6, unix.SOCK_STREAM
	if o.Addr.Addr().Is4() {
		family = unix.AF_INET
	}
	if o.UDP {
		kind = unix.SOCK_DGRAM
	}
	// This changes only the thread, which does not change during init.
	if err := unix.Setfsuid(o.User); err != nil {
		return -1, err
	}
	defer unix.Setfsuid(0)
	return unix.Socket(family, kind|unix.SOCK_NONBLOCK, o.Protocol)
}

func (o order) carryOut(fd int) error {
	var errs []error
	for _, opt := range o.Sockopts {
		errs = append(errs, unix.SetsockoptInt(fd, opt[0], opt[1], opt[2]))
	}
	if o.Device != "" {
		errs = append(errs, unix.BindToDevice(fd, o.Device))
	}
	if o.Listen {
		return errors.Join(
			unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1),
			unix.Bind(fd, sockaddr(o.Addr)),
			unix.Listen(fd, unix.SOMAXCONN),
		)
	}
	if o.Source.IsValid() {
		errs = append(errs, unix.Bind(fd, sockaddr(o.Source)))
	}
	if err := errors.Join(errs...); err != nil {
		return err
	}
	if err := unix.Connect(fd, sockaddr(o.Addr)); !errors.Is(err, unix.EINPROGRESS) {
		return err
	}
	return nil
}

func sockaddr(addr netip.AddrPort) unix.Sockaddr {
	if addr.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: addr.Addr().As4(), Port: int(addr.Port())}
	}
	return &unix.SockaddrInet6{Addr: addr.Addr().As16(), Port: int(addr.Port())}
}

// awaitConnected returns what a blocking connect would have.
func awaitConnected(ctx context.Context, socket *os.File) error {
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { _ = socket.SetDeadline(time.Unix(1, 0)) })()
	var errno int
	var sockErr error
	if err := raw.Write(func(fd uintptr) bool {
		ready, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLOUT}}, 0)
		if err != nil || ready == 0 {
			return false
		}
		errno, sockErr = unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_ERROR)
		return true
	}); err != nil {
		return errors.Join(ctx.Err(), err)
	}
	if errno != 0 {
		return unix.Errno(errno)
	}
	return sockErr
}
