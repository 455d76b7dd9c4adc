//go:build bench

package bench

import (
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"text/template"
	"time"

	"egress-guard/tests/rig"
	"egress-guard/userspace/proxy/ca"
)

// The contenders.
const (
	direct  = "direct"
	guard   = "guard"
	haproxy = "HAProxy"
	nginx   = "nginx"
	// baseline is the binary that -baseline names.
	baseline = "baseline"
)

var (
	everyone     = []string{direct, guard, haproxy, nginx}
	withoutPeers = []string{direct, guard}
)

// originName is the host in the origin's certificate.
const originName = "origin.test"

// plenty is a budget that traced requests never spend. An untraced request is
// refused, so a trace id that the guard overlooked would fail the run.
const plenty = "local: 1000000000, global: 0"

// A service is one configuration of every contender. It has a port of its own on
// the origin and on each peer, and a function with a policy on the guard.
type service struct {
	Name string
	Port int
	// Refuse makes the budget 1 request.
	Refuse bool
	// Decoys are rules that come before the one that matches.
	Decoys []string
	// Large makes the body of a response 16 KiB.
	Large bool
	// Bulk services are served by the benchmark itself rather than by nginx, and
	// the peers do not offer them.
	Bulk, Opaque bool
	TLS, HTTP2   bool
	// Unread keeps the guard from inspecting TLS.
	Unread bool
}

var (
	plainService  = service{Name: "plain", Port: 8001}
	rulesService  = service{Name: "rules", Port: 8002, Decoys: decoys(99)}
	refuseService = service{Name: "refuse", Port: 8003, Refuse: true}
	largeService  = service{Name: "large", Port: 8004, Large: true}
	bodyService   = service{Name: "body", Port: 8005, Bulk: true}
	opaqueService = service{Name: "opaque", Port: 8006, Bulk: true, Opaque: true}
	httpsService  = service{Name: "https", Port: 8007, TLS: true}
	http2Service  = service{Name: "http2", Port: 8008, TLS: true, HTTP2: true}
	unreadService = service{Name: "unread", Port: 8009, TLS: true, Unread: true}

	services = []service{
		plainService, rulesService, refuseService, largeService,
		bodyService, opaqueService, httpsService, http2Service, unreadService,
	}
)

// requestPath is what every request asks for.
const requestPath = "/functions/v1/checkout/orders"

// decoys returns patterns that resemble requestPath and do not match it.
func decoys(count int) (patterns []string) {
	for i := range count {
		patterns = append(patterns, fmt.Sprintf("/functions/v[0-9]+/service%d/", i))
	}
	return patterns
}

func (s service) policy() string {
	budget, last := plenty, ".*"
	if s.Refuse {
		budget = "local: 1, global: 0"
	}
	if s.Unread {
		// An unread connection is charged as one untraced request.
		budget = "local: 1000000000, global: 1000000000"
	}
	if s.Decoys != nil {
		last = "/functions/v[0-9]+/checkout/"
	}
	var text strings.Builder
	fmt.Fprintf(&text, "key: %s\ncgroup: /fn/%[1]s\nrules:\n", s.Name)
	for _, decoy := range s.Decoys {
		fmt.Fprintf(&text, "  - {matches: %q, ttl: 3600, budget: {local: 0, global: 0}}\n", decoy)
	}
	fmt.Fprintf(&text, "  - {matches: %q, ttl: 3600, counter: %s, budget: {%s}}\n", last, s.Name, budget)
	if s.TLS && !s.Unread {
		fmt.Fprintf(&text, "tls: {inspect: [%s]}\n", originName)
	}
	return text.String()
}

// bench is the world of a run. The origin is one hop from each node. The peers
// and the direct client have a node without an agent, so that none of the guard's
// programs and rules is in their way.
type bench struct {
	t       *testing.T
	cpus    cpus
	network *rig.Network
	origin  netip.Addr
	dir     string
	// descriptors is how many each process may open.
	descriptors int
	// unguarded is the client on the peers' node.
	unguarded *rig.Function
	// These start their agents on first use.
	guarded, baseline func() *guardedNode
	million           func() *filledNode

	began   time.Time
	round   int
	results results
}

