//go:build outside

package outside

import (
	"crypto/tls"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"egress-guard/tests/rig"
)

// What one release stores, every later one must read. Never rewrite the fixture.
func TestOrdersOfVersion1AreRead(t *testing.T) {
	t.Parallel()
	book, err := os.ReadFile("testdata/orders-v1.json")
	rig.Check(t, err)
	for _, place := range []string{"state directory", "store"} {
		t.Run(place, func(t *testing.T) {
			t.Parallel()
			node := rig.NewNode(t)
			api := node.Remote().Serve(80, nil)
			for _, name := range []string{"ended", "endless", "timed", "free"} {
				node.Policy(name+".yaml", rig.Policy(name, "/fn/"+name, "local: 9, global: 9"))
			}
			if place == "store" {
				r := startRedis(t, node.Remote(), 6379)
				r.do("HSET", "egress-guard:v1:orders", "book", string(book))
				agent := node.Start("--store", r.url())
				for _, line := range []string{`"counts reset" function=free`, `"counts reset" trace_id=4bf92f35`, `blocked" function=timed`} {
					agent.AwaitOutput(line)
				}
			} else {
				rig.Check(t, os.MkdirAll(node.StateDir, 0o700))
				rig.Check(t, os.WriteFile(filepath.Join(node.StateDir, "orders.json"), book, 0o600))
				node.Start()
			}
			for name, want := range map[string]int{"ended": 1, "endless": 0, "timed": 0, "free": 1} {
				rig.Equal(t, "calls of "+name, node.Function("/fn/"+name).Admitted(1, api.URL, rig.NewTrace()), want)
			}
			wantText(t, node.CLI("status"), "until 2200-01-01T00:00:00Z")
		})
	}
}

func TestAResetReachesCountsThatNoNodeRemembers(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	r, api := startRedis(t, node.Remote(), 6379), node.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", "local: 2, global: 3"))
	start := func() *rig.Agent {
		agent := node.Start("--store", r.url(), "--store-timeout", patientTimeout.String())
		agent.AwaitMetric(1, "egress_guard_store_up")
		return agent
	}
	function, loop, agent := node.Function("/fn/a"), rig.NewTrace(), start()
	spend := func() [2]int {
		return [2]int{function.Admitted(4, api.URL, loop), function.Admitted(4, api.URL, rig.Untraced)}
	}
	rig.Equal(t, "traced and untraced calls", spend(), [2]int{2, 3})

	agent.Kill()
	start()
	node.CLI("reset", "a")
	node.CLI("reset", string(loop))
	rig.Equal(t, "calls after the resets", spend(), [2]int{2, 3})
}

func TestABlockOfOneValueLetsTheOthersGoOn(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	node.Policy("host.yaml", "key: host\ncgroup: /fn/host\n"+
		"rules: [{matches: '//[^/]+/(?P<name>[^/]*)', ttl: 3600, budget: {local: 9, global: 2}, per: {group: name}}]")
	api, host := node.Remote().Serve(80, nil), node.Function("/fn/host")
	agent := node.Start()
	calls := func() [2]int {
		return [2]int{host.Admitted(3, api.URL+"/loop", rig.Untraced), host.Admitted(3, api.URL+"/other", rig.Untraced)}
	}
	rig.Equal(t, "calls of each value", calls(), [2]int{2, 2})
	shared := host.Open(strings.TrimPrefix(api.URL, "http://"))
	rig.Equal(t, "status", shared.Get("/other", rig.NewTrace()).Status, 200)

	wantText(t, node.CLI("__complete", "block", "host/"), "host/loop\n")
	wantText(t, node.CLI("block", "host/lop"), `no recent call with the value "lop"`)
	node.CLI("unblock", "host/lop")
	rig.Equal(t, "a known value gets a warning", strings.Contains(node.CLI("block", "host/loop"), "!"), false)

	rig.Equal(t, "another value, on the open connection", shared.Get("/other", rig.NewTrace()).Status, 200)
	refusal := rig.Refused(t, shared.Get("/loop", rig.NewTrace()))
	rig.Equal(t, "the refusal", refusal.Function+" "+refusal.Budget, "host/loop blocked")
	rig.Equal(t, "the metric", agent.Metric("egress_guard_blocked", "function=host"), 1)
	wantText(t, node.CLI("top", "--interval", "100ms"), "BLOCKED", "host/loop")

	node.CLI("reset", "host/loop")
	node.CLI("unblock", "host/loop")
	rig.Equal(t, "calls of each value after the fix", calls(), [2]int{2, 0})
}

func TestABlockResetsNewConnectionsThatAreNotHTTP(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", "local: 9, global: 9", "skip: {ports: [7001]}"))
	var delivered atomic.Int64
	echo := func(conn *net.TCPConn) { _, _ = io.Copy(conn, conn) }
	count := func(conn *net.TCPConn) {
		n, _ := io.CopyN(io.Discard, conn, 1)
		delivered.Add(n)
	}
	remote, function := node.Remote(), node.Function("/fn/a")
	queue, skipped := remote.ServeTCP(7000, count), remote.ServeTCP(7001, echo)
	database := remote.ServeTCP(7002, func(conn *net.TCPConn) { _, _ = conn.Write([]byte{9}); count(conn) })
	node.Start()
	dial := func(address string) net.Conn {
		conn := function.Dial(address)
		rig.Check(t, conn.SetDeadline(time.Now().Add(rig.Patience)))
		return conn
	}
	talk := func(conn net.Conn) error {
		if _, err := conn.Write([]byte{0, 1, 2, 3}); err != nil {
			return err
		}
		_, err := conn.Read(make([]byte, 1))
		return err
	}
	wantReset := func(what string, err error) {
		t.Helper()
		if !errors.Is(err, syscall.ECONNRESET) {
			t.Errorf("%s: want a reset, got %v", what, err)
		}
	}

	node.CLI("block", "a")
	wantReset("the client speaks first", talk(dial(queue)))
	greeted := dial(database)
	_, err := greeted.Read(make([]byte, 1))
	rig.Check(t, err)
	wantReset("the server speaks first", talk(greeted))
	wantReset("TLS for another protocol", tls.Client(dial(queue), &tls.Config{ServerName: "db.test", NextProtos: []string{"postgresql"}}).Handshake())
	rig.Equal(t, "bytes that reached the servers", delivered.Load(), 0)
	rig.Check(t, talk(dial(skipped)))

	// The agent has to stand in this one, since its first bytes could begin a request.
	relayed := dial(remote.ServeTCP(7003, echo))
	_, err = relayed.Write([]byte("GE"))
	rig.Check(t, err)
	_, err = io.ReadFull(relayed, make([]byte, 2))
	rig.Check(t, err)
	wantReset("a relayed connection", talk(relayed))

	node.CLI("unblock", "a")
	rig.Check(t, talk(dial(remote.ServeTCP(7004, echo))))
}
