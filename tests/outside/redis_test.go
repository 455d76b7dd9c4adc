//go:build outside

package outside

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/valkey-io/valkey-go"

	"egress-guard/tests/rig"
	"egress-guard/userspace/limiter"
	"egress-guard/userspace/limiter/store"
)

// A redis is a real redis-server on a host of the test's own.
type redis struct {
	*rig.Process
	t    testing.TB
	host *rig.Host
	port int
	args []string
}

// startRedis starts a server that saves nothing. settings are lines of its
// configuration file, which makes it a Sentinel if they start with that word.
func startRedis(t testing.TB, host *rig.Host, port int, settings ...string) *redis {
	t.Helper()
	dir := t.TempDir()
	config := filepath.Join(dir, "redis.conf")
	text := fmt.Sprintf("port %d\ndir %q\nprotected-mode no\n%s\n", port, dir, strings.Join(settings, "\n"))
	r := &redis{t: t, host: host, port: port, args: []string{config, "--save", "", "--repl-diskless-sync-delay", "0"}}
	if strings.Contains(text, "\nsentinel ") {
		r.args = []string{config, "--sentinel"}
	}
	rig.Check(t, os.WriteFile(config, []byte(text), 0o600))
	r.start()
	return r
}

// start starts the server, empty; again, if it was killed.
func (r *redis) start() {
	r.t.Helper()
	r.Process = r.host.Spawn(exec.Command("redis-server", r.args...))
	rig.Eventually(r.t, "redis-server listens", func() bool {
		conn, err := r.host.DialContext(r.t.Context(), "tcp", r.addr())
		return err == nil && conn.Close() == nil
	})
}

func (r *redis) addr() string { return r.host.Addr(r.port) }
func (r *redis) url() string  { return "redis://" + r.addr() }

// do runs one command, which must succeed, on a connection of its own.
func (r *redis) do(command ...string) valkey.ValkeyMessage {
	r.t.Helper()
	client, err := valkey.NewClient(valkey.ClientOption{
		InitAddress: []string{r.addr()}, ForceSingleClient: true, DisableCache: true,
		DialCtxFn: func(ctx context.Context, address string, _ *net.Dialer, _ *tls.Config) (net.Conn, error) {
			return r.host.DialContext(ctx, "tcp", address)
		},
	})
	rig.Check(r.t, err)
	defer client.Close()
	reply, err := client.Do(rig.Context(r.t), client.B().Arbitrary(command[0]).Args(command[1:]...).Build()).ToMessage()
	rig.Check(r.t, err)
	return reply
}

func (r *redis) text(command ...string) string {
	r.t.Helper()
	reply := r.do(command...)
	text, err := reply.ToString()
	rig.Check(r.t, err)
	return text
}

// info returns a number from INFO.
func (r *redis) info(name string) float64 {
	r.t.Helper()
	match := regexp.MustCompile(`(?m)^` + name + `:([\d.]+)`).FindStringSubmatch(r.text("INFO"))
	if match == nil {
		r.t.Fatalf("INFO has no %s", name)
	}
	n, err := strconv.ParseFloat(match[1], 64)
	rig.Check(r.t, err)
	return n
}

// startRedisCluster starts three masters, with a third of the slots each.
func startRedisCluster(t testing.TB, host *rig.Host) []*redis {
	t.Helper()
	var masters []*redis
	for i, slots := range [][2]string{{"0", "5460"}, {"5461", "10922"}, {"10923", "16383"}} {
		r := startRedis(t, host, 7000+i, "cluster-enabled yes", "cluster-require-full-coverage no")
		r.do("CLUSTER", "SET-CONFIG-EPOCH", strconv.Itoa(i+1))
		r.do("CLUSTER", "ADDSLOTSRANGE", slots[0], slots[1])
		for _, peer := range masters {
			r.do("CLUSTER", "MEET", host.IP.String(), strconv.Itoa(peer.port))
		}
		masters = append(masters, r)
	}
	for _, r := range masters {
		rig.Eventually(t, "the Cluster forms", func() bool {
			info := r.text("CLUSTER", "INFO")
			return strings.Contains(info, "cluster_state:ok") && strings.Contains(info, "cluster_slots_ok:16384")
		})
	}
	return masters
}

// startShardedRedis starts a server that, like some managed ones, does not show
// itself as a Cluster and yet answers CROSSSLOT.
func startShardedRedis(t testing.TB, host *rig.Host) *redis {
	t.Helper()
	r := startRedis(t, host, 6379, "cluster-enabled yes")
	r.do("CLUSTER", "ADDSLOTSRANGE", "0", "16383")
	rig.Eventually(t, "the slots are served", func() bool { return strings.Contains(r.text("CLUSTER", "INFO"), "cluster_state:ok") })
	r.do("ACL", "SETUSER", "default", "-cluster")
	return r
}

// patientTimeout is a deadline that a busy test machine cannot miss.
const patientTimeout = 30 * time.Second

// openStore opens a store from host, in front of a table of its own, as one
// node would.
func openStore(t testing.TB, host *rig.Host, options store.Options) *store.Store {
	t.Helper()
	options.Dial = host.DialContext
	if options.Timeout == 0 {
		options.Timeout = patientTimeout
	}
	s, err := store.Open(limiter.NewTable(limiter.DefaultMaxTraces), options)
	rig.Check(t, err)
	t.Cleanup(s.Close)
	return s
}
