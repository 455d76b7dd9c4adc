//go:build outside

package outside

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	"egress-guard/tests/rig"
)

func TestNodesKeepAlivePOSTsCrossAnUpgrade(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	remote, f := node.Remote(), node.Container("/fn/a")
	https := node.Inspect(remote.IP.String())
	node.Policy("a.yaml", `
key: a
cgroup: /fn/a
rules:
  - {matches: /refused, ttl: 3600, budget: {local: 0, global: 0}}
  - {matches: ".*", ttl: 3600, budget: {`+noLimits+`}}
`+https.Line)
	agent := node.Start(https.Flags...)
	direct, relayed := remote.Serve(80, tellUploadSize), remote.Serve(81, tellUploadSize)
	inspected := remote.ServeHTTPS(443, https.Issue(remote.IP.String()), tellUploadSize, "http/1.1")
	start := func(args ...string) *rig.Process {
		command := append([]string{"node", "testdata/upgrade/poster.mjs"}, args...)
		return f.Spawn(cleanCommand(t, []string{"NODE_EXTRA_CA_CERTS=" + https.CAFile}, command...))
	}
	posters := map[*rig.Server]*rig.Process{
		direct: start(direct.URL), relayed: start(relayed.URL, "refusals"), inspected: start(inspected.URL),
	}
	awaitProgress := func() {
		t.Helper()
		for server, poster := range posters {
			goal := server.Requests() + 50
			rig.Eventually(t, "POSTs reach "+server.URL, func() bool { return server.Requests() >= goal || !poster.Running() })
			if !poster.Running() {
				t.Fatalf("a POST to %s failed", server.URL)
			}
		}
	}

	for range 3 {
		awaitProgress()
		agent = agent.Upgrade()
	}
	awaitProgress()

	for server, poster := range posters {
		poster.Signal(syscall.SIGTERM)
		answered := strings.TrimSpace(poster.Success())
		rig.Equal(t, "POSTs that reached "+server.URL, fmt.Sprint(server.Requests()), answered)
	}
}
