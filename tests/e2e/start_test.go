package e2e

import (
	"net/http"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"egress-guard/tests/rig"
)

// wantFailure checks that a command exited with 1, and said why.
func wantFailure(t *testing.T, result rig.Result, pattern string) {
	t.Helper()
	if result.Code != 1 || !regexp.MustCompile(pattern).MatchString(result.Stderr) {
		t.Errorf("got status %d and %q, want status 1 and a match of %q", result.Code, result.Stderr, pattern)
	}
}

var policyWithBadRegex = strings.Replace(rig.Policy("bad", "/fn/bad", twoEach), ".*", "(", 1)

func TestAStartThatFailsSaysWhyAndChangesNothing(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	node.Function("/fn/a")
	node.Listen(9000)
	before := node.State()

	for _, c := range []struct {
		cmd  *exec.Cmd
		want string
	}{
		{node.Command("run", "--rate-limit-table-cleanup-interval", "0"), "rate-limit-table-cleanup-interval"},
		{node.Command("run", "--policy-dir", node.Dir+"/nowhere"), "nowhere"},
		{node.Command("run", "--state-dir", node.PolicyDir), "policy directory"},
		{node.Command("run", "--cgroup-root", node.Dir), "cgroup ?v?2"},
		{node.Command("run", "--metrics-addr", "127.0.0.1:9000"), "127.0.0.1:9000"},
		{node.AsNobody(node.Command("run")), "sudo|as root|needs root"},
		{rig.WithoutCapabilities(node.Command("run")), "CAP_[A-Z]+"},
	} {
		wantFailure(t, node.Spawn(c.cmd).Wait(), c.want)
	}
	node.Policy("bad.yaml", policyWithBadRegex)
	wantFailure(t, node.TryCLI("run"), `bad\.yaml:3`)

	rig.Equal(t, "changes", before.Changes(node.State()), "")
}

func TestKeepGoingStartsDespiteABadFile(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	node.Policy("bad.yaml", policyWithBadRegex)
	agent := node.Start("--keep-going")

	wantGuarded(t, node.Function("/fn/a"), api.URL)
	rig.Equal(t, "policy errors", agent.Metric("egress_guard_policy_errors"), 1)
	health, err := agent.Fetch("/healthz")
	rig.Check(t, err)
	rig.Equal(t, "/healthz", health.Status, http.StatusOK)
}

func TestAnAgentInAPrivateCgroupNamespaceGuards(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("all.yaml", rig.Policy("all", "/*", twoEach))
	cmd := node.Command("run")
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWCGROUP}
	node.LaunchCommand(cmd).AwaitReady()

	wantGuarded(t, node.Function("/a"), api.URL)
	wantGuarded(t, node.Container("/b"), api.URL)
}
