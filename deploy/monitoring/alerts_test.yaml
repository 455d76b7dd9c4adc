# An entry with no exp_alerts says that the alert is silent then.
# A query of ALERTS lists every alert that fires, so it shows that the others are silent.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a loop is stopped
    interval: 1m
    input_series:
      - series: egress_guard_over_budget_total{job="j", instance="n1", node="worker-1", function="a", budget="local"}
        values: 0x9 1x20
      - series: egress_guard_requests_total{job="j", instance="n1", node="worker-1", function="a", decision="refused"}
        values: 0x9 1x20
      - series: egress_guard_requests_total{job="j", instance="n1", node="worker-1", function="a", decision="would_refuse"}
        values: 0x30
    promql_expr_test:
      - expr: count by (alertname, function, budget) (ALERTS)
        eval_time: 9m
        exp_samples: []
      - expr: count by (alertname, function, budget) (ALERTS)
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="EgressGuardLoopStopped", function="a"}', value: 1}
      - expr: count by (alertname, function, budget) (ALERTS)
        eval_time: 16m
        exp_samples: []
    alert_rule_test:
      - alertname: EgressGuardLoopStopped
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, node: worker-1, function: a}
            exp_annotations:
              summary: A loop through a was stopped
              description: One trace spent its budget, and its calls were refused. Run "egress-guard top" on worker-1 to see the loop.
              runbook_url: docs/runbook.md#a-loop-was-stopped

  - name: a loop is seen in observe mode
    interval: 1m
    input_series:
      - series: egress_guard_over_budget_total{job="j", instance="n1", function="a", budget="local"}
        values: 0x9 500+500x20
      - series: egress_guard_requests_total{job="j", instance="n1", function="a", decision="refused"}
        values: 0x30
      - series: egress_guard_requests_total{job="j", instance="n1", function="a", decision="would_refuse"}
        values: 0x9 500+500x20
    promql_expr_test:
      - expr: count by (alertname, function, budget) (ALERTS)
        eval_time: 9m
        exp_samples: []
      - expr: count by (alertname, function, budget) (ALERTS)
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="EgressGuardLoopObserved", function="a"}', value: 1}
      - expr: count by (alertname, function, budget) (ALERTS)
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="EgressGuardLoopObserved", function="a"}', value: 1}
    alert_rule_test:
      - alertname: EgressGuardLoopObserved
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, function: a}
            exp_annotations:
              summary: A loop through a was seen, and not stopped
              description: One trace spent its budget, and its calls still went out. Run "egress-guard top" on n1 to see the loop.
              runbook_url: docs/runbook.md#a-loop-was-seen-and-not-stopped

  - name: honest users outgrow global
    interval: 1m
    input_series:
      - series: egress_guard_over_budget_total{job="j", instance="n1", function="a", budget="local"}
        values: 0x30
      - series: egress_guard_over_budget_total{job="j", instance="n1", function="a", budget="global"}
        values: 0x9 40+40x20
      - series: egress_guard_requests_total{job="j", instance="n1", function="a", decision="refused"}
        values: 0x9 40+40x20
    promql_expr_test:
      - expr: count by (alertname, function, budget) (ALERTS)
        eval_time: 9m
        exp_samples: []
      - expr: count by (alertname, function, budget) (ALERTS)
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="EgressGuardBudgetOutgrown", function="a", budget="global"}', value: 1}
    alert_rule_test:
      - alertname: EgressGuardBudgetOutgrown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, function: a, budget: global}
            exp_annotations:
              summary: a makes more calls than its global budget allows
              description: It has more users, or a loop that keeps no trace id. Run "egress-guard trace a" on n1 to see what it calls.
              runbook_url: docs/runbook.md#a-function-has-outgrown-a-budget

  - name: a block is left in place, and its refusals are no loop
    interval: 1m
    input_series:
      - series: egress_guard_blocked{job="j", instance="n1", function="a"}
        values: 0x9 1x69 0x10
      - series: egress_guard_blocked_since_seconds{job="j", instance="n1", function="a"}
        values: _x10 600x69
      - series: egress_guard_over_budget_total{job="j", instance="n1", function="a", budget="blocked"}
        values: 0x9 9+9x69
      - series: egress_guard_requests_total{job="j", instance="n1", function="a", decision="refused"}
        values: 0x9 9+9x69
    promql_expr_test:
      - expr: count by (alertname, function, budget) (ALERTS)
        eval_time: 12m
        exp_samples: []
      - expr: count by (alertname, function, budget) (ALERTS)
        eval_time: 70m
        exp_samples: []
      - expr: count by (alertname, function, budget) (ALERTS)
        eval_time: 71m
        exp_samples:
          - {labels: '{alertname="EgressGuardBlockLeftInPlace", function="a"}', value: 1}
      - expr: count by (alertname, function, budget) (ALERTS)
        eval_time: 80m
        exp_samples: []
    alert_rule_test:
      - alertname: EgressGuardBlockLeftInPlace
        eval_time: 71m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, function: a}
            exp_annotations:
              summary: a has been blocked for over an hour
              description: Run "egress-guard status" on n1 to see the block, and end it once the function is fixed.
              runbook_url: docs/runbook.md#a-block-was-left-in-place

  - name: a block keeps its age under a new agent
    interval: 1m
    input_series:
      - series: egress_guard_blocked{job="j", instance="n2", function="a"}
        values: _x60 1x10
      - series: egress_guard_blocked_since_seconds{job="j", instance="n2", function="a"}
        values: _x60 60x10
    promql_expr_test:
      - expr: count by (alertname, function, budget) (ALERTS)
        eval_time: 62m
        exp_samples:
          - {labels: '{alertname="EgressGuardBlockLeftInPlace", function="a"}', value: 1}

  - name: each function of a node gets its own alert
    interval: 1m
    input_series:
      - series: egress_guard_over_budget_total{job="j", instance="n1", function="slow", budget="lifetime"}
        values: 0+1x10
      - series: egress_guard_requests_total{job="j", instance="n1", function="slow", decision="refused"}
        values: 0+1x10
      - series: egress_guard_over_budget_total{job="j", instance="n1", function="watched", budget="lifetime"}
        values: 0+1x10
      - series: egress_guard_requests_total{job="j", instance="n1", function="watched", decision="would_refuse"}
        values: 0+1x10
      - series: egress_guard_over_budget_total{job="j", instance="n1", function="popular", budget="total"}
        values: 0+1x10
      - series: egress_guard_requests_total{job="j", instance="n1", function="popular", decision="refused"}
        values: 0+1x10
      - series: egress_guard_over_budget_total{job="j", instance="n1", function="bursty", budget="concurrent"}
        values: 0+1x10
      - series: egress_guard_requests_total{job="j", instance="n1", function="bursty", decision="refused"}
        values: 0+1x10
      - series: egress_guard_over_budget_total{job="j", instance="n1", function="growing", budget="global"}
        values: 0+1x10
      - series: egress_guard_requests_total{job="j", instance="n1", function="growing", decision="would_refuse"}
        values: 0+1x10
    promql_expr_test:
      - expr: count by (alertname, function, budget) (ALERTS)
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="EgressGuardLoopStopped", function="slow"}', value: 1}
          - {labels: '{alertname="EgressGuardLoopObserved", function="watched"}', value: 1}
          - {labels: '{alertname="EgressGuardBudgetOutgrown", function="popular", budget="total"}', value: 1}
          - {labels: '{alertname="EgressGuardBudgetOutgrown", function="bursty", budget="concurrent"}', value: 1}
          - {labels: '{alertname="EgressGuardBudgetOutgrown", function="growing", budget="global"}', value: 1}

  - name: a function is refused before its first scrape
    interval: 1m
    input_series:
      - series: up{job="j", instance="n1"}
        values: 1x30
      - series: egress_guard_over_budget_total{job="j", instance="n1", function="old", budget="local"}
        values: 7x30
      - series: egress_guard_requests_total{job="j", instance="n1", function="old", decision="refused"}
        values: 7x30
      - series: egress_guard_over_budget_total{job="j", instance="n1", function="a", budget="local"}
        values: _x10 3x20
      - series: egress_guard_requests_total{job="j", instance="n1", function="a", decision="refused"}
        values: _x10 3x20
    promql_expr_test:
      - expr: count by (alertname, function, budget) (ALERTS)
        eval_time: 1m
        exp_samples: []
      - expr: count by (alertname, function, budget) (ALERTS)
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="EgressGuardLoopStopped", function="a"}', value: 1}
      - expr: count by (alertname, function, budget) (ALERTS)
        eval_time: 16m
        exp_samples: []

  - name: an upgrade sets the counts back to 0
    interval: 1m
    input_series:
      - series: egress_guard_over_budget_total{job="j", instance="n1", function="a", budget="local"}
        values: 7x9 0x10
      - series: egress_guard_requests_total{job="j", instance="n1", function="a", decision="refused"}
        values: 7x9 0x10
    promql_expr_test:
      - expr: count by (alertname, function, budget) (ALERTS)
        eval_time: 11m
        exp_samples: []

  - name: a function stays unguarded
    interval: 1m
    input_series:
      - series: egress_guard_function_unguarded{instance="n1", function="a"}
        values: 0 1 0 1x10
    alert_rule_test:
      - {alertname: EgressGuardFunctionUnguarded, eval_time: 7m}
      - alertname: EgressGuardFunctionUnguarded
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, function: a}
            exp_annotations:
              summary: a is selected but not guarded
              description: Run "egress-guard status" on n1 for the reason.
              runbook_url: docs/runbook.md#a-function-is-unguarded

  - name: a policy is broken, and fixed
    interval: 1m
    input_series:
      - series: egress_guard_policy_errors{instance="n1"}
        values: 0 1x6 0
    alert_rule_test:
      - {alertname: EgressGuardPolicyBroken, eval_time: 5m}
      - alertname: EgressGuardPolicyBroken
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1}
            exp_annotations:
              summary: A policy file is broken
              description: Its last good version, if any, is in force. Run "egress-guard status" on n1 for the line.
              runbook_url: docs/runbook.md#a-policy-is-broken
      - {alertname: EgressGuardPolicyBroken, eval_time: 8m}

  - name: the store goes away, and comes back
    interval: 1m
    input_series:
      - series: egress_guard_store_up{instance="n1"}
        values: 1 0 1 0 0 0 1
    alert_rule_test:
      - {alertname: EgressGuardStoreAway, eval_time: 4m}
      - alertname: EgressGuardStoreAway
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1}
            exp_annotations:
              summary: The shared store is away
              description: n1 counts alone, so a loop across nodes gets a budget on each.
              runbook_url: docs/runbook.md#the-store-is-away
      - {alertname: EgressGuardStoreAway, eval_time: 6m}

  - name: the table fills
    interval: 1m
    input_series:
      - series: egress_guard_table_entries{instance="n1"}
        values: 500x9 700x10
      - series: egress_guard_table_capacity{instance="n1"}
        values: 1000x20
    alert_rule_test:
      - {alertname: EgressGuardTableNearlyFull, eval_time: 14m}
      - alertname: EgressGuardTableNearlyFull
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1}
            exp_annotations:
              summary: The table of traces is nearly full
              description: Traces that find no room are charged as untraced. Raise --max-traces on n1, or shorten ttl.
              runbook_url: docs/runbook.md#the-table-is-nearly-full

  - name: an agent never comes up
    interval: 1m
    input_series:
      - series: up{job="kube-system/egress-guard", instance="n1"}
        values: 0x5
      - series: up{job="other", instance="n1"}
        values: 0x5
    alert_rule_test:
      - {alertname: EgressGuardDown, eval_time: 1m}
      - alertname: EgressGuardDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1, job: kube-system/egress-guard}
            exp_annotations:
              summary: The agent is down
              description: New connections on n1 go uncounted, or are refused where a policy says deny.
              runbook_url: docs/runbook.md#the-agent-is-down

  - name: an agent of any job goes down
    interval: 1m
    input_series:
      - series: up{job="j", instance="n1"}
        values: 1 1 0x30
      - series: egress_guard_build_info{job="j", instance="n1", version="1"}
        values: 1 1
    alert_rule_test:
      - {alertname: EgressGuardDown, eval_time: 3m}
      - alertname: EgressGuardDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1, job: j}
            exp_annotations:
              summary: The agent is down
              description: New connections on n1 go uncounted, or are refused where a policy says deny.
              runbook_url: docs/runbook.md#the-agent-is-down
