# Prometheus alerting rules. Test them with: promtool test rules alerts_test.yaml
# Each runbook_url is a path in the source tree. Put the address of your own copy in front of it.
groups:
  - name: egress-guard
    rules:
      # These two rules have a series only for a count that rose in the last 5 minutes.
      # The second half of each is for a count that rose before its first scrape.
      - record: function_budget:egress_guard_over_budget:increase5m
        expr: |
          sum by (instance, node, function, budget) (
              increase(egress_guard_over_budget_total[5m]) > 0
            or
              (egress_guard_over_budget_total > 0)
                unless (egress_guard_over_budget_total offset 5m)
                and on (job, instance) (up offset 5m == 1)
          )

      - record: function_decision:egress_guard_requests:increase5m
        expr: |
          sum by (instance, node, function, decision) (
              increase(egress_guard_requests_total{decision=~"refused|would_refuse"}[5m]) > 0
            or
              (egress_guard_requests_total{decision=~"refused|would_refuse"} > 0)
                unless (egress_guard_requests_total offset 5m)
                and on (job, instance) (up offset 5m == 1)
          )

      # local and lifetime count the calls of one trace, so more users do not spend them.
      - alert: EgressGuardLoopStopped
        expr: |
          sum by (instance, node, function) (function_budget:egress_guard_over_budget:increase5m{budget=~"local|lifetime"})
          and on (instance, function) function_decision:egress_guard_requests:increase5m{decision="refused"}
        labels:
          severity: warning
        annotations:
          summary: A loop through {{ $labels.function }} was stopped
          description: One trace spent its budget, and its calls were refused. Run "egress-guard top" on {{ or $labels.node $labels.instance }} to see the loop.
          runbook_url: docs/runbook.md#a-loop-was-stopped

      - alert: EgressGuardLoopObserved
        expr: |
          sum by (instance, node, function) (function_budget:egress_guard_over_budget:increase5m{budget=~"local|lifetime"})
          and on (instance, function) function_decision:egress_guard_requests:increase5m{decision="would_refuse"}
        labels:
          severity: warning
        annotations:
          summary: A loop through {{ $labels.function }} was seen, and not stopped
          description: One trace spent its budget, and its calls still went out. Run "egress-guard top" on {{ or $labels.node $labels.instance }} to see the loop.
          runbook_url: docs/runbook.md#a-loop-was-seen-and-not-stopped

      # All the users of a function share these budgets. This alert fires in observe mode too.
      - alert: EgressGuardBudgetOutgrown
        expr: function_budget:egress_guard_over_budget:increase5m{budget=~"global|total|concurrent"}
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.function }} makes more calls than its {{ $labels.budget }} budget allows'
          description: It has more users, or a loop that keeps no trace id. Run "egress-guard trace {{ $labels.function }}" on {{ or $labels.node $labels.instance }} to see what it calls.
          runbook_url: docs/runbook.md#a-function-has-outgrown-a-budget

      # The age comes from the agent, because a "for" would start again with each new pod.
      - alert: EgressGuardBlockLeftInPlace
        expr: |
          max by (instance, node, function) (
            time() - egress_guard_blocked_since_seconds > 3600 and egress_guard_blocked == 1
          )
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.function }} has been blocked for over an hour'
          description: Run "egress-guard status" on {{ or $labels.node $labels.instance }} to see the block, and end it once the function is fixed.
          runbook_url: docs/runbook.md#a-block-was-left-in-place

      - alert: EgressGuardFunctionUnguarded
        expr: egress_guard_function_unguarded > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.function }} is selected but not guarded'
          description: Run "egress-guard status" on {{ $labels.instance }} for the reason.
          runbook_url: docs/runbook.md#a-function-is-unguarded

      - alert: EgressGuardPolicyBroken
        expr: egress_guard_policy_errors > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A policy file is broken
          description: Its last good version, if any, is in force. Run "egress-guard status" on {{ $labels.instance }} for the line.
          runbook_url: docs/runbook.md#a-policy-is-broken

      - alert: EgressGuardStoreAway
        expr: egress_guard_store_up == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: The shared store is away
          description: '{{ $labels.instance }} counts alone, so a loop across nodes gets a budget on each.'
          runbook_url: docs/runbook.md#the-store-is-away

      - alert: EgressGuardTableNearlyFull
        # One function may fill three quarters of the table.
        expr: egress_guard_table_entries / egress_guard_table_capacity > 0.6
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The table of traces is nearly full
          description: Traces that find no room are charged as untraced. Raise --max-traces on {{ $labels.instance }}, or shorten ttl.
          runbook_url: docs/runbook.md#the-table-is-nearly-full

      - alert: EgressGuardDown
        # The second half is for a scrape job of any other name.
        expr: |
          up{job=~".*egress-guard.*"} == 0
          or
          up == 0 and on (job, instance) max_over_time(egress_guard_build_info[1d])
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The agent is down
          description: New connections on {{ $labels.instance }} go uncounted, or are refused where a policy says deny.
          runbook_url: docs/runbook.md#the-agent-is-down
