package admin

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
)

// A Listener listens on a socket that only its owner can reach.
type Listener struct {
	*net.UnixListener
	path      string
	published bool
}

const draftSuffix = ".new"

// Listen makes a socket in dir that nobody finds until it is published. So an agent
// learns whether it can have one, while its predecessor's is still in use.
func Listen(dir, name string) (*Listener, error) {
	l := &Listener{path: filepath.Join(dir, name)}
	_ = os.Remove(l.path + draftSuffix) // left by a crash
	err := withAddress(dir, name+draftSuffix, func(address string) (err error) {
		l.UnixListener, err = net.ListenUnix("unix", &net.UnixAddr{Name: address})
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("listen on %s: %w", l.path, err)
	}
	l.SetUnlinkOnClose(false)
	if err := os.Chmod(l.path+draftSuffix, 0o600); err != nil {
		l.Discard()
		return nil, err
	}
	return l, nil
}

// Publish replaces another agent's socket in one step. It is not removed when closed.
func (l *Listener) Publish() error {
	l.published = true
	return os.Rename(l.path+draftSuffix, l.path)
}

// Discard closes and removes the socket, unless Publish has been called.
func (l *Listener) Discard() {
	if !l.published {
		_ = l.Close()
		_ = os.Remove(l.path + draftSuffix)
	}
}

// Dial connects to a socket of Listen's.
func Dial(ctx context.Context, dir, name string) (conn *net.UnixConn, err error) {
	err = withAddress(dir, name, func(address string) (err error) {
		conn, err = new(net.Dialer).DialUnix(ctx, "unix", nil, &net.UnixAddr{Name: address})
		return err
	})
	return conn, err
}

// withAddress gives use an address that fits a socket's 108 bytes however long dir is.
func withAddress(dir, name string, use func(address string) error) error {
	d, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer d.Close()
	return use(fmt.Sprintf("/proc/self/fd/%d/%s", d.Fd(), name))
}
