# Prometheus alerting rules. Test them with: promtool test rules alerts_test.yaml
groups:
  - name: egress-guard
    rules:
      - alert: EgressGuardLoopStopped
        # The second half is for a function that is refused before its first scrape.
        expr: |
          sum by (instance, function) (
              increase(egress_guard_requests_total{decision="refused"}[5m]) > 0
            or
              (egress_guard_requests_total{decision="refused"} > 0)
                unless (egress_guard_requests_total offset 5m)
                and on (job, instance) (up offset 5m == 1)
          )
        labels:
          severity: warning
        annotations:
          summary: Calls of {{ $labels.function }} are being refused
          description: Run "egress-guard top" on {{ $labels.instance }} to see the loop.

      - alert: EgressGuardFunctionUnguarded
        expr: egress_guard_function_unguarded > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.function }} is selected but not guarded'
          description: Run "egress-guard status" on {{ $labels.instance }} for the reason.

      - alert: EgressGuardPolicyBroken
        expr: egress_guard_policy_errors > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A policy file is broken
          description: Its last good version, if any, is in force. Run "egress-guard status" on {{ $labels.instance }} for the line.

      - alert: EgressGuardStoreAway
        expr: egress_guard_store_up == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: The shared store is away
          description: '{{ $labels.instance }} counts alone, so a loop across nodes gets a budget on each.'

      - alert: EgressGuardTableNearlyFull
        # One function may fill three quarters of the table.
        expr: egress_guard_table_entries / egress_guard_table_capacity > 0.6
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The table of traces is nearly full
          description: Traces that find no room are charged as untraced. Raise --max-traces on {{ $labels.instance }}, or shorten ttl.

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
