//go:build outside

// Package deploy tests the chart and the install, with the real helm.
package deploy

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/goccy/go-yaml"

	"egress-guard/policy"
	"egress-guard/userspace/limiter"
)

func run(t *testing.T, program string, args ...string) string {
	t.Helper()
	out, err := exec.Command(program, args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s %s: %v\n%s", program, args, err, out)
	}
	return string(out)
}

func render(t *testing.T, flags ...string) string {
	t.Helper()
	return run(t, "helm", append([]string{"template", "guard", "helm"}, flags...)...)
}

func agentBinary(t *testing.T) string {
	binary := os.Getenv("EGRESS_GUARD_TEST_BINARY")
	if binary == "" {
		t.Fatal("EGRESS_GUARD_TEST_BINARY is not set: use make test-outside")
	}
	return binary
}

func expectAll(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("no %q in:\n%s", part, text)
		}
	}
}

func TestChartLints(t *testing.T) {
	run(t, "helm", "lint", "--strict", "helm")
	run(t, "helm", "lint", "--strict", "helm", "--values", "testdata/everything.yaml")
}

func TestManifestIsCurrent(t *testing.T) {
	committed, err := os.ReadFile("egress-guard.yaml")
	if err != nil {
		t.Fatal(err)
	}
	if run(t, "./manifest.sh") != string(committed) {
		t.Error("deploy/egress-guard.yaml does not match the chart: run make manifest")
	}
}

// helpWithFlags returns arguments that make an agent parse a manifest's flags, and exit.
func helpWithFlags(manifest string) []string {
	args := []string{"run", "--help"}
	for _, match := range regexp.MustCompile(`(?m)^ +- "?(--[^"\n]+)`).FindAllStringSubmatch(manifest, -1) {
		args = append(args, match[1])
	}
	return args
}

func TestAgentTakesTheChartsFlags(t *testing.T) {
	manifest := render(t, "--values", "testdata/everything.yaml")
	args := helpWithFlags(manifest)
	expectAll(t, strings.Join(args, " "), "--ca-dir=", "--upstream-ca=", "--store=rediss://valkey:6379", "--store-prefix=",
		"--store-password-file=/etc/egress-guard/store/password", "--store-ca=/etc/egress-guard/store/ca.crt", "--store-timeout=1s",
		"--startup-taint=example.com/unguarded")
	help := run(t, agentBinary(t), args...)
	for _, match := range regexp.MustCompile(`name: EGRESS_GUARD_(\w+)`).FindAllStringSubmatch(manifest, -1) {
		expectAll(t, help, " --"+strings.ToLower(strings.ReplaceAll(match[1], "_", "-"))+" ")
	}
}

// Users pin image.tag, so an upgrade of the chart may leave the image as it was.
func TestTheLastReleaseTakesTheChartsDefaultFlags(t *testing.T) {
	released := os.Getenv("EGRESS_GUARD_TEST_RELEASED")
	if released == "" {
		t.Fatal("EGRESS_GUARD_TEST_RELEASED is not set: use make test-outside")
	}
	run(t, released, helpWithFlags(render(t))...)
}

func TestLimitsFollowTheSettings(t *testing.T) {
	expectAll(t, render(t), fmt.Sprint("--max-traces=", limiter.DefaultMaxTraces, "\n"))
	expectAll(t, render(t, "--values", "testdata/everything.yaml"),
		"--max-traces=10485760\n", "memory: 2816Mi", "--drain-timeout=120s", "terminationGracePeriodSeconds: 150", "kind: PodMonitor")
	expectAll(t, render(t, "--set", "resources.limits.memory=1Gi"), "memory: 1Gi", "cpu: 50m")
}

func TestPoliciesSurviveTheChart(t *testing.T) {
	var configMap struct{ Data map[string]string }
	rendered := render(t, "--values", "testdata/everything.yaml", "--show-only", "templates/configmap.yaml")
	if err := yaml.Unmarshal([]byte(rendered), &configMap); err != nil {
		t.Fatal(err)
	}
	for _, file := range []string{"object.yaml", "object.json", "text.yml"} {
		p, err := policy.Parse(file, []byte(configMap.Data[file]))
		if err != nil {
			t.Fatalf("%v in:\n%s", err, rendered)
		}
		if rule := p.Rules[0]; rule.Matches != `\.example/{{x}}` || rule.Budget.Global != 10_000_000 {
			t.Errorf("%s has %+v", file, rule)
		}
	}
	long, err := policy.Parse("long.yaml", []byte(configMap.Data["long.yaml"]))
	if err != nil || !strings.HasSuffix(long.Rules[0].Matches, "/[^ ]+/[^ ?]+$") {
		t.Errorf("a folded pattern has changed (%v):\n%s", err, configMap.Data["long.yaml"])
	}

	rendered = render(t, "--set", "existingConfigMap=mine")
	if strings.Contains(rendered, "kind: ConfigMap") || !strings.Contains(rendered, `name: "mine"`) {
		t.Errorf("existingConfigMap is not used:\n%s", rendered)
	}
}