// guardedNode is a node with an agent.
type guardedNode struct {
	*rig.Node
	agent     *rig.Agent
	functions map[string]*rig.Function
}

func newBench(t *testing.T, placed cpus) *bench {
	b := &bench{t: t, cpus: placed, network: rig.NewNetwork(t), began: time.Now(), results: results{}}
	b.cpus.pinSelf(t)
	b.descriptors = raiseDescriptorLimit(t)
	node := b.node()
	b.dir, b.origin = node.Dir, node.IP.Prev() // the router's end of the cable
	b.writeCertificates()

	b.startServer(b.network.Router, b.cpus.origin, netip.AddrPortFrom(b.origin, uint16(plainService.Port)),
		"nginx", "-e", "stderr", "-c", b.render("origin.conf"))
	b.startServer(node.Host, b.cpus.proxy, b.address(haproxy, plainService),
		"haproxy", "-db", "-f", b.render("haproxy.cfg"))
	b.startServer(node.Host, b.cpus.proxy, b.address(nginx, plainService),
		"nginx", "-e", "stderr", "-c", b.render("nginx.conf"))
	b.unguarded = node.Function("/fn/client")

	b.guarded = lazy(func() *guardedNode { return b.guardServices(rig.Binary(t)) })
	b.baseline = lazy(func() *guardedNode { return b.guardServices(*baselineFlag) })
	b.million = lazy(func() *filledNode { return b.fill(1_000_000, time.Hour) })
	return b
}

// guardServices starts a binary with a function for each service.
func (b *bench) guardServices(binary string) *guardedNode {
	policies := map[string]string{}
	for _, s := range services {
		policies[s.Name] = s.policy()
	}
	// The table has room for the new traces of a long run.
	return b.startGuard(binary, policies, "--max-traces", "20000000",
		"--ca-dir", filepath.Join(b.dir, "ca"), "--upstream-ca", filepath.Join(b.dir, "ca", ca.CertFile))
}

// raiseDescriptorLimit does so for the servers too. Go raises only its own.
func raiseDescriptorLimit(t *testing.T) int {
	var limit syscall.Rlimit
	rig.Check(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit))
	limit.Cur = limit.Max
	rig.Check(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit))
	return int(limit.Max)
}

func (b *bench) node() *rig.Node {
	node := b.network.Node()
	// Short connections must not run out of ports.
	rig.Check(b.t, node.Sysctl("ipv4/ip_local_port_range", "10000 65535"))
	rig.Check(b.t, node.Sysctl("ipv4/tcp_tw_reuse", "1"))
	return node
}

// startGuard makes a node with an agent on the proxy's CPU, and a function in
// /fn/NAME for each of the named policies.
func (b *bench) startGuard(binary string, policies map[string]string, flags ...string) *guardedNode {
	g := &guardedNode{Node: b.node(), functions: map[string]*rig.Function{}}
	for name, text := range policies {
		g.Policy(name+".yaml", text)
		g.functions[name] = g.Function("/fn/" + name)
	}
	cmd := g.Command(append([]string{"run"}, flags...)...)
	cmd.Args[0] = binary
	g.agent = g.LaunchCommand(pinned(b.cpus.proxy, cmd))
	g.agent.AwaitReady()
	return g
}

func (b *bench) startServer(host *rig.Host, cpu int, address netip.AddrPort, program string, args ...string) *rig.Process {
	process := host.Spawn(pinned(cpu, exec.Command(program, args...)))
	rig.Eventually(b.t, program+" listens", func() bool {
		if !process.Running() {
			b.t.Fatalf("%s ended", program)
		}
		conn, err := host.DialContext(b.t.Context(), "tcp", address.String())
		return err == nil && conn.Close() == nil
	})
	return process
}

// address returns what a client dials to reach a service through a contender.
func (b *bench) address(who string, s service) netip.AddrPort {
	ip := b.origin
	switch who {
	case haproxy:
		ip = netip.AddrFrom4([4]byte{127, 0, 0, 2})
	case nginx:
		ip = netip.AddrFrom4([4]byte{127, 0, 0, 3})
	}
	return netip.AddrPortFrom(ip, uint16(s.Port))
}

