//go:build outside

package outside

import (
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"egress-guard/tests/rig"
	"egress-guard/userspace/limiter"
	lt "egress-guard/userspace/limiter/limitertest"
	"egress-guard/userspace/limiter/store"
)

// storeNodes deals charges to several nodes in turn, so that only a count
// that they really share can hold.
type storeNodes struct {
	stores []*store.Store
	turn   atomic.Uint64
}

func openStores(t testing.TB, host *rig.Host, options store.Options) *storeNodes {
	return &storeNodes{stores: []*store.Store{openStore(t, host, options), openStore(t, host, options), openStore(t, host, options)}}
}

func (n *storeNodes) Charge(c limiter.Charge) limiter.Verdict {
	return n.stores[n.turn.Add(1)%uint64(len(n.stores))].Charge(c)
}

// sharing reports whether the nodes admit one budget of a new trace between them.
func (n *storeNodes) sharing() bool {
	return lt.Admitted(n, 12, lt.Charge(lt.NewTrace, lt.Local(4))) == 4
}

func (n *storeNodes) up() (count int) {
	for _, s := range n.stores {
		if s.Status().Up {
			count++
		}
	}
	return count
}

// onEachTopology runs a test against a standalone server, a Cluster, and a server
// that shards behind one address.
func onEachTopology(t *testing.T, test func(t *testing.T, network *rig.Network, servers []*redis)) {
	t.Parallel()
	t.Run("standalone", func(t *testing.T) {
		t.Parallel()
		network := rig.NewNetwork(t)
		test(t, network, []*redis{startRedis(t, network.Remote(), 6379)})
	})
	t.Run("cluster", func(t *testing.T) {
		t.Parallel()
		network := rig.NewNetwork(t)
		test(t, network, startRedisCluster(t, network.Remote()))
	})
	t.Run("sharded", func(t *testing.T) {
		t.Parallel()
		network := rig.NewNetwork(t)
		test(t, network, []*redis{startShardedRedis(t, network.Remote())})
	})
}

func TestStoreConformance(t *testing.T) {
	onEachTopology(t, func(t *testing.T, _ *rig.Network, servers []*redis) {
		var group sync.WaitGroup // the cases mostly sleep, so they take no turns
		for name, run := range lt.Cases {
			var l limiter.Limiter = openStores(t, servers[0].host, store.Options{URL: servers[0].url()})
			if name == "DemandIncludesRefusals" || name == "FirstRefusalIsMarkedOnce" {
				l = l.(*storeNodes).stores[0] // each node reports its own refusals
			}
			group.Go(func() { t.Run(name, func(t *testing.T) { run(t, l) }) })
		}
		group.Wait()

		for _, r := range servers {
			r.do("EVAL", `for _, key in ipairs(redis.call('KEYS', '*')) do
				assert(key:find('egress-guard:v1:', 1, true) == 1, key)
			end return 0`, "0")
			var keys, expiring int
			_, keyspace, _ := strings.Cut(r.text("INFO", "keyspace"), "db0:")
			_, err := fmt.Sscanf(keyspace, "keys=%d,expires=%d", &keys, &expiring)
			rig.Check(t, err)
			rig.Equal(t, "keys that expire", expiring, keys)
		}
	})
}

