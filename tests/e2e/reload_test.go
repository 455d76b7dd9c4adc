package e2e

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"egress-guard/tests/rig"
)

// awaitLimit waits until a spent trace is refused with this limit.
func awaitLimit(t *testing.T, session *rig.Session, spent rig.Trace, limit int) {
	t.Helper()
	rig.Await(t, "limit in force", func() int {
		reply := session.Get("/", spent)
		if reply.Status == http.StatusOK {
			return -1
		}
		return rig.Refused(t, reply).Limit
	}, limit)
}

func TestAReloadKeepsCountsAndReachesOpenConnections(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	node.Start()
	a := node.Function("/fn/a")
	session, trace := a.Open(api.Addr), rig.NewTrace()
	awaitLimit(t, session, trace, 2)

	node.Policy("a.yaml", rig.Policy("a", "/fn/a", "local: 5, global: 5"))
	awaitLimit(t, session, trace, 5)
	rig.Equal(t, "requests upstream", api.Requests(), 5)

	rig.Check(t, os.Remove(filepath.Join(node.PolicyDir, "a.yaml")))
	awaitLimit(t, session, trace, -1)
	wantUnguarded(t, a, api.URL)

	node.Policy("again.yml", rig.Policy("a", "/fn/a", "local: 1, global: 1"))
	rig.Await(t, "admitted on new connections", func() int { return a.Admitted(2, api.URL, rig.NewTrace()) }, 1)
	awaitLimit(t, session, trace, 1)
}

func TestAReloadChangesWhatIsGuarded(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Start()
	a := node.Container("/fn/a")
	admitted := func() int { return a.Admitted(3, api.URL, rig.NewTrace()) }
	rig.Equal(t, "with no policy", admitted(), 3)

	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	rig.Await(t, "with a policy", admitted, 2)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach, "skip: {ports: [80]}"))
	rig.Await(t, "with the port skipped", admitted, 3)
	node.Policy("a.yaml", rig.Policy("a", "/fn/*", twoEach))
	rig.Await(t, "with a glob", admitted, 2)
}

func TestAConfigMapSwapsGoodBrokenGood(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	// This is how the kubelet updates a volume: no event names a policy file.
	in := func(name ...string) string { return filepath.Join(node.PolicyDir, filepath.Join(name...)) }
	version := 0
	swap := func(a, b string) {
		version++
		dir := fmt.Sprint("..v", version)
		rig.Check(t, os.Mkdir(in(dir), 0o755))
		rig.Check(t, os.WriteFile(in(dir, "a.yaml"), []byte(a), 0o644))
		rig.Check(t, os.WriteFile(in(dir, "b.yaml"), []byte(b), 0o644))
		rig.Check(t, os.Symlink(dir, in("..data_tmp")))
		rig.Check(t, os.Rename(in("..data_tmp"), in("..data")))
		rig.Check(t, os.RemoveAll(in(fmt.Sprint("..v", version-1))))
	}
	policy := func(name string, local int) string {
		return rig.Policy(name, "/fn/"+name, fmt.Sprintf("local: %d, global: 1", local))
	}
	swap(policy("a", 1), policy("b", 1))
	rig.Check(t, os.Symlink("..data/a.yaml", in("a.yaml")))
	rig.Check(t, os.Symlink("..data/b.yaml", in("b.yaml")))
	agent := node.Start()
	a, b, trace := node.Function("/fn/a").Open(api.Addr), node.Function("/fn/b").Open(api.Addr), rig.NewTrace()

	swap(policy("a", 2), policy("b", 2))
	awaitLimit(t, a, trace, 2)

	swap(strings.Replace(policy("a", 3), ".*", "(", 1), policy("b", 3))
	agent.AwaitMetric(1, "egress_guard_policy_errors")
	awaitLimit(t, b, trace, 3)
	rig.Equal(t, "limit of the broken file", rig.Refused(t, a.Get("/", trace)).Limit, 2)
	agent.AwaitOutput("a.yaml")

	swap(policy("a", 4), policy("b", 4))
	awaitLimit(t, a, trace, 4)
	agent.AwaitMetric(0, "egress_guard_policy_errors")
}

func TestAPolicySavedOnWindowsAmongAnEditorsFiles(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", "\ufeff"+strings.ReplaceAll(rig.Policy("a", "/fn/a", twoEach), "\n", "\r\n"))
	for _, litter := range []string{".a.yaml.swp", "a.yaml~", "a.yaml.bak", "#a.yaml#", "._a.yaml"} {
		node.Policy(litter, "\x00not a policy")
	}
	rig.Check(t, os.Symlink("user@host.1234", filepath.Join(node.PolicyDir, ".#a.yaml")))
	agent := node.Start()

	wantGuarded(t, node.Function("/fn/a"), api.URL)
	rig.Equal(t, "policy errors", agent.Metric("egress_guard_policy_errors"), 0)
}