// nodeOf returns the node of a contender that has an agent, and nil for the others.
func (b *bench) nodeOf(who string) *guardedNode {
	switch who {
	case guard:
		return b.guarded()
	case baseline:
		return b.baseline()
	}
	return nil
}

// client returns the function as which to call a service through a contender.
func (b *bench) client(who string, s service) *rig.Function {
	if node := b.nodeOf(who); node != nil {
		return node.functions[s.Name]
	}
	return b.unguarded
}

// render fills in a template of testdata, and returns the path of the result.
func (b *bench) render(name string) string {
	tmpl, err := template.ParseFiles(filepath.Join("testdata", name))
	rig.Check(b.t, err)
	var text strings.Builder
	rig.Check(b.t, tmpl.Execute(&text, map[string]any{
		"Dir": b.dir, "Origin": b.origin, "OriginName": originName, "Services": services,
		"KiB": strings.Repeat("x", 1<<10), "Descriptors": b.descriptors,
		"IdlePorts": idlePorts(), "IdleWorkers": b.idleWorkers(),
		"HAProxy": b.address(haproxy, service{}).Addr(), "Nginx": b.address(nginx, service{}).Addr(),
	}))
	path := filepath.Join(b.dir, name)
	rig.Check(b.t, os.WriteFile(path, []byte(text.String()), 0o644))
	return path
}

// writeCertificates gives the origin and the peers a leaf from the guard's own
// CA, so that every handshake has the same keys and chain.
func (b *bench) writeCertificates() {
	dir := filepath.Join(b.dir, "ca")
	rig.Check(b.t, ca.Init(dir, []string{originName}))
	authority, err := ca.Open(dir)
	rig.Check(b.t, err)
	leaf, err := authority.Leaf("bench", originName)
	rig.Check(b.t, err)
	key, err := x509.MarshalPKCS8PrivateKey(leaf.PrivateKey)
	rig.Check(b.t, err)

	var text []byte
	for _, der := range leaf.Certificate {
		text = append(text, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})...)
	}
	text = append(text, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})...)
	rig.Check(b.t, os.WriteFile(filepath.Join(b.dir, "leaf.pem"), text, 0o600))
}

// trial returns a trial that runs measure, which returns how many requests it completed.
func (b *bench) trial(who string, s service, measure func() int) trial {
	return func() {
		check := b.audit(who, s)
		check(measure())
	}
}

// audit returns a check that the contender's agent, if it has one, has seen the requests
// that have been completed since.
func (b *bench) audit(who string, s service) func(requests int) {
	node := b.nodeOf(who)
	switch {
	case node == nil:
		return func(int) {}
	case s.Opaque || s.Unread:
		seen := func() int { return node.agent.Metric("egress_guard_connections_total", "function="+s.Name) }
		before := seen()
		return func(int) {
			rig.Eventually(b.t, "the guard counts the connections of "+s.Name, func() bool { return seen() > before })
		}
	case s.Refuse:
		return node.audit(b.t, "refused")
	}
	return node.audit(b.t, "allowed")
}

// audit returns a check that ends the run unless the agent has since made a decision on
// at least so many requests.
func (g *guardedNode) audit(t *testing.T, decision string) func(requests int) {
	count := func() int { return g.agent.Metric("egress_guard_requests_total", "decision="+decision) }
	before := count()
	return func(requests int) {
		if decided := count() - before; decided < requests {
			t.Fatalf("%d requests were answered, but the guard counted only %d as %s", requests, decided, decision)
		}
	}
}

// charged audits work, which returns how many requests it completed.
func (g *guardedNode) charged(t *testing.T, decision string, work func() int) {
	check := g.audit(t, decision)
	check(work())
}

// lazy is sync.OnceValue for a function that may end the test.
func lazy[T any](create func() *T) func() *T {
	var value *T
	return func() *T {
		if value == nil {
			value = create()
		}
		return value
	}
}