// What one release stores, every later one must read. Never rewrite these.
func TestStoreFormatOfVersion1(t *testing.T) {
	t.Parallel()
	r := startRedis(t, rig.NewNetwork(t).Remote(), 6379)
	s := openStore(t, r.host, store.Options{URL: r.url(), Prefix: "prod"})
	const (
		traceKey    = "prod:v1:trace:{4b000000000000000000000000000000}:enforce:3600000:shop:"
		functionKey = "prod:v1:function:{shop%2Fcheckout}:enforce:3600000::"
	)
	end := strconv.FormatInt(time.Now().Add(10*time.Minute).UnixMilli(), 10)
	r.do("HSET", traceKey, "local", "18", "local_end", end, "lifetime", "70")
	r.do("HSET", functionKey, "global", "49", "global_end", end, "total", "90", "total_end", end)

	c := lt.Charge(lt.Local(20), lt.Global(50), lt.Total(100), lt.Lifetime(100), lt.Counter("", "shop"))
	c.Function = "shop/checkout"
	rig.Equal(t, "untraced", lt.Admitted(s, 5, c), 1)
	c.Trace[0] = 0x4b
	rig.Equal(t, "traced", lt.Admitted(s, 5, c), 2)
	if wait := s.Charge(c).RetryAfter; wait > 10*time.Minute || wait < 5*time.Minute {
		t.Errorf("told to wait %v for a window with ten minutes left", wait)
	}
	for key, want := range map[string]map[string]string{
		traceKey:    {"local": "20", "local_end": end, "lifetime": "72"},
		functionKey: {"global": "50", "global_end": end, "total": "93", "total_end": end},
	} {
		reply := r.do("HGETALL", key)
		if got, _ := reply.AsStrMap(); !maps.Equal(got, want) {
			t.Errorf("%s holds %v, want %v", key, got, want)
		}
	}
}

func TestStoreIsSparedASpentLoop(t *testing.T) {
	t.Parallel()
	r := startRedis(t, rig.NewNetwork(t).Remote(), 6379)
	s := openStore(t, r.host, store.Options{URL: r.url()})
	for name, next := range map[string]lt.Option{"one trace": func(*limiter.Charge) {}, "new traces": lt.NewTrace} {
		c := lt.Charge(lt.NewTrace, lt.Local(5), lt.Total(10), lt.Lifetime(50))
		before := r.info("total_reads_processed")
		for range 5000 {
			s.Charge(lt.With(c, next))
		}
		if reads := r.info("total_reads_processed") - before; reads > 100 {
			t.Errorf("%s: 5,000 charges took %v round trips", name, reads)
		}
	}
}

// A node that spends late in one window has the whole of the next.
func TestStoreWindowsAreTheServers(t *testing.T) {
	t.Parallel()
	r := startRedis(t, rig.NewNetwork(t).Remote(), 6379)
	s := openStore(t, r.host, store.Options{URL: r.url()})
	c := lt.Charge(lt.Global(5))
	key := "egress-guard:v1:function:{" + c.Function + "}:enforce:3600000::"
	end := time.Now().Add(2 * time.Second)
	r.do("HSET", key, "global", "1", "global_end", strconv.FormatInt(end.UnixMilli(), 10))
	admitted := lt.Admitted(s, 4, c)
	time.Sleep(time.Until(end))
	admitted += lt.Admitted(s, 9, c)
	// Some of the first four fall in the second window if this machine stalls.
	reply := r.do("HGET", key, "global")
	if count, _ := reply.AsInt64(); count != 5 || admitted < 5 || admitted > 9 {
		t.Errorf("admitted %d, and the second window has %d", admitted, count)
	}
}

func TestStoreOverTLSWithAPassword(t *testing.T) {
	t.Parallel()
	host, dir := rig.NewNetwork(t).Remote(), t.TempDir()
	cert, key, passwordFile := filepath.Join(dir, "cert"), filepath.Join(dir, "key"), filepath.Join(dir, "password")
	host.Spawn(exec.Command("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes",
		"-subj", "/CN=store", "-addext", "subjectAltName=IP:"+host.IP.String(), "-keyout", key, "-out", cert)).Success()
	startRedis(t, host, 6379, "tls-port 6380", "tls-cert-file "+cert, "tls-key-file "+key, "tls-auth-clients no",
		"user default off", "user guard on >hunter2 ~egress-guard:* +evalsha +eval +time +hget +hmget +hset +pexpire +del +@connection +cluster|slots +cluster|shards +role")
	url := "rediss://guard@" + host.Addr(6380)

	if status := openStore(t, host, store.Options{URL: url, Password: "hunter2"}).Status(); !strings.Contains(status.Error, "certificate") {
		t.Errorf("with an untrusted certificate: %+v", status)
	}

	rig.Check(t, os.WriteFile(passwordFile, []byte("hunter1\n"), 0o600))
	nodes := openStores(t, host, store.Options{URL: url, CAFile: cert, PasswordFile: passwordFile})
	if status := nodes.stores[0].Status(); !strings.Contains(status.Error, "WRONGPASS") || strings.Contains(fmt.Sprint(status), "hunter") {
		t.Errorf("with the wrong password: %+v", status)
	}
	rig.Check(t, os.WriteFile(passwordFile, []byte("hunter2\r\n"), 0o600))
	rig.Await(t, "nodes that use the new password", nodes.up, 3)
	rig.Equal(t, "sharing", nodes.sharing(), true)
}

