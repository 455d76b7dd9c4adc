# An entry with no exp_alerts says that the alert is silent then.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: refusals alert, and observed ones do not
    interval: 1m
    input_series:
      - series: egress_guard_requests_total{job="j", instance="n1", function="a", decision="refused"}
        values: 0x9 1x20
      - series: egress_guard_requests_total{job="j", instance="n1", function="b", decision="would_refuse"}
        values: 0+5x30
    alert_rule_test:
      - {alertname: EgressGuardLoopStopped, eval_time: 9m}
      - alertname: EgressGuardLoopStopped
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, function: a}
            exp_annotations:
              summary: Calls of a are being refused
              description: Run "egress-guard top" on n1 to see the loop.
      - {alertname: EgressGuardLoopStopped, eval_time: 16m}

  - name: a function is refused before its first scrape
    interval: 1m
    input_series:
      - series: up{job="j", instance="n1"}
        values: 1x30
      - series: egress_guard_requests_total{job="j", instance="n1", function="old", decision="refused"}
        values: 7x30
      - series: egress_guard_requests_total{job="j", instance="n1", function="a", decision="refused"}
        values: _x10 3x20
    alert_rule_test:
      - {alertname: EgressGuardLoopStopped, eval_time: 1m}
      - alertname: EgressGuardLoopStopped
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, function: a}
            exp_annotations:
              summary: Calls of a are being refused
              description: Run "egress-guard top" on n1 to see the loop.
      - {alertname: EgressGuardLoopStopped, eval_time: 16m}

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

  - name: a policy is broken, and mended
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
