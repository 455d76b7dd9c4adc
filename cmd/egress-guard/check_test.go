package main

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"egress-guard/userspace/proxy/ca"
)

// wantCommand runs a command line, and looks for each of wants in its output and
// its error. Runs of spaces count as one.
func wantCommand(t *testing.T, succeeds bool, line string, wants ...string) {
	t.Helper()
	var out bytes.Buffer
	root := newRootCommand()
	root.SetArgs(strings.Fields(line))
	root.SetOut(&out)
	root.SetErr(&out)
	err := root.ExecuteContext(t.Context())
	got := strings.Join(strings.Fields(fmt.Sprint(&out, err)), " ")
	if (err == nil) != succeeds {
		t.Errorf("%s: %s", line, got)
	}
	for _, want := range wants {
		if !strings.Contains(got, want) {
			t.Errorf("%s:\n got %s\nwant %s", line, got, want)
		}
	}
}

func policyDir(t *testing.T, files map[string]string) string {
	t.Helper()
	dir := t.TempDir()
	for name, text := range files {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

func TestCheck(t *testing.T) {
	const rules = "rules: [{matches: '^https://a/v1', ttl: 1, budget: {local: 1, global: 1}}]\n"
	dir := policyDir(t, map[string]string{
		"a.yaml": "cgroup: /a\n" + rules, "b.yaml": "cgroup: /a\n" + rules, "c.yaml": "cgroups: /c\n", "d.yaml.txt": "cgroup: /d\n" + rules,
	})
	wantCommand(t, true, "check ../../examples ../../examples/checkout.yaml", "checkout.yaml: ok: checkout, 1 rule")
	wantCommand(t, true, "check "+dir+"/a.yaml", "a.yaml:2: warning: this rule can only match inside HTTPS")
	wantCommand(t, true, "check "+dir+"/d.yaml.txt", "the agent ignores a file of this name")
	wantCommand(t, false, "check "+dir, "a.yaml also selects the cgroup", `c.yaml:1: unknown key "cgroups"`, "2 of 3 files not valid")
	wantCommand(t, false, "check "+dir+"/absent.yaml", "no such file")
	wantCommand(t, false, "check "+t.TempDir(), "holds no policy")
	wantCommand(t, false, "check", "name a policy file")
}

func TestCheckWarnsOfTiesWithinADirectory(t *testing.T) {
	const rules = "rules: [{matches: '.*', ttl: 1, budget: {local: 1, global: 1}}]\n"
	dir := policyDir(t, map[string]string{"a.yaml": "cgroup: /fn/*\n" + rules, "b.yaml": rules + "cgroup: /fn/v*\n"})
	wantCommand(t, true, "check "+dir, "b.yaml:2: warning: "+dir+`/a.yaml can select with "/fn/*" some of the same cgroups as "/fn/v*"`)
}

func TestCheckAgainstACA(t *testing.T) {
	for host, fits := range map[string]bool{"*.functions.example.com": true, "other.example": false} {
		dir := t.TempDir()
		if err := ca.Init(dir, []string{host}); err != nil {
			t.Fatal(err)
		}
		wantCommand(t, fits, "check --ca-dir "+dir+" ../../examples/https.yaml", "https.yaml:")
	}
}

func TestExplain(t *testing.T) {
	const explain = "explain --policy-dir ../../examples --function "
	wantCommand(t, true, explain+"webhooks HTTP://Billing:80/a/../pay", "http://billing/pay", "Rule: .* (line", "local 20", "lifetime 100", "429")
	wantCommand(t, true, explain+"webhooks http://storage.internal/v1", "Counter: storage", "local unlimited")
	wantCommand(t, true, explain+"checkout https://gateway.example.com/secret", "Matched as: https://gateway.example.com/ HTTPS:", "access_denied")
	wantCommand(t, true, explain+"billing https://a.functions.example.com/x", "example.com/x Rule:", "local 100", "concurrent 120")
	wantCommand(t, true, explain+"billing http://a.example/", "no rule matches")
	wantCommand(t, true, explain+"checkout http://db:5432/", "not charged: skip or only")
	wantCommand(t, true, explain+"/functions/new/worker http://gateway.example.com/", "observe-everything.yaml", "mode: observe")
	wantCommand(t, true, explain+"shop/cart http://a/", "kubernetes.yaml")
	wantCommand(t, true, explain+"gateway http://a/functions/v1/cart?x", `each value of the group function, here "cart"`)
	wantCommand(t, true, explain+"runtime http://gateway.example.com/", "each value of the header x-function")
	wantCommand(t, true, explain+"runtime https://gateway.example.com/", "no header of this connection can be read")
	wantCommand(t, true, explain+"hello http://a/", "a trace that the function is serving")
	wantCommand(t, false, explain+"nobody http://a/", `has the function "nobody"`)
	wantCommand(t, false, explain+"checkout billing/pay", "not an HTTP URL")
	wantCommand(t, false, "explain --function a http://a/ --policy-dir "+policyDir(t, map[string]string{"a.yaml": "?"}), "a.yaml:1:")
}

func TestEveryCommandHasAnExample(t *testing.T) {
	var visit func(*cobra.Command)
	visit = func(cmd *cobra.Command) {
		if !cmd.HasSubCommands() && !cmd.Hidden && (cmd.Short == "" || !strings.Contains(cmd.Example, "egress-guard ")) {
			t.Errorf("%s lacks a summary or an example", cmd.CommandPath())
		}
		for _, child := range cmd.Commands() {
			visit(child)
		}
	}
	visit(newRootCommand())
}

func TestExplainTakesTheGroupThatMatched(t *testing.T) {
	dir := policyDir(t, map[string]string{"a.yaml": `{key: a, cgroup: /a, rules: [
  {matches: '/old/(?P<fn>\w+)|/new/(?P<fn>\w+)', per: {group: fn}, ttl: 1, budget: {local: 1, global: 1}}]}`})
	wantCommand(t, true, "explain --function a http://a/new/cart --policy-dir "+dir, `here "cart"`)
}
