//go:build outside

package outside

import (
	"context"
	"crypto/tls"
	"io"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"egress-guard/tests/rig"
)

func TestABusyAgentIsNotAStalledOne(t *testing.T) {
	const clients, lasting = 200, 6 * time.Second // three times the stall timeout
	node := rig.NewNode(t)
	remote := node.Remote()
	api := remote.Serve(80, nil)
	silent := remote.ServeTCP(443, func(conn *net.TCPConn) { _, _ = io.Copy(io.Discard, conn) })
	inspection := node.Inspect("api.test")
	node.Policy("flood.yaml", rig.Policy("flood", "/fn/flood", "local: 0, global: 0", inspection.Line))
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", "local: 2, global: 2"))
	flooder, a := node.Container("/fn/flood"), node.Container("/fn/a")
	cmd := node.Command(append([]string{"run"}, inspection.Flags...)...)
	cmd.Env = append(cmd.Env, "GOMAXPROCS=1")
	agent := node.LaunchCommand(cmd)
	agent.AwaitReady()

	ctx, stop := context.WithTimeout(t.Context(), lasting)
	var flood sync.WaitGroup
	var connections atomic.Int64
	defer flood.Wait()
	defer stop()
	requests := strings.Repeat("GET /"+strings.Repeat("x", 4000)+" HTTP/1.1\r\nHost: api\r\n\r\n", 50)
	for i := range clients {
		address := []string{api.Addr, silent}[i%2]
		flood.Go(func() {
			for ctx.Err() == nil {
				conn, err := flooder.TryDial(ctx, "tcp", address)
				if err != nil {
					continue
				}
				connections.Add(1)
				_ = conn.SetDeadline(time.Now().Add(time.Second))
				if address == silent {
					_ = tls.Client(conn, &tls.Config{ServerName: "api.test"}).Handshake()
				} else if _, err := io.WriteString(conn, requests); err == nil {
					_, _ = conn.Read(make([]byte, 1))
				}
				conn.Close()
			}
		})
	}
	for ctx.Err() == nil {
		rig.Equal(t, "admitted of 3", a.Admitted(3, api.URL, rig.NewTrace()), 2)
	}
	flood.Wait()

	if connections.Load() < clients {
		t.Errorf("%d connections are no flood", connections.Load())
	}
	rig.Equal(t, "stalls", agent.Metric("egress_guard_stalls_total"), 0)
	rig.Equal(t, "requests upstream", api.Requests(), agent.Requests("a", "allowed"))
}
