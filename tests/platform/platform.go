// Package platform builds a small serverless platform for tests: real Deno, Node
// and Python functions that know nothing of the guard, behind nginx.
//
//	p := platform.Start(t, platform.Config{
//		Policy:    rig.Policy("", "/fn/*", "local: 20, global: 50"),
//		Functions: []platform.Function{
//			{Name: "a", Runtime: platform.Deno, Traced: true},
//			{Name: "b", Runtime: platform.Node, Traced: true},
//		},
//	})
//	loop := p.Run(platform.Loop{Through: []string{"a", "b"}, Shape: platform.Waiting, Over: platform.HTTPS})
//	rig.Equal(t, "calls", loop.Passed(), 21)
//
// The function NAME has a container of its own, in the cgroup /fn/NAME. Users and
// functions call it at /functions/v1/NAME on the gateway, which offers HTTP and
// HTTPS with HTTP/2, and delivers each request in plain HTTP/1:
//
//	user ── gateway ── node ── container of a function
//
// The package stands on [rig], and follows its rules. "make test-platform"
// installs the programs, and runs the tests.
package platform

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"egress-guard/tests/pki"
	"egress-guard/tests/rig"
)

const policyFile = "functions.yaml"

// Config says what a platform is made of.
type Config struct {
	Functions []Function
	// Policy is the text of a policy file, and MorePolicies has further ones by name.
	Policy       string
	MorePolicies map[string]string
	// CA gives the agents a CA that the functions trust. It can sign only for the
	// name that [InspectedHTTPS] uses, which a policy lists with [Inspect].
	CA bool
	// Store has the nodes share their counts through a Redis server.
	Store bool
	// GatewayOnNode runs the gateway on the first node, in the cgroup /gateway,
	// where a policy can select it. Otherwise it has a host of its own.
	GatewayOnNode bool
}

// Platform is a running gateway, its functions, and an agent on each node.
type Platform struct {
	Nodes  []*rig.Node
	Agents []*rig.Agent

	t         testing.TB
	network   *rig.Network
	issuer    *pki.Issuer // signs for the gateway
	gateway   *rig.Host
	users     *rig.Host
	instances []*instance
	reports   *reports
}

// Start builds a platform, and waits until all of it is ready.
func Start(t testing.TB, config Config) *Platform {
	t.Helper()
	p := &Platform{t: t, network: rig.NewNetwork(t), issuer: pki.New(t), reports: newReports()}
	p.users = p.network.Remote()
	for _, function := range config.Functions {
		for len(p.Nodes) <= function.Node {
			p.Nodes = append(p.Nodes, p.network.Node())
		}
		p.instances = append(p.instances, p.place(function))
	}

	var flags []string
	roots := []string{p.issuer.File}
	if config.CA {
		ca := p.Nodes[0].Inspect(inspectedName)
		flags = append(flags, "--ca-dir", ca.CADir, "--upstream-ca", p.issuer.File)
		roots = append(roots, ca.CAFile)
	}
	if config.Store {
		flags = append(flags, "--store", p.startStore(), "--store-timeout", "30s")
	}
	for _, node := range p.Nodes {
		node.Policy(policyFile, config.Policy)
		for file, text := range config.MorePolicies {
			node.Policy(file, text)
		}
		p.Agents = append(p.Agents, node.Start(append(p.servePods(node), flags...)...))
	}

	p.startGateway(config.GatewayOnNode)
	p.startFunctions(roots)
	return p
}

// For returns the same platform for a subtest, so that its helpers fail that test.
func (p *Platform) For(t testing.TB) *Platform {
	shared := *p
	shared.t = t
	return &shared
}

// startStore returns the URL of a new Redis server.
func (p *Platform) startStore() string {
	p.t.Helper()
	host := p.network.Remote()
	redis := exec.Command("redis-server", "--save", "", "--protected-mode", "no", "--dir", p.t.TempDir())
	host.Spawn(redis).AwaitOutput("Ready to accept connections")
	return "redis://" + host.Addr(6379)
}

// SetPolicy replaces Config.Policy with another text, and waits until each agent
// has applied it.
func (p *Platform) SetPolicy(text string) {
	p.t.Helper()
	for i, agent := range p.Agents {
		reloads := func() int { return strings.Count(agent.Logs(), "policies reloaded") }
		before := reloads()
		p.Nodes[i].Policy(policyFile, text)
		rig.Eventually(p.t, "the agent reloads", func() bool { return reloads() > before })
		rig.Equal(p.t, "faults in the policies", agent.Metric("egress_guard_policy_errors"), 0)
	}
}

// Metric is [rig.Agent.Metric], summed over the nodes.
func (p *Platform) Metric(name string, labels ...string) (sum int) {
	p.t.Helper()
	for _, agent := range p.Agents {
		sum += agent.Metric(name, labels...)
	}
	return sum
}

// write makes a file of the parts, and returns its path.
func (p *Platform) write(dir, name string, parts ...[]byte) string {
	p.t.Helper()
	path := filepath.Join(dir, name)
	rig.Check(p.t, os.WriteFile(path, slices.Concat(parts...), 0o600))
	return path
}

func (p *Platform) read(path string) []byte {
	p.t.Helper()
	content, err := os.ReadFile(path)
	rig.Check(p.t, err)
	return content
}
