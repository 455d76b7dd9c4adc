package e2e

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/vishvananda/netlink"

	"egress-guard/tests/rig"
)

func wantDialError(t *testing.T, f *rig.Function, address string, want error) {
	t.Helper()
	conn, err := f.TryDial(rig.Context(t), "tcp", address)
	if err == nil {
		conn.Close()
	}
	if !errors.Is(err, want) {
		t.Errorf("connect to %s: got %v, want %v", address, err, want)
	}
}

// connecting returns how many of the host's sockets wait for a SYN-ACK.
func connecting(host *rig.Host) int { return len(host.Sockets(netlink.TCP_SYN_SENT)) }

func TestAnUnreachableHostFailsAsItWouldUnguarded(t *testing.T) {
	t.Parallel()
	for ip, want := range map[netip.Addr]error{rig.Unreachable: syscall.EHOSTUNREACH, rig.Unreachable6: syscall.ENETUNREACH} {
		t.Run(ip.String(), func(t *testing.T) {
			node := rig.NewNode(t)
			node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
			node.Start()
			wantDialError(t, node.Container("/fn/a"), rig.Addr(ip, 80), want)
		})
	}
}

func TestRetransmittedSYNsMakeOneConnection(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	remote := node.Remote()
	var accepted atomic.Int32
	address := remote.ServeTCP(80, func(conn *net.TCPConn) {
		accepted.Add(1)
		io.WriteString(conn, "hello")
	})
	addChain(t, remote, filterInput, slices.Concat(nftToPort(80), nftDrop))
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	node.Start()
	a := node.Container("/fn/a")

	socket, err := a.Connect("tcp", address)
	rig.Check(t, err)
	defer socket.Close()
	rig.Eventually(t, "the client has tried again", func() bool { return a.Host.TCPCounter("TCPTimeouts") >= 1 })
	rig.Await(t, "sockets connecting", func() int { return connecting(a.Host) }, 1)
	firewall, err := nftables.New(nftables.WithNetNSFd(remote.FD()))
	rig.Check(t, err)
	firewall.FlushRuleset()
	rig.Check(t, firewall.Flush())

	rig.Check(t, socket.SetDeadline(time.Now().Add(rig.Patience)))
	greeting, err := io.ReadAll(socket)
	rig.Check(t, err)
	rig.Equal(t, "greeting", string(greeting), "hello")
	rig.Equal(t, "connections upstream", accepted.Load(), 1)
}

func TestQUICIsRefusedAndOtherUDPPasses(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	remote := node.Remote()
	servers := map[int]*net.UDPConn{443: remote.ListenUDP(443), 8125: remote.ListenUDP(8125)}
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	node.Policy("b.yaml", rig.Policy("b", "/fn/b", twoEach, "skip: {ports: [443]}"))
	agent := node.Start()
	a, skipping, other := node.Container("/fn/a"), node.Container("/fn/b"), node.Function("/other")

	send := func(f *rig.Function, address, text string) error {
		conn, err := f.TryDial(rig.Context(t), "udp", address)
		if err != nil {
			return err
		}
		defer conn.Close()
		_, err = io.WriteString(conn, text)
		return err
	}
	for _, ip := range []netip.Addr{remote.IP, remote.IP6} {
		if send(a, rig.Addr(ip, 443), "quic") == nil {
			t.Errorf("a datagram to port 443 of %s was sent without an error", ip)
		}
		for f, port := range map[*rig.Function]int{a: 8125, skipping: 443, other: 443} {
			// A new link may lose datagrams while it looks for its neighbours.
			text := fmt.Sprintf("%p to %s", f, ip)
			rig.Eventually(t, "a datagram arrives", func() bool {
				rig.Check(t, send(f, rig.Addr(ip, port), text))
				rig.Check(t, servers[port].SetDeadline(time.Now().Add(time.Second)))
				for got := make([]byte, 100); ; {
					n, err := servers[port].Read(got)
					if err != nil {
						return false
					}
					if string(got[:n]) == text {
						return true
					}
					if string(got[:n]) == "quic" {
						t.Error("the refused datagram arrived")
					}
				}
			})
		}
	}
	rig.Equal(t, "refusals counted", agent.Metric("egress_guard_kernel_decisions_total", "function=a", "decision=quic_refused"), 2)
}
