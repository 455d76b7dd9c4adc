// Package e2e drives the real binary on the real kernel. It needs root, and no
// other program. See package rig.
package e2e

import (
	"context"
	"errors"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"egress-guard/tests/rig"
)

// The other tests compare the guard with what the rig's network does without it.
func TestTheRigWithoutAnAgent(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	remote := node.Remote()
	api := remote.Serve(80, nil)

	for _, f := range []*rig.Function{node.Function("/fn/a"), node.Container("/fn/b"), node.Network.Node().Container("/fn/c")} {
		rig.Equal(t, "IPv4 source", f.Get(api.URL, rig.Untraced).Body, f.Host.IP.String())
		rig.Equal(t, "IPv6 source", f.Get(api.URL6, rig.Untraced).Body, f.Host.IP6.String())
		for _, option := range []rig.DialOption{rig.FastOpen(), rig.MPTCP(), rig.Device("eth0"), rig.Source(f.Host.IP, 0)} {
			rig.Equal(t, "admitted", f.Admitted(1, api.URL, rig.Untraced, option), 1)
		}
		rig.Equal(t, "own server", f.Admitted(1, f.Serve(8080, nil).URL, rig.Untraced), 1)

		for address, want := range map[string]error{
			remote.Addr(81):                syscall.ECONNREFUSED,
			remote.Addr6(81):               syscall.ECONNREFUSED,
			rig.Addr(rig.Unreachable, 80):  syscall.EHOSTUNREACH,
			rig.Addr(rig.Unreachable6, 80): syscall.ENETUNREACH,
		} {
			if _, err := f.TryDial(rig.Context(t), "tcp", address); !errors.Is(err, want) {
				t.Errorf("connect to %s: got %v, want %v", address, err, want)
			}
		}
		for _, ip := range []netip.Addr{rig.Silent, rig.Silent6} {
			ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
			if _, err := f.TryDial(ctx, "tcp", rig.Addr(ip, 80)); !errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("connect to %s: got %v, want silence", ip, err)
			}
			cancel()
		}
	}
}
