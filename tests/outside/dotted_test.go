//go:build outside

package outside

import (
	"fmt"
	"strings"
	"testing"

	"egress-guard/tests/rig"
)

// Node keeps the dot of https://api.test./ in the server name and in Host.
func TestANameThatEndsInADotIsTheSameHost(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	inspection, remote, f := node.Inspect("api.test"), node.Remote(), node.Function("/fn/a")
	node.Policy("a.yaml", inspection.Line+`
cgroup: /fn/a
rules: [{matches: '^https?://(api|unread)\.test/', ttl: 3600, budget: {local: 2, global: 0}}]`)
	agent := node.Start(inspection.Flags...)
	remote.Serve(80, nil)
	remote.ServeHTTPS(443, inspection.Issue("api.test", "unread.test"), nil)

	statuses := func(flag string, urls ...string) (all []string) {
		args, trace := []string{"node", flag, "--require", "./testdata/https/resolve.cjs", "testdata/https/client.mjs", "fetch"}, rig.NewTrace()
		for _, url := range urls {
			args = append(args, httpsCall(url, trace, 1))
		}
		env := []string{"NODE_EXTRA_CA_CERTS=" + inspection.CAFile, "TEST_ADDRESS=" + remote.IP.String()}
		result := f.Spawn(cleanCommand(t, env, args...)).WaitFor(4 * rig.Patience)
		for line := range strings.Lines(result.Stdout) {
			all = append(all, strings.Fields(line)[0])
		}
		return all
	}
	for _, version := range []string{"--tls-max-v1.2", "--tls-min-v1.3"} {
		got := statuses(version, "https://api.test./", "http://api.test./", "https://api.test./", "https://api.test/")
		rig.Equal(t, "inspected, with "+version, fmt.Sprint(got), "[200 200 429 429]")
	}
	refused := agent.Requests("/fn/a", "refused")
	rig.Equal(t, "unread", fmt.Sprint(statuses("--tls-min-v1.3", "https://unread.test./")), "[error]")
	rig.Equal(t, "refusals by the unread host's rule", agent.Requests("/fn/a", "refused")-refused, 1)
}
