package admin

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
)

// Listen listens on a socket in dir that only its owner can reach. It replaces
// another agent's in one step, and is not removed when closed.
func Listen(dir, name string) (*net.UnixListener, error) {
	fresh := name + ".new"
	_ = os.Remove(filepath.Join(dir, fresh)) // left by a crash
	var listener *net.UnixListener
	err := withAddress(dir, fresh, func(address string) (err error) {
		listener, err = net.ListenUnix("unix", &net.UnixAddr{Name: address})
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("listen on %s: %w", filepath.Join(dir, name), err)
	}
	listener.SetUnlinkOnClose(false)
	if err = os.Chmod(filepath.Join(dir, fresh), 0o600); err == nil {
		err = os.Rename(filepath.Join(dir, fresh), filepath.Join(dir, name))
	}
	if err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	return listener, nil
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