func TestStoreHidesAPasswordThatTheServerQuotes(t *testing.T) {
	t.Parallel()
	r := startRedis(t, rig.NewNetwork(t).Remote(), 6379, `rename-command HELLO ""`, `rename-command AUTH ""`)
	status := openStore(t, r.host, store.Options{URL: r.url(), Password: "hunter2"}).Status()
	if !strings.Contains(status.Error, "xxxxx") || strings.Contains(status.Error, "hunter2") {
		t.Errorf("status = %+v", status)
	}
}

func TestStoreFollowsASentinelFailover(t *testing.T) {
	t.Parallel()
	host := rig.NewNetwork(t).Remote()
	master := startRedis(t, host, 6379)
	replica := startRedis(t, host, 6380, fmt.Sprintf("replicaof %s 6379", host.IP))
	rig.Eventually(t, "the replica is in step", func() bool { return strings.Contains(master.text("INFO"), "state=online") })
	sentinel := startRedis(t, host, 26379, fmt.Sprintf("sentinel monitor main %s 6379 1", host.IP),
		"sentinel down-after-milliseconds main 2000", "sentinel failover-timeout main 2000")
	sentinel.AwaitOutput("+slave")

	// A password that the Sentinel does not ask for must not be in the way.
	for _, r := range []*redis{master, replica} {
		r.do("ACL", "SETUSER", "guard", "on", ">hunter2", "~*", "+@all")
	}
	nodes := openStores(t, host, store.Options{URL: "redis://guard:hunter2@" + sentinel.addr() + "?master_set=main"})
	rig.Equal(t, "mode", nodes.stores[0].Status().Mode, "sentinel")
	c := lt.Charge(lt.NewTrace, lt.Local(9))
	rig.Equal(t, "admitted before", lt.Admitted(nodes, 6, c), 6)
	written := master.info("master_repl_offset")
	rig.Eventually(t, "the counts are replicated", func() bool { return replica.info("slave_repl_offset") >= written })

	master.Kill()
	rig.Equal(t, "admitted by three nodes alone", lt.Admitted(nodes, 30, lt.Charge(lt.NewTrace, lt.Local(4))), 12)
	rig.Eventually(t, "sharing resumes", func() bool { return nodes.up() == 3 && nodes.sharing() })
	rig.Equal(t, "admitted after", lt.Admitted(nodes, 30, c), 3)
}

func TestStoreOutlivesTheMasterThatItsURLNames(t *testing.T) {
	t.Parallel()
	masters := startRedisCluster(t, rig.NewNetwork(t).Remote())
	host := masters[0].host
	replica := startRedis(t, host, 7003, "cluster-enabled yes")
	for _, r := range masters {
		replica.do("CLUSTER", "MEET", host.IP.String(), strconv.Itoa(r.port))
	}
	id := masters[0].text("CLUSTER", "MYID")
	// It learns a master's slots some time after its name, and can take over only those that it knows.
	rig.Eventually(t, "the replica knows all slots", func() bool { return strings.Contains(replica.text("CLUSTER", "INFO"), "cluster_state:ok") })
	replica.do("CLUSTER", "REPLICATE", id)
	rig.Eventually(t, "the replica is in step", func() bool { return strings.Contains(masters[0].text("INFO"), "state=online") })
	nodes := openStores(t, host, store.Options{URL: masters[0].url()})

	masters[0].Kill()
	rig.Eventually(t, "the store is away", func() bool { return !nodes.sharing() && nodes.up() == 0 })
	replica.do("CLUSTER", "FAILOVER", "TAKEOVER")
	rig.Eventually(t, "sharing resumes", func() bool { return nodes.up() == 3 && nodes.sharing() })
}
