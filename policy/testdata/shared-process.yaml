key: runtime
cgroup: /runtime
traces: inherited
traceHeaders: [sentry-trace, x-b3-traceid]
rules:
  - matches: '/v1/(?P<name>[^/]+)'
    ttl: 60
    per: {group: name}
    budget: {local: 20, global: 50, concurrent: 10}
  - matches: /v2/
    ttl: 60
    per: {baggage: tenantId}
    budget: {local: 20, global: 50, concurrent: 0}
  - matches: ".*"
    ttl: 60
    per: {header: X-Tenant}
    budget: {local: 20, global: 50}
