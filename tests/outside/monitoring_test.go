//go:build outside

package outside

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"egress-guard/tests/rig"
)

const monitoringDir = "../../deploy/monitoring/"

func TestAlertRules(t *testing.T) {
	t.Parallel()
	for _, args := range [][]string{{"check", "rules", monitoringDir + "alerts.yaml"}, {"test", "rules", monitoringDir + "alerts_test.yaml"}} {
		if out, err := exec.Command("promtool", args...).CombinedOutput(); err != nil {
			t.Errorf("promtool %v: %v\n%s", args, err, out)
		}
	}
}

func TestDashboardAndAlertsFitTheRealMetrics(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	node.Policy("a.yaml", "key: a\ncgroup: /fn/a\nrules: [{matches: '.*', ttl: 200ms, budget: {local: 2, global: 2}}]")
	node.Policy("b.yaml", rig.Policy("b", "/fn/b", "local: 2, global: 2, concurrent: 5", "traces: received"))
	node.Policy("observed.yaml", rig.Policy("observed", "/fn/observed", "local: 2, global: 2", "mode: observe"))
	node.Policy("popular.yaml", rig.Policy("popular", "/fn/popular", "local: 2, global: 2, total: 2"))
	node.Policy("held.yaml", rig.Policy("held", "/fn/held", "local: 2, global: 2"))
	observed, popular, held := node.Function("/fn/observed"), node.Function("/fn/popular"), node.Function("/fn/held")
	api, a, b := node.Remote().Serve(80, nil), node.Function("/fn/a"), node.Function("/fn/b")
	traffic := func() {
		a.Admitted(4, api.URL, rig.NewTrace())
		b.Admitted(1, api.URL, rig.NewTrace())
		observed.Admitted(3, api.URL, rig.NewTrace())
		popular.Admitted(1, api.URL, rig.NewTrace())
		held.Admitted(1, api.URL, rig.NewTrace())
	}
	// A connection while no agent runs gives the kernel something to count.
	node.Start().Kill()
	traffic()
	agent := node.Start("--store", startRedis(t, node.Remote(), 6379).url(), "--rate-limit-table-cleanup-interval", "1")
	node.CLI("block", "held")

	query := startPrometheus(t, node)
	for _, expr := range dashboardQueries(t) {
		rig.Eventually(t, "data for "+expr, func() bool {
			traffic()
			return query(expr)
		})
	}
	rules, err := os.ReadFile(monitoringDir + "alerts.yaml")
	rig.Check(t, err)
	for _, name := range regexp.MustCompile(`[\w:]*egress_guard_[\w:]+`).FindAllString(string(rules), -1) {
		rig.Eventually(t, "an alert's metric "+name+" exists", func() bool {
			traffic()
			return query(name)
		})
	}
	for function, alert := range map[string]string{
		"a": "EgressGuardLoopStopped", "observed": "EgressGuardLoopObserved", "popular": "EgressGuardBudgetOutgrown",
	} {
		rig.Eventually(t, alert+" fires", func() bool {
			traffic()
			return query(fmt.Sprintf(`ALERTS{alertname=%q, alertstate="firing", function=%q}`, alert, function))
		})
		rig.Equal(t, "another alert for "+function, query(fmt.Sprintf(`ALERTS{alertname!=%q, function=%q}`, alert, function)), false)
	}
	rig.Equal(t, "an alert for a new block", query(`ALERTS{function="held"}`), false)

	scrape, err := agent.Fetch("/metrics")
	rig.Check(t, err)
	lint := exec.Command("promtool", "check", "metrics")
	lint.Stdin = strings.NewReader(scrape.Body)
	if out, err := lint.CombinedOutput(); err != nil {
		t.Errorf("promtool check metrics: %v\n%s", err, out)
	}
}

// dashboardQueries returns each query, with its variables set as Grafana would.
func dashboardQueries(t *testing.T) (queries []string) {
	var dashboard struct {
		Panels     []struct{ Targets []struct{ Expr string } }
		Templating struct{ List []struct{ Query string } }
	}
	data, err := os.ReadFile(monitoringDir + "dashboard.json")
	rig.Check(t, err)
	rig.Check(t, json.Unmarshal(data, &dashboard))

	variables := strings.NewReplacer("$instance", ".*", "$function", ".*", "$__rate_interval", "1m")
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			queries = append(queries, variables.Replace(target.Expr))
		}
	}
	labelValues := regexp.MustCompile(`^label_values\((\w+), (\w+)\)$`)
	for _, variable := range dashboard.Templating.List {
		if m := labelValues.FindStringSubmatch(variable.Query); m != nil {
			queries = append(queries, fmt.Sprintf(`%s{%s!=""}`, m[1], m[2]))
		}
	}
	rig.Equal(t, "the dashboard has queries", len(queries) > 0, true)
	return queries
}

// startPrometheus scrapes the node's agent. The function that it returns reports
// whether a query has a result that is a number.
func startPrometheus(t *testing.T, node *rig.Node) func(expr string) bool {
	const addr = "127.0.0.1:9090"
	rules, err := filepath.Abs(monitoringDir + "alerts.yaml")
	rig.Check(t, err)
	config := filepath.Join(node.Dir, "prometheus.yaml")
	rig.Check(t, os.WriteFile(config, fmt.Appendf(nil, `
global: {scrape_interval: 1s, evaluation_interval: 1s}
rule_files: [%q]
scrape_configs: [{job_name: egress-guard, static_configs: [{targets: [%q]}]}]
`, rules, rig.MetricsAddr), 0o600))
	node.Spawn(exec.Command("prometheus", "--config.file", config, "--web.listen-address", addr, "--storage.tsdb.path", filepath.Join(node.Dir, "tsdb")))

	client := &http.Client{Transport: &http.Transport{DialContext: node.DialContext}, Timeout: rig.Patience}
	t.Cleanup(client.CloseIdleConnections)
	return func(expr string) bool {
		reply, err := rig.Fetch(client, "http://"+addr+"/api/v1/query?query="+url.QueryEscape(expr), rig.Untraced)
		if err != nil || reply.Status == http.StatusServiceUnavailable {
			return false // It is still starting.
		}
		if reply.Status != http.StatusOK {
			t.Fatalf("%s: %s", expr, reply.Body)
		}
		var answer struct {
			Data struct{ Result []struct{ Value [2]any } }
		}
		rig.Check(t, json.Unmarshal([]byte(reply.Body), &answer))
		return len(answer.Data.Result) > 0 && answer.Data.Result[0].Value[1] != "NaN"
	}
}
