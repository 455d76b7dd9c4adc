# yaml-language-server: $schema=../policy/policy.schema.json
# Also stops the loops that slip past a budget per trace and window.
key: webhooks
cgroup: /functions/webhooks
onAgentDown: deny
rules:
  # Telemetry has a counter of its own, so that it spends nothing of the others.
  - matches: '^http://otel-collector:4318/'
    ttl: 60
    counter: telemetry
    budget: {local: unlimited, global: unlimited}
  - matches: ".*"
    ttl: 60
    budget:
      local: 20
      global: 50
      total: 2000 # a loop that makes up a new trace id at every hop
      lifetime: 100 # a slow loop, or one that obeys Retry-After