func TestPodMonitorLabelsOverrideTheCharts(t *testing.T) {
	var monitor struct {
		Metadata struct{ Labels map[string]string }
	}
	rendered := render(t, "--set", `podMonitor.enabled=true,podMonitor.labels.app\.kubernetes\.io/instance=prometheus`,
		"--show-only", "templates/podmonitor.yaml")
	if err := yaml.Unmarshal([]byte(rendered), &monitor); err != nil {
		t.Fatal(err)
	}
	expectAll(t, fmt.Sprint(monitor.Metadata.Labels), "instance:prometheus", "name:egress-guard")
}

func TestPartsComeOnlyWhereTheyAreNeeded(t *testing.T) {
	const quota, taint = "kind: ResourceQuota", "--set startupTaint=unguarded,tolerations=null"
	for _, c := range []struct{ part, with, without string }{
		{quota, "--namespace guard", "--namespace kube-system"},
		{`values: ["system-cluster-critical"]`, "--set priorityClassName=system-cluster-critical", "--set priorityClassName=high"},
		{quota, "", "--set priorityClassName=null"},
		{"mountPropagation: Bidirectional", "", "--set host.mountBPFFS=false"},
		{"EGRESS_GUARD_MOUNT_BPFFS\n              value: \"true\"", "", "--set host.mountBPFFS=false"},
		{"resources: [nodes]\n    verbs: [list, watch, patch]", taint, ""},
		{"kind: ValidatingAdmissionPolicyBinding", taint, ""},
		{"- key: unguarded\n        operator: Exists", taint, ""},
	} {
		expectAll(t, render(t, strings.Fields(c.with)...), c.part)
		if strings.Contains(render(t, strings.Fields(c.without)...), c.part) {
			t.Errorf("%q is rendered with %q", c.part, c.without)
		}
	}
}

func TestMistakesAreRefused(t *testing.T) {
	for values, want := range map[string]string{
		"maxTrace=5":                           "maxTrace",
		"maxTraces=0":                          "maxTraces",
		"store.url=valkey:6379":                "url",
		"store.url=redis://:secret@valkey":     "put it in store.secret",
		"store.url=redis://:a/b@valkey":        "put it in store.secret",
		"store.url=redis://v?password=a":       "put it in store.secret",
		"resources.limit.memory=1Gi":           "'limit'",
		"podMonitor.interval=often":            "interval",
		`podLabels.app\.kubernetes\.io/name=a`: "remove it",
		"startupTaint=a:NoSchedule":            "startupTaint",
		"store.secret=valkey":                  "store.url is not",
		"policies.a=x,existingConfigMap=b":     "not both",
		`policies.a=x,policies.a\.yaml=y`:      "rename one",
	} {
		out, err := exec.Command("helm", "template", "helm", "--set", values).CombinedOutput()
		if err == nil || !strings.Contains(string(out), want) {
			t.Errorf("%s: got %v, want an error with %q:\n%s", values, err, want, out)
		}
	}
}

func TestInstall(t *testing.T) {
	dir := t.TempDir()
	run(t, "./install.sh", agentBinary(t), dir, "/opt/guard")
	expectAll(t, run(t, filepath.Join(dir, "bin/egress-guard"), "version"), "egress-guard")
	expectAll(t, run(t, "cat", filepath.Join(dir, "lib/systemd/system/egress-guard.service")), "ExecStart=/opt/guard/bin/egress-guard run")
	expectAll(t, run(t, "bash", "-c", `source "$0" && complete -p egress-guard`,
		filepath.Join(dir, "share/bash-completion/completions/egress-guard")), "egress-guard")
}

func TestTheInstalledManualHoldsAllThatItLinksTo(t *testing.T) {
	dir := t.TempDir()
	run(t, "./install.sh", agentBinary(t), dir)
	manual := filepath.Join(dir, "share/doc/egress-guard")
	pages, err := filepath.Glob(filepath.Join(manual, "docs/*.md"))
	if err != nil {
		t.Fatal(err)
	}
	relativeLink := regexp.MustCompile(`\]\(([^):#]+)[#)]`)
	for _, page := range append(pages, filepath.Join(manual, "README.md"), filepath.Join(manual, "CHANGELOG.md")) {
		for _, link := range relativeLink.FindAllStringSubmatch(run(t, "cat", page), -1) {
			if _, err := os.Stat(filepath.Join(filepath.Dir(page), link[1])); err != nil {
				t.Errorf("%s: %v", filepath.Base(page), err)
			}
		}
	}
}
